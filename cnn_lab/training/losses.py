"""The four losses. Each takes class indices, or soft or multi-hot targets."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cnn_lab.errors import UserError, suggest
from cnn_lab.settings.training import AnyLoss, WeightedLoss


class Loss(nn.Module):
    class_weights: Tensor
    pos_weight: Tensor

    def __init__(self, settings: AnyLoss, classes: list[str], multi_label: bool) -> None:
        super().__init__()
        self.settings, self.classes = settings, classes
        self.is_softmax = settings.type in ("sparse_softmax", "softmax")
        if multi_label and self.is_softmax:
            raise UserError(
                f"loss={settings.type} picks one class per image, but this data has images with "
                "several labels. Use loss=sigmoid or loss=weighted."
            )
        if multi_label and settings.class_weights:
            raise UserError(
                "loss.class_weights needs one label per image. "
                "For multi-label data use loss=weighted loss.pos_weight=balanced."
            )
        self.register_buffer("class_weights", torch.ones(len(classes)))
        self.register_buffer("pos_weight", torch.ones(len(classes)))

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
        given = settings.pos_weight
        if isinstance(given, dict):
            for name in given.keys() - self.classes:
                raise UserError(f"loss.pos_weight: no class {name}. {suggest(name, self.classes)}")
            given = [given.get(name, 1.0) for name in self.classes]
        if isinstance(given, list) and len(given) != len(self.classes):
            raise UserError(
                f"loss.pos_weight has {len(given)} values for {len(self.classes)} classes. "
                "Give one per class, or a single number."
            )
        return balanced if given == "balanced" else torch.tensor(given)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        smoothing, classes = self.settings.label_smoothing, len(self.classes)
        if self.settings.type == "sparse_softmax" and labels.dim() == 1:
            targets = labels
        else:
            targets = (F.one_hot(labels, classes) if labels.dim() == 1 else labels).to(logits.dtype)
        if self.is_softmax:
            each = F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        else:
            each = F.binary_cross_entropy_with_logits(
                logits,
                targets * (1 - smoothing) + smoothing / 2,
                pos_weight=self.pos_weight,
                reduction="none",
            ).mean(1)
        if self.settings.class_weights:
            weights = self.class_weights
            each = each * (weights[labels] if labels.dim() == 1 else labels @ weights)
        return each.mean()

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1) if self.is_softmax else logits.sigmoid()
