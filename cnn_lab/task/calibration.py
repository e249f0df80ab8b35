"""Fit a temperature, and each label's threshold, to the logits of held-out images."""

import math

import numpy as np
import torch
from torch import Tensor

from cnn_lab.task.losses import Loss, as_targets

TEMPERATURES = (0.05, 100.0)
MOST_LOGITS = 2**21  # more would not move the temperature
LEAST_IMAGES = 5  # with a label, for it to get a threshold of its own
FOLDS = 5


def fit_temperature(loss: Loss, logits: Tensor, labels: Tensor) -> float:
    """The one that makes the labels likeliest, found by bisection on the likelihood's slope."""
    step = 1 + logits.numel() // MOST_LOGITS
    logits, targets = logits[::step].double(), as_targets(logits[::step], labels[::step])
    # One imagined mistake, or a run that got every image right would be sure of everything.
    even = 1 / logits.shape[1] if loss.settings.picks_one_class else targets.mean()
    targets = targets + (even - targets) / (len(targets) + 1)
    low, high = TEMPERATURES
    for _ in range(20):
        middle = math.sqrt(low * high)
        too_sure = ((loss.probabilities(logits, middle) - targets) * loss.unbiased(logits)).sum()
        low, high = (middle, high) if too_sure > 0 else (low, middle)
    return float(f"{high:.4g}")


def fit_thresholds(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each label, the logit above which giving it has the best F1. Of ties, the nearest 0."""
    thresholds = np.zeros(logits.shape[1], np.float32)
    for index in np.flatnonzero(labels.sum(0) >= LEAST_IMAGES):
        every, own = np.sort(logits[:, index]), np.sort(logits[labels[:, index] > 0, index])
        tried = np.append((every[:-1] + every[1:]) / 2, np.zeros(1))
        given, found = (len(each) - np.searchsorted(each, tried, "right") for each in (every, own))
        f1 = found / (given + len(own))
        best = tried[f1 == f1.max()]
        thresholds[index] = best[np.abs(best).argmin()]
    return thresholds


def out_of_fold_thresholds(logits: np.ndarray, labels: np.ndarray, groups: list[str]) -> Tensor:
    """Each image's thresholds from other images alone, so that they cannot flatter its score."""
    folds = np.unique(groups, return_inverse=True)[1] % FOLDS
    each = [fit_thresholds(logits[folds != fold], labels[folds != fold]) for fold in range(FOLDS)]
    return torch.from_numpy(np.stack(each)[folds])
