"""A run's best weights, ready to score and predict. It needs only the run folder."""

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cnn_lab.data.dataset import Dataset
from cnn_lab.data.images import Decoded, Decoding, UnreadableImage, decode_many
from cnn_lab.fast.accelerate import accelerate
from cnn_lab.inference.answers import Embeddings, Prediction, collected
from cnn_lab.inference.doubt import PRECISION, Doubt
from cnn_lab.inference.frozen import FrozenBlocks, head_logits
from cnn_lab.inference.inputs import single_images
from cnn_lab.inference.views import VIEWS, View
from cnn_lab.network import Network
from cnn_lab.network.layers import flatten
from cnn_lab.runs import checkpoints
from cnn_lab.runs.doubt import read_experience
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.predictions import Predicted
from cnn_lab.runs.result import Scores
from cnn_lab.runs.split import SCORED, SplitName
from cnn_lab.settings import Settings
from cnn_lab.settings.training import TestViews
from cnn_lab.system.console import stderr
from cnn_lab.system.devices import choose_device, exact_arithmetic, has_bf16
from cnn_lab.system.errors import UserError
from cnn_lab.task.calibration import out_of_fold_thresholds
from cnn_lab.task.losses import Loss, in_blocks
from cnn_lab.task.metrics import finite
from cnn_lab.task.summary import summarise

BATCH_PIXELS = 2**18
DIM = 16  # of 255


class Scored(NamedTuple):
    scores: Scores
    logits: Tensor
    leads: Tensor
    """The logits less their thresholds, which decide the answers."""


class Model:
    def __init__(
        self,
        run: RunFolder,
        settings: Settings,
        accelerator: str = "auto",
        batch_size: int | None = None,
    ) -> None:
        result = run.result
        self.run, self.calibration = run, result.calibration
        self._ended = result.status not in ("running", "interrupted")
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
        self.feature_count = math.prod(self.network.part()[-1].in_shape)
        self.folds = checkpoints.read_folds(run) if result.cross_validation else None
        # The head was fitted on features in the run's precision, so they are computed alike.
        self._frozen = None
        if count := result.cached_blocks:
            trained_in = result.environment and result.environment.precision
            bf16 = trained_in == "bf16" and has_bf16(device)
            self._frozen = FrozenBlocks(self.network, settings, count, bf16, result.exact_features)

    def tensor(self, pixels: np.ndarray) -> Tensor:
        return torch.tensor(pixels, device=self.network.normalize.mean.device)

    @torch.no_grad()
    @exact_arithmetic()
    def outputs(self, pixels: np.ndarray, tta: TestViews | None = None) -> tuple[Tensor, Tensor]:
        """The logits and the features of uint8 images (batch, height, width, 3).

        The logits are averaged over views, by default the run's own.
        """
        views = [view(self.tensor(pixels)) for view in VIEWS[tta or self.settings.trainer.tta]]
        features = [self._features(self._frozen(view) if self._frozen else view) for view in views]
        logits = torch.stack([self.network.head(each) for each in features]).mean(0)
        return logits.cpu(), features[0].cpu()

    def logits(self, pixels: np.ndarray, tta: TestViews | None = None) -> Tensor:
        return self.outputs(pixels, tta)[0]

    def _features(self, x: Tensor) -> Tensor:
        """From images or, where the first blocks are cached, from their output."""
        start, stop = self._frozen.count if self._frozen else 0, len(self.network.blocks) - 1
        if start and start == stop:
            return flatten(x)
        fast = self.settings.trainer.fast_kernels
        return flatten(accelerate(self.network, fast, start, stop).forward(x))

    def probabilities(self, logits: Tensor) -> Tensor:
        temperature = self.calibration.temperature if self.calibration else None
        return self.loss.probabilities(logits, temperature)

    @property
    def thresholds(self) -> Tensor | None:
        """For multi-label data, the logit above which each label is given. None stands for 0."""
        given = self.calibration and self.calibration.thresholds
        return torch.tensor(given) if given else None

    def _leads(self, logits: Tensor) -> Tensor:
        return logits if self.thresholds is None else logits - self.thresholds

    def sureness(self, leads: Tensor) -> Tensor:
        """How likely each answer is to be right. Of several labels, the closest call counts."""
        if self.task.multi_label:
            return leads.abs().amin(1).sigmoid()
        return self.confidences(leads)

    def confidences(self, logits: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """The probability of each image's first answer."""
        blocks = (some.nan_to_num().to(dtype) for (some,) in in_blocks(logits))
        firsts = (self.probabilities(b).gather(1, self._ranks(b).argmax(1, True)) for b in blocks)
        return torch.cat(list(firsts))[:, 0]

    def _ranks(self, logits: Tensor) -> Tensor:
        """By logit, as the scores are: a sigmoid rounds all large ones to 1."""
        return logits if self.thresholds is None else self.loss.unbiased(logits)

    # Scoring a data set.

    def logits_of(
        self, dataset: Dataset, rows: np.ndarray, out_of_fold: bool, tta: TestViews
    ) -> Tensor:
        """With `out_of_fold`, a training image is scored by the head that never saw it."""
        if self._frozen:
            return self._cached_logits(self._frozen, dataset, rows, out_of_fold, VIEWS[tta])
        return torch.cat([self.logits(dataset.pixels[batch], tta) for batch in self.batches(rows)])

    @torch.no_grad()
    @exact_arithmetic()
    def features_of(self, dataset: Dataset, rows: np.ndarray) -> Tensor:
        inputs = dataset.pixels
        if self._frozen:
            inputs = self._frozen.table(dataset, rows, VIEWS["none"]).values[0]
        return torch.cat([self._features(self.tensor(inputs[b])).cpu() for b in self.batches(rows)])

    def batches(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.split(rows, range(self.batch_size, len(rows), self.batch_size))

    def regrouped(self, dataset: Dataset) -> Dataset:
        """With the copies that cross-validation found."""
        joined = self.folds.group_of if self.folds and dataset.out_of_fold else None
        return dataset.regrouped(joined) if joined else dataset

    def held_out_logits(self, dataset: Dataset) -> dict[SplitName, Tensor]:
        tta = self.settings.trainer.tta
        return {
            split: self.logits_of(dataset, rows, split == "val" and dataset.out_of_fold, tta)
            for split in SCORED
            if len(rows := dataset.rows_of(split))
        }

    def evaluate(
        self, dataset: Dataset, known: dict[SplitName, Tensor] | None = None
    ) -> dict[SplitName, Scored]:
        """Score the validation and test images, as far as there are any."""
        dataset, scored = self.regrouped(dataset), {}
        for split, logits in (known or self.held_out_logits(dataset)).items():
            rows, leads = dataset.rows_of(split), self._leads(logits)
            if split == "val" and self.thresholds is not None:  # these images chose them
                labels, groups = dataset.labels[rows], dataset.group_names(rows)
                leads = logits - out_of_fold_thresholds(logits.numpy(), labels, groups)
            scores = self._scores(dataset, rows, logits, leads)
            scores["chose_epoch"] = split == "val" and not dataset.out_of_fold and self._epochs > 1
            if not (clean := ~dataset.leaked(split)).all():
                parts = (rows[clean], logits[clean], leads[clean])
                rest = self._scores(dataset, *parts) if clean.any() else {}
                rest.pop("classes", None)
                scores["without_leaks"] = {"images": int(clean.sum()), **rest}
            scored[split] = Scored(scores, logits, leads)
        return scored

    def _scores(self, dataset: Dataset, rows: np.ndarray, logits: Tensor, leads: Tensor) -> Scores:
        labels, groups = dataset.labels[rows], np.array(dataset.group_names(rows))
        scores: Scores = self.loss.score(logits, torch.from_numpy(labels), leads)
        score, decisive = scores[self.task.metric], finite(leads.numpy())
        return scores | summarise(self.task, logits.numpy(), labels, groups, score, decisive)

    def predicted(self, dataset: Dataset, scored: dict[SplitName, Scored]) -> Iterator[Predicted]:
        """The rows of `predictions.csv`."""
        for split, (_, logits, leads) in scored.items():
            answers = self.task.decide(leads.numpy())
            chances = self.confidences(logits).tolist()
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

    # Answering for new images.

    def predict(
        self, paths_or_images: Any, top: int | None = None, doubt: bool | float = False
    ) -> list[Prediction]:
        """One `Prediction` per image, for one or many files, folders, Pillow images or arrays.

        Each holds the `top` likeliest labels: by default one or, for multi-label data, all that
        apply. `doubt` marks the doubtful ones; a number gives the precision that the rest should
        have. An unreadable image gives a warning, and a prediction with `.error` and no labels.
        """
        return collected(self.stream(paths_or_images, top, doubt))

    def embed(self, paths_or_images: Any) -> Embeddings:
        """The features of each image, with its path. It takes what `predict` takes."""
        predictions = collected(self.stream(paths_or_images, features=True))
        return Embeddings.of(predictions, self.feature_count)

    def stream(
        self,
        paths_or_images: Any,
        top: int | None = None,
        doubt: bool | float = False,
        features: bool = False,
    ) -> Iterator[tuple[Prediction, np.ndarray | None]]:
        """As `predict`, a batch at a time, each with the pixels that the network saw."""
        if top is not None and top < 1:
            raise UserError(f"top must be 1 or more, not {top}.")
        judge = self._doubt(PRECISION if doubt is True else doubt) if doubt else None
        if not self._ended:
            line = f"{self.run.result_file} says that the run has not ended"
            stderr.print(f"{line}, so its probabilities are not calibrated.", style="yellow")
        return self._stream(paths_or_images, top, judge, features)

    def _stream(
        self, given: Any, top: int | None, judge: Doubt | None, keep_features: bool
    ) -> Iterator[tuple[Prediction, np.ndarray | None]]:
        data = self.settings.data
        sources, to_decode = itertools.tee(single_images(given, bool(data.bands)))
        decoded = map(self._checked, decode_many(to_decode, Decoding.of(data, self.size)))
        pairs = zip(sources, decoded, strict=True)
        while batch := list(itertools.islice(pairs, self.batch_size)):
            answers = self._answers(
                [d.pixels for _, d in batch if isinstance(d, Decoded)], top, judge, keep_features
            )
            for source, result in batch:
                path = source if isinstance(source, Path) else None
                if isinstance(result, Decoded):
                    yield replace(next(answers), path=path), result.pixels
                elif path and os.path.isdir(path):  # noqa: PTH112 - never raises
                    yield Prediction(path, error="it holds no images"), None
                else:
                    yield Prediction(path, error=str(result)), None

    def _doubt(self, precision: float) -> Doubt:
        if not 0 < precision < 1:
            raise UserError(f"A precision lies between 0 and 1, such as 0.99, not {precision}.")
        if not self.calibration:
            result = self.run.result
            verb = "repeat" if result.status == "finished" else "resume"
            more = ["data.val_fraction=0.1"] * (verb == "repeat" and not result.counts["val"])
            raise UserError(
                "This run cannot mark doubt: it has not ended, had no validation images, or is "
                f"from release 0.1.0. Train it with: {self.run.command(verb, self.settings, *more)}"
            )
        judge = Doubt(read_experience(self.run), precision)
        if math.isinf(judge.least_sureness):
            stderr.print(
                f"Every answer is unsure: the run's validation images are too few, or too often "
                f"wrong, to show a precision of {precision:g}. Ask for less, with --precision.",
                style="yellow",
            )
        return judge

    def _checked(self, image: Decoded | UnreadableImage) -> Decoded | UnreadableImage:
        """Refuse an image that would be black or white to the run, for its scale alone."""
        if isinstance(image, UnreadableImage) or not image.extent:
            return image
        known, high = self.settings.data.range, image.extent[1]
        if known == (0, 1) and high > DIM:
            return UnreadableImage(
                f"its values reach {high:g}, and the run knows 0–1; scale it as the training images"
            )
        if not known and image.pixels.max() <= DIM < high / 2:
            return UnreadableImage(
                f"its values reach only {high:g}, and the run knows 8-bit images; save it in 8 bits"
            )
        return image

    def _answers(
        self, images: list[np.ndarray], top: int | None, judge: Doubt | None, keep_features: bool
    ) -> Iterator[Prediction]:
        logits, features = self.outputs(np.stack(images))
        leads, chances = self._leads(logits), self.probabilities(logits).numpy()
        marks = judge.marks(self.sureness(leads), features) if judge else [None] * len(images)
        given = [self.task.names(answer) for answer in self.task.decide(leads.numpy())]
        ranks, counts = self._ranks(logits), np.array([len(names) for names in given])
        if top:
            counts = np.full(len(images), min(top, len(self.classes)))
        elif self.task.multi_label:
            ranks = ranks.where(leads > 0, -torch.inf)
        order = ranks.argmax(1, True) if counts.max() == 1 else ranks.topk(counts.max()).indices
        for row, ranking in enumerate(order.tolist()):
            labels = {self.classes[i]: float(chances[row, i]) for i in ranking[: counts[row]]}
            own = features[row].numpy().copy() if keep_features else None
            yield Prediction(None, labels, doubt=marks[row], given=given[row], features=own)
