"""Scores in percent, from the logits of a whole split."""

import math

from torch import Tensor

from cnn_lab.runs import Scores
from cnn_lab.training.losses import Loss

THRESHOLD = 0.5
"""In multi-label data, a label applies above this probability."""


def score(loss: Loss, logits: Tensor, labels: Tensor) -> Scores:
    value = float(loss(logits, labels))
    scores: Scores = {"loss": value if math.isfinite(value) else None}
    if labels.dim() == 1:
        # argmax, since a top-k test would count a dead network's ties as correct.
        return scores | {"accuracy": 100 * int((logits.argmax(1) == labels).sum()) / len(labels)}
    # A class with no positive image has no precision, and is left out of both means.
    present = labels.any(0).bool().cpu()
    each = per_label(logits, labels).items()
    return scores | {name: 100 * float(row[present].mean().nan_to_num()) for name, row in each}


def per_label(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Each label's average precision and F1, in 0–1."""
    from torchmetrics.functional import classification as metrics  # takes a second or more

    arguments = (logits.cpu().double().nan_to_num().sigmoid(), labels.cpu().long(), labels.shape[1])
    return {
        "map": metrics.multilabel_average_precision(*arguments, average=None),
        "f1": metrics.multilabel_f1_score(*arguments, THRESHOLD, average=None),
    }
