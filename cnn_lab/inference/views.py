"""Test-time augmentation."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from cnn_lab.settings.training import TestViews


def mean_over_views(forward: Callable[[Tensor], Tensor], images: Tensor, tta: TestViews) -> Tensor:
    """The logits, averaged over 1, 2 or 6 views of each image."""
    views = [images]
    if tta == "flip_shift":
        padded = F.pad(images.float().permute(0, 3, 1, 2), (1, 1, 1, 1), "reflect")
        padded = padded.permute(0, 2, 3, 1).to(images.dtype)
        views += [padded[:, :-2, :-2].contiguous(), padded[:, 2:, 2:].contiguous()]
    if tta != "none":
        views += [view.flip(2) for view in views]
    return torch.stack([forward(view) for view in views]).mean(0)
