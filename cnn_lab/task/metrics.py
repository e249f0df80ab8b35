"""Metrics, each in percent, where more is better. A task lists the ones that it reports."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Tally(NamedTuple):
    """For each class, how many images have it, were given it, and were given it rightly."""

    labelled: np.ndarray
    given: np.ndarray
    found: np.ndarray


class Answers(NamedTuple):
    """What a network said about some images, beside the truth."""

    logits: np.ndarray
    labels: np.ndarray
    tally: Tally


class Metric(NamedTuple):
    title: str
    short: str
    """Its name where there is little room."""
    measure: Callable[[Answers], float]
    mean_of: str | None = None
    """Where it is a mean over the classes, the figure of each class that it averages."""


def finite(logits: np.ndarray) -> np.ndarray:
    """As `nan_to_num`, but with no copy where none is needed: many classes make these large."""
    extremes = [logits.min(initial=0), logits.max(initial=0)]
    return logits if np.isfinite(extremes).all() else np.nan_to_num(logits)


def accuracy(answers: Answers) -> float:
    return 100 * int(answers.tally.found.sum()) / len(answers.labels)


def balanced_accuracy(answers: Answers) -> float:
    labelled, _, found = answers.tally
    return _mean_over_classes(found / labelled.clip(min=1), answers)


def f1(answers: Answers) -> float:
    labelled, given, found = answers.tally
    return _mean_over_classes(2 * found / (labelled + given).clip(min=1), answers)


def mean_average_precision(answers: Answers) -> float:
    return _mean_over_classes(average_precisions(answers.logits, answers.labels), answers)


def average_precisions(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each class, the mean precision at the logits of its images. Equal logits tie."""
    precisions = np.zeros(logits.shape[1])
    for index, (column, has_label) in enumerate(zip(logits.T, labels.T > 0, strict=True)):
        every, own = np.sort(column), np.sort(column[has_label])
        if len(own):
            given, found = (len(each) - np.searchsorted(each, own) for each in (every, own))
            precisions[index] = np.mean(found / given)
    return precisions


def _mean_over_classes(values: np.ndarray, answers: Answers) -> float:
    """A class with no image has neither precision nor recall, so it is left out."""
    present = values[answers.tally.labelled > 0]
    return 100 * float(present.mean()) if len(present) else 0.0


METRICS = {
    "accuracy": Metric("accuracy", "accuracy", accuracy),
    "balanced_accuracy": Metric(
        "balanced accuracy", "balanced accuracy", balanced_accuracy, "recall"
    ),
    "f1": Metric("F1", "F1", f1, "f1"),
    "map": Metric("mean average precision", "mAP", mean_average_precision, "average_precision"),
}
