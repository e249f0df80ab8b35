"""The images that deserve a second look: likely wrong labels, near copies and outliers."""

from collections.abc import Iterator

import numpy as np

from cnn_lab.data.copies import Copies
from cnn_lab.data.dataset import Dataset
from cnn_lab.data.neighbours import Neighbours
from cnn_lab.runs.predictions import Problem, Suspect
from cnn_lab.task.metrics import finite

OUTLIER_NEIGHBOURS = 5
OUTLIER_SPREADS = 3.0  # beyond the median, in robust standard deviations


def audit(
    dataset: Dataset, logits: np.ndarray, neighbours: Neighbours, copies: Copies
) -> list[Suspect]:
    """From out-of-fold logits, in the order of the training rows. The likeliest come first."""
    task, rows = dataset.task, dataset.splits["train"]
    logits = finite(logits)
    answers = task.decide(logits)

    def above(scores: np.ndarray, limit: float, problem: Problem) -> Iterator[Suspect]:
        for place in np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > limit)]:
            label, suggested = dataset.label_names(rows[place]), task.names(answers[place])
            yield Suspect(
                dataset.path(rows[place]), problem, label, suggested, float(scores[place])
            )

    # Log odds rank the sure cases, which probabilities would all put near 1.
    disagreement = task.disagreement(logits, dataset.labels[rows])
    distances = 1 - neighbours.similarities[:, :OUTLIER_NEIGHBOURS].mean(1)
    usual = np.median(distances)
    spread = 1.48 * np.median(np.abs(distances - usual))
    return [
        *above(disagreement, 0, "wrong_label"),
        *_near_copies(dataset, copies),
        *above(distances, max(usual + OUTLIER_SPREADS * spread, 1.5 * usual), "outlier"),
    ]


def _near_copies(dataset: Dataset, copies: Copies) -> Iterator[Suspect]:
    """The first of some copies gets no row, so skipping every row keeps one of them."""
    listed = set()
    for pair, similarity in zip(
        dataset.splits["train"][copies.pairs], copies.similarities, strict=True
    ):
        original, copy = sorted(pair.tolist(), key=dataset.path)
        if copy not in listed:
            listed.add(copy)
            path, label = dataset.path(copy), dataset.label_names(copy)
            yield Suspect(path, "near_copy", label, (), float(similarity), dataset.path(original))
