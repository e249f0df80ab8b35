"""Augment a whole batch at once. Each image has its own draws, all from the caller's generator."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cnn_lab.settings.augment import AugmentSettings
from cnn_lab.settings.training import TestViews

_MOST_STRETCH = 4 / 3
_NOTHING = AugmentSettings()


def augment(
    images: Tensor,
    labels: Tensor,
    settings: AugmentSettings,
    classes: int,
    rng: np.random.Generator,
    epoch: int,
) -> tuple[Tensor, Tensor]:
    """Takes and gives uint8 (batch, side, side, 3). Mixed labels are float32 (batch, classes)."""
    if settings == _NOTHING:
        return images, labels
    from cnn_lab.data import pixel_loops  # Numba takes a moment to import

    source = images.contiguous().numpy()
    count, side = source.shape[:2]
    pixels = pixel_loops.transform(
        source.reshape(count, side, side * 3),
        _windows(source, settings, rng, epoch),
        _colours(source, settings.colour, rng),
        _boxes(np.full(count, settings.cutout), side, rng),
    )
    if settings.mixup or settings.cutmix:
        # Batches are shuffled, so an image's neighbour is a random partner, and never itself.
        blends, boxes, shares = _mixes(count, side, settings, rng)
        pixel_loops.mix(pixels, blends, boxes)
        labels = _mixed_labels(labels.numpy(), shares, classes)
    return torch.from_numpy(pixels.reshape(source.shape)), labels


def mean_over_views(forward: Callable[[Tensor], Tensor], images: Tensor, tta: TestViews) -> Tensor:
    """Test-time augmentation: the logits, averaged over 1, 2 or 6 views."""
    views = [images]
    if tta == "flip_shift":
        padded = F.pad(images.float().permute(0, 3, 1, 2), (1, 1, 1, 1), "reflect")
        padded = padded.permute(0, 2, 3, 1).to(images.dtype)
        views += [padded[:, :-2, :-2].contiguous(), padded[:, 2:, 2:].contiguous()]
    if tta != "none":
        views += [view.flip(2) for view in views]
    return torch.stack([forward(view) for view in views]).mean(0)


def _windows(
    images: np.ndarray, settings: AugmentSettings, rng: np.random.Generator, epoch: int
) -> np.ndarray:
    """(image, y or x, start or step): output pixel i is read at start + i × step."""
    count, side = images.shape[:2]
    windows = np.zeros((count, 2, 2))
    starts, steps = windows[..., 0], windows[..., 1]
    steps[:] = 1
    if settings.crop < 1:
        area = rng.uniform(settings.crop, 1, count)
        stretch = _MOST_STRETCH ** rng.uniform(-1, 1, count)
        steps[:, 0] = np.clip(np.sqrt(area * stretch), area, 1)
        steps[:, 1] = area / steps[:, 0]
        starts += rng.random((count, 2)) * (1 - steps) * side + (steps - 1) / 2
    if settings.shift:
        starts += rng.integers(-settings.shift, settings.shift, (count, 2), endpoint=True)
    if settings.flip:
        if settings.flip == "alternate":
            # Its pixels give each image its phase: row numbers change when a cache is rebuilt.
            flipped = (images[:, side // 2].sum((1, 2)) + epoch) % 2 == 1
        else:
            flipped = rng.random(count) < 0.5
        starts[:, 1] += flipped * steps[:, 1] * (side - 1)
        steps[:, 1] *= 1 - 2 * flipped
    return windows


def _colours(images: np.ndarray, most: float, rng: np.random.Generator) -> np.ndarray:
    """(image, 3): a value becomes a × itself + b × its pixel's grey + c. Empty for no change."""
    if not most:
        return np.empty((0, 3), np.float32)
    brightness, contrast, saturation = rng.uniform(1 - most, 1 + most, (3, len(images)))
    stride = max(images.shape[1] // 8, 1)
    mean = images[:, stride // 2 :: stride, stride // 2 :: stride].mean((1, 2, 3))
    terms = [contrast * saturation, contrast * (1 - saturation), (1 - contrast) * mean]
    return (brightness[:, None] * np.stack(terms, 1)).astype(np.float32)


def _boxes(shares: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray:
    """(image, 4): top, left, bottom and right of squares of these sides, cut off at the edges."""
    lengths = np.rint(shares * side).astype(np.int64)[:, None]
    corners = rng.integers(side, size=(len(shares), 2)) - lengths // 2
    return np.concatenate([corners, corners + lengths], 1).clip(0, side)


def _mixes(
    count: int, side: int, settings: AugmentSettings, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The partner's weight in 256ths, the box that it fills, and its share of the label."""
    cut = rng.random(count) < (0.5 if settings.mixup and settings.cutmix else settings.cutmix > 0)
    alpha = np.where(cut, settings.cutmix, settings.mixup)
    drawn = rng.beta(alpha, alpha)
    blends = np.rint(256 * drawn * ~cut).astype(np.uint16)
    boxes = _boxes(np.sqrt(drawn) * cut, side, rng)
    return blends, boxes, blends / 256 + (boxes[:, 2:] - boxes[:, :2]).prod(1) / side**2


def _mixed_labels(labels: np.ndarray, shares: np.ndarray, classes: int) -> Tensor:
    own = (labels[:, None] == np.arange(classes) if labels.ndim == 1 else labels).astype(np.float32)
    return torch.from_numpy(own + shares[:, None].astype(np.float32) * (np.roll(own, 1, 0) - own))
