"""`doubt.npz`: what a run keeps of its data, to tell when an answer is doubtful."""

from typing import NamedTuple

import numpy as np

from cnn_lab.runs.folder import RunFolder
from cnn_lab.system.storage import atomic_write


class Experience(NamedTuple):
    centre: np.ndarray
    """The mean of the training images' features."""
    known: np.ndarray
    """The features of some training images, less the centre and of length 1."""
    similarities: np.ndarray
    """Of some held-out images to the nearest of those."""
    sureness: np.ndarray
    """Of the answer for each held-out image."""
    right: np.ndarray
    """Whether that answer was right."""


def write_experience(run: RunFolder, experience: Experience) -> None:
    with atomic_write(run.doubt_file) as file:
        np.savez(file, allow_pickle=False, **experience._asdict())


def read_experience(run: RunFolder) -> Experience:
    try:
        with np.load(run.doubt_file) as stored:  # a zip file, whose checksums tell of any damage
            return Experience(**stored)
    except Exception as error:
        raise run.damaged(run.doubt_file) from error
