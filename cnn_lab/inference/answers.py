"""What a model says about new images."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cnn_lab.inference.doubt import Mark


@dataclass(frozen=True)
class Prediction:
    """The answer for one image."""

    path: Path | None
    """None for an image that was not given as a file."""
    labels: dict[str, float] = field(default_factory=dict)
    """Probabilities by class, the likeliest first."""
    error: str | None = None
    """Why the image could not be read."""
    doubt: Mark | None = None
    """`unsure` or `unfamiliar`, where that was asked for."""
    given: tuple[str, ...] = field(default=(), repr=False)
    """The model's own answer, however many `labels` were asked for."""
    features: np.ndarray | None = field(default=None, repr=False, compare=False)

    @property
    def label(self) -> str | None:
        return next(iter(self.labels), None)

    @property
    def probability(self) -> float | None:
        return next(iter(self.labels.values()), None)


class Embeddings(NamedTuple):
    paths: list[Path | None]
    features: np.ndarray
    """(images, values): what the last block is given. An unreadable image's row is NaN."""

    @classmethod
    def of(cls, predictions: list[Prediction], values: int) -> "Embeddings":
        features = np.full((len(predictions), values), np.nan, np.float32)
        for row, prediction in zip(features, predictions, strict=True):
            if prediction.features is not None:
                row[:] = prediction.features
        return cls([prediction.path for prediction in predictions], features)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.features, dtype, copy=copy)


def collected(stream: Iterable[tuple[Prediction, Any]]) -> list[Prediction]:
    """With a warning for each image that could not be read."""
    predictions = [prediction for prediction, _ in stream]
    for number, prediction in enumerate(predictions):
        if prediction.error:
            name = prediction.path or f"image {number}"
            warnings.warn(f"Cannot read {name}: {prediction.error}", stacklevel=3)
    return predictions
