"""The output of a network's frozen first blocks, which stands in for the images."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_MOMENTS = 4096  # features of an image
SAMPLED_IMAGES = 4096


class Features(NamedTuple):
    """For one batch. The network goes on from the block after the first `blocks`."""

    values: Tensor
    blocks: int


@dataclass(frozen=True)
class FeatureTable:
    """For a data set."""

    blocks: int
    values: np.ndarray
    """(view, row, …). In training, a second view is the mirror image."""
    rows: np.ndarray
    """The rows that are filled in."""
    computed: int
    """How many outputs were not in the cache."""

    @property
    def flat(self) -> np.ndarray:
        """All rows of the first view, then all of the second."""
        return self.values.reshape(-1, *self.values.shape[2:])

    def take(self, rows: np.ndarray) -> Features:
        return Features(torch.from_numpy(self.values[0, rows]), self.blocks)

    @cached_property
    def sample(self) -> Tensor:
        return self.take(self.rows[:: 1 + len(self.rows) // SAMPLED_IMAGES]).values

    @cached_property
    def moments(self) -> Tensor | None:
        """The mean of x xᵀ, where x is an image's flat features and a 1. None for a large map."""
        if self.values.ndim > 3 or self.values.shape[2] > MAX_MOMENTS:
            return None
        x = torch.nn.functional.pad(self.sample.double(), (0, 1), value=1)
        return x.T @ x / len(x)
