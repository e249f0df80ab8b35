"""Augmentation in two halves: the host draws the numbers, and the step applies them on any device.

Positions and blending weights are whole 256ths, so that every device gives the same pixels.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cnn_lab.settings.augment import AugmentSettings
from cnn_lab.settings.size import Size

CUTOUT_GREY = 128
LUMA = (0.299, 0.587, 0.114)
_MOST_STRETCH = 4 / 3


class Mixing(NamedTuple):
    """Each image is mixed with the one before it. Batches are shuffled, so that one is random."""

    blends: Tensor
    """The partner's weight in every pixel, in 256ths."""
    boxes: Tensor
    """(image, 4): the top, left, bottom and right of a box that the partner fills."""
    shares: Tensor
    """The partner's share of the label."""


class Draws(NamedTuple):
    """All the random numbers of one batch's augmentation."""

    ys: Tensor
    """(image, height): the window's rows. Each output row is read at this place, in 256ths."""
    xs: Tensor
    """(image, width): the same for the columns."""
    colours: Tensor | None
    """(image, 3): a value becomes a × itself + b × its pixel's grey + c."""
    holes: Tensor
    """(image, 4): the top, left, bottom and right of a box that is blanked."""
    mixing: Mixing | None


Augment = Callable[[Tensor, Tensor, Draws, int], tuple[Tensor, Tensor]]


def augment(
    images: Tensor,
    labels: Tensor,
    settings: AugmentSettings,
    classes: int,
    rng: np.random.Generator,
    epoch: int,
) -> tuple[Tensor, Tensor]:
    """Both halves in one call, for a batch on the CPU."""
    draws = draw(images.numpy(), np.arange(len(images)), settings, rng, epoch)
    return apply_draws(images, labels, draws, classes)


def draw(
    pixels: np.ndarray,
    rows: np.ndarray,
    settings: AugmentSettings,
    rng: np.random.Generator,
    epoch: int,
) -> Draws:
    """The draws for `pixels[rows]`, of which it reads only a few values."""
    size = Size.of(pixels.shape[1:3])
    starts, steps = _windows(pixels, rows, settings, rng, epoch)
    return Draws(
        ys=_positions(starts[:, 0], steps[:, 0], size.height),
        xs=_positions(starts[:, 1], steps[:, 1], size.width),
        colours=_colours(pixels, rows, settings.colour, rng) if settings.colour else None,
        holes=torch.from_numpy(_boxes(np.full(len(rows), settings.cutout), size, rng)),
        mixing=_mixing(len(rows), size, settings, rng) if settings.mixes else None,
    )


def apply_draws(
    images: Tensor, labels: Tensor, draws: Draws, classes: int
) -> tuple[Tensor, Tensor]:
    """Takes and gives uint8 (batch, height, width, 3). Mixed labels are float (batch, classes)."""
    x = _resample_rows(images, draws.ys)
    x = _resample_rows(x.transpose(1, 2), draws.xs).transpose(1, 2)
    if draws.colours is not None:
        own, grey, offset = draws.colours.T[..., None, None]
        x = x.float()
        luma = sum(share * x[..., colour] for colour, share in enumerate(LUMA))
        x = (own[..., None] * x + (grey * luma + offset + 0.5)[..., None]).clamp_(0, 255).byte()
    x = x.contiguous().masked_fill_(_inside(draws.holes, x), CUTOUT_GREY)
    if mixing := draws.mixing:
        weights = torch.where(_inside(mixing.boxes, x), 256, mixing.blends[:, None, None, None])
        x = _blend(x, x.roll(1, 0), weights)
    return x, mixed_labels(labels, draws.mixing, classes)


def mixed_labels(labels: Tensor, mixing: Mixing | None, classes: int) -> Tensor:
    if mixing is None:
        return labels
    own = (F.one_hot(labels, classes) if labels.dim() == 1 else labels).float()
    return own + mixing.shares[:, None] * (own.roll(1, 0) - own)


def _resample_rows(images: Tensor, positions: Tensor) -> Tensor:
    each, above = torch.arange(len(images), device=images.device)[:, None], positions >> 8
    if positions.is_cpu and not (positions & 255).any():  # flips and shifts blend nothing
        return images[each, above]
    below = (above + 1).clamp(max=images.shape[1] - 1)
    return _blend(images[each, above], images[each, below], (positions & 255)[..., None, None])


def _blend(one: Tensor, other: Tensor, weights: Tensor) -> Tensor:
    return torch.lerp(one.float(), other.float(), weights / 256).add_(0.5).byte()


def _inside(boxes: Tensor, images: Tensor) -> Tensor:
    top, left, bottom, right = boxes.T[..., None, None, None]
    ys, xs = (torch.arange(side, device=images.device) for side in images.shape[1:3])
    ys, xs = ys[:, None, None], xs[:, None]
    return ((top <= ys) & (ys < bottom)) & ((left <= xs) & (xs < right))


def _windows(
    pixels: np.ndarray,
    rows: np.ndarray,
    settings: AugmentSettings,
    rng: np.random.Generator,
    epoch: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Starts and steps, each (image, y or x). Output pixel i is read at start + i × step."""
    count, size = len(rows), Size.of(pixels.shape[1:3])
    starts, steps = np.zeros((count, 2)), np.ones((count, 2))
    if settings.crop < 1:
        area = rng.uniform(settings.crop, 1, count)
        stretch = _MOST_STRETCH ** rng.uniform(-1, 1, count)
        steps[:, 0] = np.clip(np.sqrt(area * stretch), area, 1)
        steps[:, 1] = area / steps[:, 0]
        starts += rng.random((count, 2)) * (1 - steps) * size + (steps - 1) / 2
    if settings.shift:
        starts += rng.integers(-settings.shift, settings.shift, (count, 2), endpoint=True)
    if settings.flip:
        if settings.flip == "alternate":
            # Its pixels give each image its phase: row numbers change when a cache is rebuilt.
            flipped = (pixels[rows, size.height // 2].sum((1, 2)) + epoch) % 2 == 1
        else:
            flipped = rng.random(count) < 0.5
        starts[:, 1] += flipped * steps[:, 1] * (size.width - 1)
        steps[:, 1] *= 1 - 2 * flipped
    return starts, steps


def _positions(starts: np.ndarray, steps: np.ndarray, side: int) -> Tensor:
    """A position beyond an edge is reflected, as often as it takes."""
    at, last = np.abs(starts[:, None] + steps[:, None] * np.arange(side)), side - 1
    beyond = at > last
    at[beyond] = last - np.abs(at[beyond] % (2 * last) - last) if last else 0
    return torch.from_numpy((256 * at).astype(np.int32))


def _colours(pixels: np.ndarray, rows: np.ndarray, most: float, rng: np.random.Generator) -> Tensor:
    brightness, contrast, saturation = rng.uniform(1 - most, 1 + most, (3, len(rows)))
    down, across = (max(side // 8, 1) for side in pixels.shape[1:3])
    mean = pixels[:, down // 2 :: down, across // 2 :: across][rows].mean((1, 2, 3))
    terms = [contrast * saturation, contrast * (1 - saturation), (1 - contrast) * mean]
    return torch.from_numpy((brightness[:, None] * np.stack(terms, 1)).astype(np.float32))


def _boxes(shares: np.ndarray, size: Size, rng: np.random.Generator) -> np.ndarray:
    """Boxes whose sides are these shares of the image's, cut off at its edges."""
    lengths = np.rint(shares[:, None] * size).astype(np.int64)
    corners = rng.integers(size, size=(len(shares), 2)) - lengths // 2
    return np.concatenate([corners, corners + lengths], 1).clip(0, [*size, *size]).astype(np.int32)


def _mixing(count: int, size: Size, settings: AugmentSettings, rng: np.random.Generator) -> Mixing:
    cut = rng.random(count) < (0.5 if settings.mixup and settings.cutmix else settings.cutmix > 0)
    alpha = np.where(cut, settings.cutmix, settings.mixup)
    weights = rng.beta(alpha, alpha)
    blends = np.rint(256 * weights * ~cut).astype(np.int32)
    boxes = _boxes(np.sqrt(weights) * cut, size, rng)
    shares = blends / 256 + (boxes[:, 2:] - boxes[:, :2]).prod(1) / size.pixels
    return Mixing(*map(torch.from_numpy, (blends, boxes, shares.astype(np.float32))))
