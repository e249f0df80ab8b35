"""The losses. Each takes class indices, or soft or multi-hot targets."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cnn_lab.settings.training import AnyLoss, WeightedLoss
from cnn_lab.system.errors import UserError, suggest
from cnn_lab.task.tasks import Task


class Loss(nn.Module):
    class_weights: Tensor
    pos_weight: Tensor

    def __init__(self, settings: AnyLoss, task: Task) -> None:
        super().__init__()
        task.check_loss(settings)
        self.settings, self.task = settings, task
        self.register_buffer("class_weights", torch.ones(len(task.classes)))
        self.register_buffer("pos_weight", torch.ones(len(task.classes)))

    def fit(self, counts: np.ndarray, images: int) -> None:
        """Set the weights from the number of training images in each class."""
        seen = torch.from_numpy(counts).clamp(min=1)
        if self.settings.class_weights:
            self.class_weights.copy_(images / (int(np.count_nonzero(counts)) * seen))
        if isinstance(self.settings, WeightedLoss):
            self.pos_weight.copy_(
                self._pos_weight(self.settings, (images - seen).clamp(min=1) / seen)
            )

    def _pos_weight(self, settings: WeightedLoss, balanced: Tensor) -> Tensor:
        given, classes = settings.pos_weight, self.task.classes
        if isinstance(given, dict):
            for name in given.keys() - classes:
                raise UserError(f"loss.pos_weight: no class {name}. {suggest(name, classes)}")
            given = [given.get(name, 1.0) for name in classes]
        if isinstance(given, list) and len(given) != len(classes):
            raise UserError(
                f"loss.pos_weight has {len(given)} values for {len(classes)} classes. "
                "Give one per class, or a single number."
            )
        return balanced if given == "balanced" else torch.tensor(given)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        each = LOSSES[self.settings.type](self, logits, labels)
        if self.settings.class_weights:
            each = each * (_targets(logits, labels) @ self.class_weights)
        return each.mean()

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1) if self.settings.picks_one_class else logits.sigmoid()

    def score(self, logits: Tensor, labels: Tensor) -> dict[str, float | None]:
        """The loss, which is None if it is not finite, and the task's metrics."""
        device = self.pos_weight.device
        loss = float(self(logits.to(device), labels.to(device)))
        metrics = self.task.score(logits.numpy(force=True), labels.numpy(force=True))
        return {"loss": loss if math.isfinite(loss) else None, **metrics}


def _targets(logits: Tensor, labels: Tensor) -> Tensor:
    return (F.one_hot(labels, logits.shape[1]) if labels.dim() == 1 else labels).to(logits.dtype)


def _sparse_softmax(loss: Loss, logits: Tensor, labels: Tensor) -> Tensor:
    smoothing = loss.settings.label_smoothing
    return F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)


def _softmax(loss: Loss, logits: Tensor, labels: Tensor) -> Tensor:
    return _sparse_softmax(loss, logits, _targets(logits, labels))


def _sigmoid(loss: Loss, logits: Tensor, labels: Tensor) -> Tensor:
    smoothing = loss.settings.label_smoothing
    targets = _targets(logits, labels) * (1 - smoothing) + smoothing / 2
    return F.binary_cross_entropy_with_logits(
        logits, targets, pos_weight=loss.pos_weight, reduction="none"
    ).mean(1)


LOSSES: dict[str, Callable[[Loss, Tensor, Tensor], Tensor]] = {
    "sparse_softmax": _sparse_softmax,
    "softmax": _softmax,
    "sigmoid": _sigmoid,
    "weighted": _sigmoid,
}
"""By `loss.type`, the function that gives each image's loss."""
