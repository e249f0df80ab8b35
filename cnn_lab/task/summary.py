"""What stands beside a final score: its margin, its baseline, and each class's figures."""

import math
from typing import Any

import numpy as np

from cnn_lab.task.metrics import METRICS, average_precisions, finite
from cnn_lab.task.tasks import Task

Z = 1.96  # standard errors in half of a 95% interval


def summarise(
    task: Task,
    logits: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    score: float,
    leads: np.ndarray | None = None,
) -> dict[str, Any]:
    """`score` is the task's metric on these images, and `groups` says which belong together."""
    logits = finite(logits)
    classes = _by_class(task, logits, logits if leads is None else leads, labels)
    parts = [(score, len(labels))]
    if figure := METRICS[task.metric].mean_of:
        parts = [(own[figure], own["images"]) for own in classes.values() if own["images"]] or parts
    # Kish's effective size: the images of a group count for no more than one.
    _, sizes = np.unique(groups, return_counts=True)
    percents, counts = np.array(parts, float).T
    return {
        "margin": margin(percents / 100, counts * sizes.sum() / np.square(sizes).sum()),
        "baseline": task.baselines(labels)[task.metric],
        "classes": classes,
    }


def margin(shares: np.ndarray, counts: np.ndarray) -> float:
    """Half the 95% interval of the mean of `shares`, in points. Each was taken on `counts` images.

    A few imagined answers, half of them wrong, keep it honest near 100% (Agresti and Coull).
    """
    imagined, classes = Z**2, len(shares)
    # A class with one image shows no spread of its own, so the classes are also taken as one.
    size = classes**2 / (1 / counts).sum() + imagined
    share = shares.mean() + (0.5 - shares.mean()) * imagined / size
    each = shares + (0.5 - shares) * imagined / (imagined + math.sqrt(classes) * counts)
    by_class = (each * (1 - each) / counts).sum() / classes**2 if classes > 1 else 0
    return 100 * Z * math.sqrt(max(share * (1 - share) / size, by_class))


def _by_class(
    task: Task, logits: np.ndarray, leads: np.ndarray, labels: np.ndarray
) -> dict[str, dict[str, Any]]:
    def percent(part: float, whole: float) -> float | None:
        return round(100 * part / whole, 2) if whole else None

    areas = average_precisions(logits, labels) if "map" in task.metrics else None
    figures = {}
    columns = (column.tolist() for column in task.tally(leads, labels))
    for index, (labelled, given, found) in enumerate(zip(*columns, strict=True)):
        own = figures[task.classes[index]] = {
            "images": labelled,
            "predicted": given,
            "precision": percent(found, given),
            "recall": percent(found, labelled),
            "f1": percent(2 * found, labelled + given),
        }
        if areas is not None:
            own["average_precision"] = percent(float(areas[index]), labelled > 0)
    return figures
