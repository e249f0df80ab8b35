"""Test-time augmentation."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cnn_lab.settings.training import TestViews

View = Callable[[Tensor], Tensor]


def _view(images: Tensor, shift: int, flip: bool) -> Tensor:
    if shift:
        height, width = images.shape[1:3]
        padded = F.pad(images.float().permute(0, 3, 1, 2), (1, 1, 1, 1), "reflect")
        padded = padded.permute(0, 2, 3, 1).to(images.dtype)[:, 1 + shift :, 1 + shift :]
        images = padded[:, :height, :width].contiguous()
    return images.flip(2) if flip else images


def _views(flips: tuple[bool, ...], shifts: tuple[int, ...]) -> list[View]:
    return [partial(_view, shift=shift, flip=flip) for flip in flips for shift in shifts]


VIEWS: dict[TestViews, list[View]] = {
    "none": _views((False,), (0,)),
    "flip": _views((False, True), (0,)),
    "flip_shift": _views((False, True), (0, -1, 1)),
}


def mean_over_views(forward: Callable[[Tensor], Tensor], images: Tensor, tta: TestViews) -> Tensor:
    """The logits, averaged over 1, 2 or 6 views of each image."""
    return torch.stack([forward(view(images)) for view in VIEWS[tta]]).mean(0)
