"""`predictions.csv` and `audit.csv`: what a run says about each of its images."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from cnn_lab.runs.split import SplitName, join_labels
from cnn_lab.system.storage import write_csv

Problem = Literal["wrong_label", "near_copy", "outlier"]
Labels = tuple[str, ...]


class Predicted(NamedTuple):
    path: str
    split: SplitName
    label: Labels
    predicted: Labels
    probability: float
    """Of the likeliest class."""


class Suspect(NamedTuple):
    path: str
    problem: Problem
    label: Labels
    suggested: Labels
    score: float
    copy_of: str = ""
    """The other image of a near copy."""


def write_predictions(file: Path, rows: Iterable[Predicted]) -> None:
    lines = (
        (path, split, join_labels(label), join_labels(predicted), round(probability, 6))
        for path, split, label, predicted, probability in rows
    )
    write_csv(file, [Predicted._fields, *lines])


def write_audit(file: Path, suspects: Iterable[Suspect]) -> None:
    lines = (
        (path, problem, join_labels(label), copy_of or join_labels(suggested), round(score, 4), "")
        for path, problem, label, suggested, score, copy_of in suspects
    )
    write_csv(file, [("path", "problem", "label", "suggested", "score", "correction"), *lines])
