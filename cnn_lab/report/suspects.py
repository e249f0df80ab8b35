"""The run page's view of the audit: the likeliest of each problem, with their pictures."""

from dataclasses import dataclass

from PIL import Image

from cnn_lab.data.dataset import Dataset
from cnn_lab.report.photos import photos
from cnn_lab.runs.predictions import Problem, Suspect
from cnn_lab.settings.data import DataSettings

MOST_SHOWN: dict[Problem, int] = {"wrong_label": 60, "near_copy": 12, "outlier": 12}


@dataclass
class Gallery:
    problem: Problem
    total: int
    shown: list[tuple[Suspect, list[Image.Image]]]
    """A near copy has two pictures."""


def galleries(suspects: list[Suspect], dataset: Dataset, data: DataSettings) -> list[Gallery]:
    row_of = {dataset.path(row): row for row in dataset.rows.tolist()}
    found = []
    for problem, most in MOST_SHOWN.items():
        own = [suspect for suspect in suspects if suspect.problem == problem]
        shown = [suspect for suspect in own if suspect.path in row_of][:most]
        pairs = [[row_of[p] for p in (s.path, s.copy_of) if p in row_of] for s in shown]
        pictures = iter(photos(dataset, data, [row for pair in pairs for row in pair]))
        each = [[next(pictures) for _ in pair] for pair in pairs]
        found.append(Gallery(problem, len(own), list(zip(shown, each, strict=True))))
    return found
