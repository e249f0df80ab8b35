"""A run's best weights, ready to score and predict in fp32. It needs only the run folder."""

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cnn_lab.data.dataset import Dataset
from cnn_lab.data.folder import find_images
from cnn_lab.data.images import Source, decode_many
from cnn_lab.data.module import take
from cnn_lab.errors import UserError
from cnn_lab.runs import RunFolder, Scores, SplitName
from cnn_lab.settings import Settings
from cnn_lab.training import checkpoints
from cnn_lab.training.module import Classifier
from cnn_lab.training.scores import score

BATCH_PIXELS = 2**18
THRESHOLD = 0.5
"""In multi-label data, a label applies above this probability."""


@dataclass(frozen=True)
class Prediction:
    """The answer for one image."""

    path: Path | None
    """None for an image that was not given as a file."""
    labels: dict[str, float] = field(default_factory=dict)
    """Probabilities by class, the likeliest first."""
    error: str | None = None
    """Why the image could not be read."""

    @property
    def label(self) -> str | None:
        return next(iter(self.labels), None)

    @property
    def probability(self) -> float | None:
        return next(iter(self.labels.values()), None)


class Model:
    def __init__(self, classifier: Classifier) -> None:
        self.classifier = classifier.eval()
        self.classes = classifier.classes
        self.multi_label = classifier.multi_label
        self.batch_size = max(1, min(256, BATCH_PIXELS // self.settings.model.image_size**2))

    @classmethod
    def open(cls, run: RunFolder, trust_code: bool = False) -> "Model":
        settings, result = run.read_settings(trust_code), run.result
        checkpoint = checkpoints.read_best(run)
        with torch.random.fork_rng(devices=[]):
            classifier = Classifier(settings, result.classes, result.metric == "map")
        checkpoints.load_weights(classifier, checkpoint, run)
        return cls(classifier.to("cuda" if torch.cuda.is_available() else "cpu"))

    @property
    def settings(self) -> Settings:
        return self.classifier.settings

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        """For uint8 images (batch, side, side, 3), with the run's test-time augmentation."""
        return self.classifier.final_logits(images.to(self.classifier.device)).cpu()

    def probabilities(self, images: Tensor) -> Tensor:
        return self.classifier.loss.probabilities(self.logits(images))

    def evaluate(self, dataset: Dataset, split: SplitName) -> tuple[Scores, Tensor]:
        """The scores and logits of a split that is not empty."""
        rows, device = dataset.splits[split], self.classifier.device
        batches = np.split(rows, range(self.batch_size, len(rows), self.batch_size))
        logits = torch.cat([self.logits(take(dataset, batch)[0]) for batch in batches])
        labels = torch.from_numpy(dataset.labels[rows])
        return score(self.classifier.loss, logits.to(device), labels.to(device)), logits

    def predict(self, paths_or_images: Any, top: int | None = None) -> list[Prediction]:
        """One `Prediction` per image, for one or many files, folders, Pillow images or arrays.

        Each holds the `top` likeliest labels: by default one or, for multi-label data, all that
        apply. An unreadable image gives a warning, and a prediction with `.error` and no labels.
        """
        predictions = [prediction for prediction, _ in self.stream(paths_or_images, top)]
        for number, prediction in enumerate(predictions):
            if prediction.error:
                name = prediction.path or f"image {number}"
                warnings.warn(f"Cannot read {name}: {prediction.error}", stacklevel=2)
        return predictions

    def stream(
        self, paths_or_images: Any, top: int | None = None
    ) -> Iterator[tuple[Prediction, np.ndarray | None]]:
        """As `predict`, a batch at a time, each with the pixels that the network saw."""
        if top is not None and top < 1:
            raise UserError(f"top must be 1 or more, not {top}.")
        sources, to_decode = itertools.tee(_sources(paths_or_images))
        decoded = decode_many(to_decode, self.settings.model.image_size, self.settings.data.resize)
        pairs = zip(sources, decoded, strict=True)
        while batch := list(itertools.islice(pairs, self.batch_size)):
            answers = self._answers([p for _, p in batch if isinstance(p, np.ndarray)], top)
            for source, pixels in batch:
                path = source if isinstance(source, Path) else None
                if isinstance(pixels, np.ndarray):
                    yield Prediction(path, next(answers)), pixels
                else:
                    empty = path is not None and os.path.isdir(path)  # noqa: PTH112 - never raises
                    yield (
                        Prediction(path, error="it holds no images" if empty else str(pixels)),
                        None,
                    )

    def _answers(self, images: list[np.ndarray], top: int | None) -> Iterator[dict[str, float]]:
        logits = self.logits(torch.from_numpy(np.stack(images)))
        # By logit, as the scores are: a sigmoid rounds all large ones to 1.
        order = logits.argsort(dim=1, descending=True, stable=True).numpy()
        chances = self.classifier.loss.probabilities(logits).numpy()
        for ranking, row in zip(order, chances, strict=True):
            count = top or (np.count_nonzero(row > THRESHOLD) if self.multi_label else 1)
            yield {self.classes[index]: float(row[index]) for index in ranking[:count]}


def _sources(given: Any) -> Iterator[Source]:
    """Single images. A folder with none stands for itself, so that it is reported."""
    if isinstance(given, str | bytes | os.PathLike):
        path = Path(os.path.expanduser(os.fsdecode(given)))  # noqa: PTH111 - `~x.jpg` is a name
        yield from (os.path.isdir(path) and list(find_images(path))) or [path]  # noqa: PTH112
    elif isinstance(given, Image.Image) or (isinstance(given, np.ndarray) and _is_image(given)):
        yield given
    elif isinstance(given, Tensor):
        yield from _sources(given.numpy(force=True))
    elif isinstance(given, Iterable):
        for item in given:
            yield from _sources(item)
    else:
        raise UserError(
            f"Cannot predict from {type(given).__name__}. Give paths, Pillow images or arrays."
        )


def _is_image(array: np.ndarray) -> bool:
    return array.ndim < 4 and array.dtype.kind not in "OSU"  # not a batch, nor a column of paths
