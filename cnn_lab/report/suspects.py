"""The run page's view of the audit: the likeliest of each problem, with their pictures."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from cnn_lab.data.dataset import Dataset
from cnn_lab.runs.predictions import Problem, Suspect

MOST_SHOWN: dict[Problem, int] = {"wrong_label": 18, "near_copy": 8, "outlier": 12}
THUMBNAIL = 192


@dataclass
class Gallery:
    problem: Problem
    total: int
    shown: list[tuple[Suspect, Image.Image]]


def galleries(suspects: list[Suspect], dataset: Dataset) -> list[Gallery]:
    row_of = {dataset.path(row): row for row in dataset.rows.tolist()}
    found = []
    for problem, most in MOST_SHOWN.items():
        own = [suspect for suspect in suspects if suspect.problem == problem]
        found.append(gallery := Gallery(problem, len(own), []))
        for suspect in own[:most]:
            if rows := [row_of[path] for path in (suspect.path, suspect.copy_of) if path in row_of]:
                picture = Image.fromarray(np.hstack(list(dataset.pixels[rows])))
                picture.thumbnail((len(rows) * THUMBNAIL, THUMBNAIL))
                gallery.shown.append((suspect, picture))
    return found
