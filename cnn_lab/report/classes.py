"""The run page's view of one split: scores per class, confusions, and the worst mistakes."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from cnn_lab.data.dataset import Dataset
from cnn_lab.inference.explain import glow, grad_cam
from cnn_lab.inference.model import Model, Scored
from cnn_lab.report.photos import photos
from cnn_lab.runs.result import Scores
from cnn_lab.runs.split import SplitName

MOST_CLASSES = 1000
MOST_IN_MATRIX = 25
MOST_MISTAKES = 16


def worst_first(scores: Scores) -> list[tuple[str, dict[str, Any]]]:
    """Each class's figures. Those with no scored image come last."""
    classes = scores.get("classes", {}).items()
    return sorted(classes, key=lambda item: (not item[1]["images"], item[1]["f1"] or 0))


@dataclass
class Mistake:
    picture: Image.Image
    heat: Image.Image
    label: str
    probability: float
    truth: tuple[str, ...]
    source: str


class Breakdown:
    def __init__(self, model: Model, dataset: Dataset, split: SplitName, scored: Scored) -> None:
        self.model, self.dataset = model, dataset
        self.leads, self.rows = scored.leads.nan_to_num().numpy(), dataset.rows_of(split)
        self.labels = dataset.labels[self.rows]
        self.chances = model.probabilities(scored.logits.nan_to_num().double()).numpy()
        self.wrong = dataset.task.mistakes(self.leads, self.chances, self.labels)
        """Each image with a wrong answer, and the class in question. The most confident first."""

    def matrix(self) -> np.ndarray | None:
        """Images by true and predicted class, where there are few enough classes to read it."""
        if len(self.dataset.classes) > MOST_IN_MATRIX:
            return None
        return self.dataset.task.confusion(self.leads, self.labels)

    def taken_for(self) -> dict[str, tuple[str, int]]:
        """For single-label data, each class's commonest wrong answer, and how often it came."""
        if self.dataset.task.multi_label:
            return {}
        names = self.dataset.classes
        pairs = Counter((names[self.labels[place]], names[said]) for place, said in self.wrong)
        return {truth: (said, count) for (truth, said), count in reversed(pairs.most_common())}

    def mistakes(self) -> list[Mistake]:
        if not self.wrong:
            return []
        places, chosen = np.array(self.wrong[:MOST_MISTAKES]).T
        model, dataset, rows = self.model, self.dataset, self.rows[places]
        batches = zip(model.batches(rows), model.batches(chosen), strict=True)
        heats = [grad_cam(model, dataset.pixels[some], said.tolist()) for some, said in batches]
        pictures = photos(dataset, model.settings.data, rows.tolist())
        return [
            Mistake(
                picture,
                glow(heat),
                dataset.classes[index],
                float(self.chances[place, index]),
                dataset.label_names(row),
                dataset.path(row),
            )
            for place, row, index, picture, heat in zip(
                places, rows, chosen, pictures, np.concatenate(heats), strict=True
            )
        ]
