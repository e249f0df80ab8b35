"""Scores in percent, from the logits of a whole split."""

import math

from torch import Tensor
from torchmetrics.functional import classification as metrics

from cnn_lab.runs import Scores
from cnn_lab.training.losses import Loss


def score(loss: Loss, logits: Tensor, labels: Tensor) -> Scores:
    value = float(loss(logits, labels))
    scores: Scores = {"loss": value if math.isfinite(value) else None}
    if labels.dim() == 1:
        # argmax, since a top-k test would count a dead network's ties as correct.
        return scores | {"accuracy": 100 * int((logits.argmax(1) == labels).sum()) / len(labels)}
    # A class with no positive image has no precision, and is left out of both means.
    present = labels.any(0).bool()
    chances, labels = logits.cpu().double().nan_to_num().sigmoid(), labels.cpu().long()
    arguments = (chances, labels, labels.shape[1])
    each = {
        "map": metrics.multilabel_average_precision(*arguments, average=None),
        "f1": metrics.multilabel_f1_score(*arguments, average=None),
    }
    return scores | {
        name: 100 * float(values[present.cpu()].mean().nan_to_num())
        for name, values in each.items()
    }
