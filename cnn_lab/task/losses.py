"""The losses. Each takes class indices, or soft or multi-hot targets."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cnn_lab.settings.training import AnyLoss, CustomLoss, WeightedLoss
from cnn_lab.system.errors import UserError, suggest
from cnn_lab.task.custom_loss import OwnLoss
from cnn_lab.task.metrics import finite
from cnn_lab.task.tasks import Task

BLOCK_LOGITS = 2**22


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
            each = each * (as_targets(logits, labels) @ self.class_weights)
        return each.mean()

    @cached_property
    def own(self) -> OwnLoss:
        """Imported on first use, so that a run predicts without the file."""
        assert isinstance(self.settings, CustomLoss)
        return OwnLoss(self.settings)

    def unbiased(self, logits: Tensor) -> Tensor:
        """Without the log odds that `pos_weight` adds. The likeliest single class stays so."""
        added = self.pos_weight.log()
        return logits - (added if self.task.multi_label else added.mean())

    @property
    def favour(self) -> Tensor:
        """The factor by which class weights raise each class in a softmax."""
        weights = self.class_weights
        return weights if self.settings.picks_one_class else torch.ones_like(weights)

    def probabilities(self, logits: Tensor, temperature: float | None = None) -> Tensor:
        if temperature:
            logits = self.unbiased(logits) / temperature - self.favour.log()
        return logits.softmax(1) if self.settings.picks_one_class else logits.sigmoid()

    def score(
        self, logits: Tensor, labels: Tensor, leads: Tensor | None = None
    ) -> dict[str, float | None]:
        """The loss, which is None if it is not finite, and the task's metrics."""
        device = self.pos_weight.device
        loss = sum(
            len(some) / len(logits) * float(self(some.to(device), theirs.to(device)))
            for some, theirs in in_blocks(logits, labels)
        )
        decisive = None if leads is None else finite(leads.numpy())
        metrics = self.task.score(logits.numpy(force=True), labels.numpy(force=True), decisive)
        return {"loss": loss if math.isfinite(loss) else None, **metrics}


def in_blocks(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Some images at a time, so that the copies which a calculation makes stay small."""
    images = max(1, BLOCK_LOGITS // logits.shape[1])
    return zip(*(each.split(images) for each in (logits, *others)), strict=True)


def as_targets(logits: Tensor, labels: Tensor) -> Tensor:
    return (F.one_hot(labels, logits.shape[1]) if labels.dim() == 1 else labels).to(logits.dtype)


def _sparse_softmax(loss: Loss, logits: Tensor, labels: Tensor) -> Tensor:
    smoothing = loss.settings.label_smoothing
    return F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)


def _softmax(loss: Loss, logits: Tensor, labels: Tensor) -> Tensor:
    return _sparse_softmax(loss, logits, as_targets(logits, labels))


def _sigmoid(loss: Loss, logits: Tensor, labels: Tensor) -> Tensor:
    smoothing = loss.settings.label_smoothing
    targets = as_targets(logits, labels) * (1 - smoothing) + smoothing / 2
    return F.binary_cross_entropy_with_logits(
        logits, targets, pos_weight=loss.pos_weight, reduction="none"
    ).mean(1)


def _custom(loss: Loss, logits: Tensor, labels: Tensor) -> Tensor:
    smoothing, softmax = loss.settings.label_smoothing, loss.settings.picks_one_class
    if smoothing or not softmax:
        answers = logits.shape[1] if softmax else 2
        labels = as_targets(logits, labels) * (1 - smoothing) + smoothing / answers
    return loss.own(logits, labels)


LOSSES: dict[str, Callable[[Loss, Tensor, Tensor], Tensor]] = {
    "sparse_softmax": _sparse_softmax,
    "softmax": _softmax,
    "sigmoid": _sigmoid,
    "weighted": _sigmoid,
    "custom": _custom,
}
"""By `loss.type`, the function that gives each image's loss."""
