"""Mark answers that are `unsure`, and pictures that are `unfamiliar`."""

from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cnn_lab.runs.doubt import Experience

Mark = Literal["unsure", "unfamiliar"]

PRECISION = 0.95
EVEN = 0.5  # an answer that is more likely wrong than right is always unsure
NEIGHBOURS = 5
UNFAMILIAR_SHARE = 0.04  # of the held-out images


class Doubt:
    def __init__(self, experience: Experience, precision: float) -> None:
        self.centre = torch.from_numpy(experience.centre)
        self.known = torch.from_numpy(experience.known).float()
        self.least_sureness = least_sureness(experience.sureness, experience.right, precision)
        # The quantile that a new image of the same kind falls below with that chance.
        self.least_similarity = np.quantile(
            experience.similarities, UNFAMILIAR_SHARE, method="weibull"
        )

    def marks(self, sureness: Tensor, features: Tensor) -> list[Mark | None]:
        near = similarity(directions(features, self.centre) @ self.known.T)
        familiar = (near >= float(self.least_similarity)).tolist()
        sure = (sureness >= self.least_sureness).tolist()
        return [
            "unfamiliar" if not is_familiar else None if is_sure else "unsure"
            for is_familiar, is_sure in zip(familiar, sure, strict=True)
        ]


def directions(features: Tensor, centre: Tensor) -> Tensor:
    return F.normalize(features.nan_to_num() - centre)


def similarity(cosines: Tensor) -> Tensor:
    """For each row, the mean of its highest cosines."""
    return cosines.topk(min(NEIGHBOURS, cosines.shape[1]), sorted=False).values.mean(1)


def least_sureness(sureness: np.ndarray, right: np.ndarray, precision: float) -> float:
    """The lowest from which on the held-out answers are right that often. Infinite if none is."""
    order = np.argsort(-sureness, kind="stable")
    falling = sureness[order]
    # Laplace's rule: a few right answers in a row are no proof.
    reached = (right[order].cumsum() + 1) / (np.arange(len(order)) + 3) >= precision
    if reached[-1]:
        return EVEN
    limits = falling[:-1][reached[:-1] & (falling[:-1] > falling[1:])]
    return max(EVEN, float(limits.min(initial=np.inf)))
