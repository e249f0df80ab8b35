"""The run page's view of one split: scores per class, confusions, and the worst mistakes."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchmetrics.functional import classification as metrics

from cnn_lab.data.dataset import Dataset
from cnn_lab.data.module import take
from cnn_lab.inference.explain import grad_cam, overlay
from cnn_lab.inference.model import THRESHOLD, Model
from cnn_lab.runs import SplitName

MOST_NAMED_CLASSES = 25  # in the confusion matrix; beyond that it is a picture
MOST_CONFUSIONS = 10
MOST_MISTAKES = 12
THUMBNAIL = 128


@dataclass
class ClassRow:
    name: str
    found: int
    false: int
    """Images that were given this class wrongly."""
    missed: int
    average_precision: float | None = None

    @property
    def images(self) -> int:
        return self.found + self.missed

    @property
    def scores(self) -> list[float | None]:
        """Precision, recall and F1 in percent; None where there is nothing to divide by."""
        given = self.found + self.false
        totals = (given, self.images, (given + self.images) / 2)
        return [100 * self.found / total if total else None for total in totals]


@dataclass
class Mistake:
    picture: Image.Image
    label: str
    probability: float
    truth: tuple[str, ...]
    source: str


class Breakdown:
    def __init__(self, model: Model, dataset: Dataset, split: SplitName, logits: Tensor) -> None:
        self.model, self.dataset, self.split = model, dataset, split
        self.logits, self.rows = logits.nan_to_num(), dataset.splits[split]
        self.labels = torch.from_numpy(dataset.labels[self.rows]).long()
        self.chances = model.classifier.loss.probabilities(self.logits.double())
        self.matrix: np.ndarray | None = None
        """Images by true and predicted class; multi-label data has no such thing."""
        if not dataset.multi_label:
            arguments = (self.logits.argmax(1), self.labels, len(dataset.classes))
            self.matrix = metrics.multiclass_confusion_matrix(*arguments).numpy()

    @property
    def is_large(self) -> bool:
        return len(self.dataset.classes) > MOST_NAMED_CLASSES

    def class_rows(self) -> list[ClassRow]:
        """In the order of the classes or, where they are many, the lowest F1 first."""
        if self.matrix is None:
            arguments = (self.chances, self.labels, len(self.dataset.classes))
            counts = metrics.multilabel_stat_scores(*arguments, THRESHOLD, average=None)
            found, false, _, missed, images = counts.T.tolist()
            areas = metrics.multilabel_average_precision(*arguments, average=None).tolist()
            percents = [100 * area if n else None for area, n in zip(areas, images, strict=True)]
            columns = [found, false, missed, percents]
        else:
            right = self.matrix.diagonal()
            columns = np.stack(
                [right, *(self.matrix.sum(axis) - right for axis in (0, 1))]
            ).tolist()
        rows = [ClassRow(*cells) for cells in zip(self.dataset.classes, *columns, strict=True)]
        if self.is_large:
            rows.sort(key=lambda row: (not row.images, row.scores[2] or 0))
        return rows

    def matrix_picture(self) -> Image.Image:
        """At most 250 cells a side, each the darkest of the classes that it covers."""
        assert self.matrix is not None
        shares = torch.from_numpy(self.matrix / self.matrix.sum(1, keepdims=True).clip(min=1))
        cells = torch.nn.functional.adaptive_max_pool2d(shares[None], min(250, len(shares)))[0]
        levels = Image.fromarray((255 * cells.sqrt()).byte().numpy())
        return ImageOps.colorize(levels, black="white", white="#1d4ed8")

    def confusions(self) -> list[tuple[str, str, int]]:
        """The commonest errors: true class, predicted class, images."""
        assert self.matrix is not None
        names, pairs = self.dataset.classes, np.argwhere(self.matrix).tolist()
        errors = [(names[i], names[j], int(self.matrix[i, j])) for i, j in pairs if i != j]
        return sorted(errors, key=lambda error: -error[2])[:MOST_CONFUSIONS]

    def mistakes(self) -> list[Mistake]:
        """The most confident first. In multi-label data, each image's worst label counts."""
        if self.matrix is None:
            confidence, classes = torch.where(self.labels > 0, -self.logits, self.logits).max(1)
            wrong = confidence > 0
        else:
            confidence, classes = self.chances.amax(1), self.logits.argmax(1)
            wrong = classes != self.labels
        order = confidence.argsort(descending=True, stable=True)
        most = min(MOST_MISTAKES, 3 * self.model.batch_size)  # Grad-CAM holds all in memory
        worst = order[wrong[order]][:most].tolist()
        if not worst:
            return []
        dataset, rows, chosen = self.dataset, self.rows[worst], classes[worst].tolist()
        images = take(dataset, rows)[0]
        heats = grad_cam(self.model, images, chosen)
        return [
            Mistake(
                overlay(image.numpy(), heat, THUMBNAIL),
                dataset.classes[index],
                float(self.chances[place, index]),
                dataset.label_names(row),
                dataset.paths[row] if dataset.paths else f"image {row}",
            )
            for place, row, index, image, heat in zip(
                worst, rows, chosen, images, heats, strict=True
            )
        ]
