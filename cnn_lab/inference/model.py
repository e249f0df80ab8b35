"""A run's best weights, ready to score and predict. It needs only the run folder."""

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cnn_lab.data.dataset import Dataset
from cnn_lab.data.images import Decoded, Decoding, Source, UnreadableImage, decode_many
from cnn_lab.data.scan import find_images
from cnn_lab.fast.accelerate import accelerate
from cnn_lab.inference.frozen import FrozenBlocks, head_logits
from cnn_lab.inference.views import VIEWS, View, mean_over_views
from cnn_lab.network import Network
from cnn_lab.runs import checkpoints
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.predictions import Predicted
from cnn_lab.runs.result import Scores
from cnn_lab.runs.split import SCORED, SplitName
from cnn_lab.settings import Settings
from cnn_lab.settings.training import TestViews
from cnn_lab.system.devices import choose_device, exact_arithmetic, has_bf16
from cnn_lab.system.errors import UserError
from cnn_lab.task.losses import Loss
from cnn_lab.task.summary import summarise

BATCH_PIXELS = 2**18
DIM = 16  # of 255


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


class Scored(NamedTuple):
    scores: Scores
    logits: Tensor


class Model:
    def __init__(
        self,
        run: RunFolder,
        settings: Settings,
        accelerator: str = "auto",
        batch_size: int | None = None,
    ) -> None:
        result = run.result
        self.settings, self.size, self.task = settings, settings.model.size, result.task
        self.classes, self._epochs = self.task.classes, result.epochs
        self.batch_size = batch_size or max(1, min(256, BATCH_PIXELS // self.size.pixels))
        weights = checkpoints.final_weights(run)
        with torch.random.fork_rng(devices=[]):
            self.network = Network(settings.model, len(self.classes))
        self.loss = Loss(settings.loss, self.task)
        checkpoints.load_weights(
            nn.ModuleDict({"network": self.network, "loss": self.loss}), weights, run
        )
        self.network.eval().to(device := choose_device(accelerator))
        self.folds = checkpoints.read_folds(run) if result.cross_validation else None
        # The head was fitted on features in the run's precision, so they are computed alike.
        self._frozen = None
        if count := result.cached_blocks:
            trained_in = result.environment and result.environment.precision
            bf16 = trained_in == "bf16" and has_bf16(device)
            self._frozen = FrozenBlocks(self.network, settings, count, bf16)

    def tensor(self, pixels: np.ndarray) -> Tensor:
        return torch.tensor(pixels, device=self.network.normalize.mean.device)

    @torch.no_grad()
    @exact_arithmetic()
    def logits(self, pixels: np.ndarray, tta: TestViews | None = None) -> Tensor:
        """For uint8 images (batch, height, width, 3), by default with the run's own views."""
        trainer, frozen = self.settings.trainer, self._frozen
        rest = accelerate(self.network, trainer.fast_kernels, frozen.count if frozen else 0).forward
        forward = (lambda images: rest(frozen(images))) if frozen else rest
        return mean_over_views(forward, self.tensor(pixels), tta or trainer.tta).cpu()

    def score(self, dataset: Dataset, rows: np.ndarray, out_of_fold: bool = False) -> Scored:
        """With `out_of_fold`, a training image is scored by the head that never saw it."""
        logits = self.logits_of(dataset, rows, out_of_fold, self.settings.trainer.tta)
        return Scored(self._scores(dataset, rows, logits), logits)

    def logits_of(
        self, dataset: Dataset, rows: np.ndarray, out_of_fold: bool, tta: TestViews
    ) -> Tensor:
        if self._frozen:
            return self._cached_logits(self._frozen, dataset, rows, out_of_fold, VIEWS[tta])
        batches = np.split(rows, range(self.batch_size, len(rows), self.batch_size))
        return torch.cat([self.logits(dataset.pixels[batch], tta) for batch in batches])

    def evaluate(self, dataset: Dataset) -> dict[SplitName, Scored]:
        """Score the validation and test images, as far as there are any."""
        if self.folds and dataset.out_of_fold:
            dataset = dataset.regrouped(self.folds.group_of)
        scored = {}
        for split in (split for split in SCORED if dataset.counts[split]):
            rows, out_of_fold = dataset.rows_of(split), split == "val" and dataset.out_of_fold
            scores, logits = scored[split] = self.score(dataset, rows, out_of_fold)
            scores["chose_epoch"] = split == "val" and not out_of_fold and self._epochs > 1
            if not (clean := ~dataset.leaked(split)).all():
                rest = self._scores(dataset, rows[clean], logits[clean]) if clean.any() else {}
                rest.pop("classes", None)
                scores["without_leaks"] = {"images": int(clean.sum()), **rest}
        return scored

    def _scores(self, dataset: Dataset, rows: np.ndarray, logits: Tensor) -> Scores:
        labels, groups = dataset.labels[rows], np.array(dataset.group_names(rows))
        scores: Scores = self.loss.score(logits, torch.from_numpy(labels))
        return scores | summarise(
            self.task, logits.numpy(), labels, groups, scores[self.task.metric]
        )

    def predicted(self, dataset: Dataset, scored: dict[SplitName, Scored]) -> Iterator[Predicted]:
        """The rows of `predictions.csv`."""
        for split, (_, logits) in scored.items():
            answers = self.task.decide(logits.numpy())
            chances = self.loss.probabilities(logits).amax(1).tolist()
            for row, answer, chance in zip(dataset.rows_of(split), answers, chances, strict=True):
                label, predicted = dataset.label_names(row), self.task.names(answer)
                yield Predicted(dataset.path(row), split, label, predicted, chance)

    def _cached_logits(
        self,
        frozen: FrozenBlocks,
        dataset: Dataset,
        rows: np.ndarray,
        out_of_fold: bool,
        views: list[View],
    ) -> Tensor:
        table = frozen.table(dataset, rows, views)
        heads, head_of = [dict[str, Tensor]()], np.zeros(len(rows), int)
        if out_of_fold and self.folds:
            # An image that is new to the run is left to the final head.
            heads += self.folds.heads
            head_of += [1 + self.folds.fold_of.get(key, -1) for key in dataset.keys[rows].tolist()]
        logits = torch.empty(len(rows), len(self.classes))
        for number in np.unique(head_of):
            own = head_of == number
            logits[own] = head_logits(self.network, table, rows[own], heads[number], len(views))
        return logits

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
        decoded = map(
            self._checked, decode_many(to_decode, Decoding.of(self.settings.data, self.size))
        )
        pairs = zip(sources, decoded, strict=True)
        while batch := list(itertools.islice(pairs, self.batch_size)):
            answers = self._answers([d.pixels for _, d in batch if isinstance(d, Decoded)], top)
            for source, result in batch:
                path = source if isinstance(source, Path) else None
                if isinstance(result, Decoded):
                    yield Prediction(path, next(answers)), result.pixels
                elif path and os.path.isdir(path):  # noqa: PTH112 - never raises
                    yield Prediction(path, error="it holds no images"), None
                else:
                    yield Prediction(path, error=str(result)), None

    def _checked(self, image: Decoded | UnreadableImage) -> Decoded | UnreadableImage:
        """A dim image of many bits would be black to a run that has no range for it."""
        if isinstance(image, UnreadableImage) or self.settings.data.range or not image.extent:
            return image
        if image.pixels.max() <= DIM < (high := image.extent[1]) / 2:
            return UnreadableImage(
                f"its values reach only {high:g}, and the run knows 8-bit images; save it in 8 bits"
            )
        return image

    def _answers(self, images: list[np.ndarray], top: int | None) -> Iterator[dict[str, float]]:
        logits = self.logits(np.stack(images))
        chances = self.loss.probabilities(logits).numpy()
        counts = self.task.count_answers(logits.numpy())
        if top:
            counts = np.full(len(images), min(top, len(self.classes)))
        # By logit, as the scores are: a sigmoid rounds all large ones to 1.
        order = logits.argmax(1, True) if counts.max() == 1 else logits.topk(counts.max()).indices
        for ranking, row, count in zip(order.tolist(), chances, counts, strict=True):
            yield {self.classes[index]: float(row[index]) for index in ranking[:count]}


def _sources(given: Any) -> Iterator[Source]:
    """Single images. A folder with none stands for itself, so that it is reported."""
    if isinstance(given, str | os.PathLike):
        path = Path(os.path.expanduser(given))  # noqa: PTH111 - `~x.jpg` is a name
        yield from (os.path.isdir(path) and list(find_images(path))) or [path]  # noqa: PTH112
    elif isinstance(given, Image.Image) or (isinstance(given, np.ndarray) and _is_image(given)):
        yield given
    elif isinstance(given, Tensor):
        yield from _sources(given.numpy(force=True))
    elif isinstance(given, Iterable) and not isinstance(given, bytes):
        for item in given:
            yield from _sources(item)
    else:
        raise UserError(
            f"Cannot predict from {type(given).__name__}. Give paths, Pillow images or arrays."
        )


def _is_image(array: np.ndarray) -> bool:
    return array.ndim < 4 and array.dtype.kind not in "OSU"  # not a batch, nor a column of paths
