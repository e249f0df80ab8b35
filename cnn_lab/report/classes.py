"""The run page's view of one split: scores per class, confusions, and the worst mistakes."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps

from cnn_lab.data.dataset import Dataset
from cnn_lab.inference.explain import grad_cam, overlay
from cnn_lab.inference.model import Model, Scored
from cnn_lab.runs.split import SplitName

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
    def __init__(self, model: Model, dataset: Dataset, split: SplitName, scored: Scored) -> None:
        self.model, self.dataset, self.split = model, dataset, split
        self.logits, self.rows = scored.leads.nan_to_num().numpy(), dataset.rows_of(split)
        self.labels = dataset.labels[self.rows]
        self.chances = model.probabilities(scored.logits.nan_to_num().double()).numpy()
        self.matrix = dataset.task.confusion(self.logits, self.labels)

    @property
    def is_large(self) -> bool:
        return len(self.dataset.classes) > MOST_NAMED_CLASSES

    def class_rows(self) -> list[ClassRow]:
        """In the order of the classes or, where they are many, the lowest F1 first."""
        areas: list[float | None] = [None] * len(self.dataset.classes)
        task = self.dataset.task
        true, given, found = task.tally(self.logits, self.labels)
        if (each := task.average_precisions(self.chances, self.labels)) is not None:
            areas = [100 * area if n else None for area, n in zip(each, true, strict=True)]
        columns = (self.dataset.classes, found, given - found, true - found, areas)
        rows = [ClassRow(*cells) for cells in zip(*columns, strict=True)]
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
        """The most confident first."""
        most = min(MOST_MISTAKES, 3 * self.model.batch_size)  # Grad-CAM holds all in memory
        if not (found := self.dataset.task.mistakes(self.logits, self.chances, self.labels)[:most]):
            return []
        worst, chosen = map(list, zip(*found, strict=True))
        dataset, rows = self.dataset, self.rows[worst]
        images = dataset.pixels[rows]
        heats = grad_cam(self.model, images, chosen)
        return [
            Mistake(
                overlay(image, heat, THUMBNAIL),
                dataset.classes[index],
                float(self.chances[place, index]),
                dataset.label_names(row),
                dataset.path(row),
            )
            for place, row, index, image, heat in zip(
                worst, rows, chosen, images, heats, strict=True
            )
        ]
