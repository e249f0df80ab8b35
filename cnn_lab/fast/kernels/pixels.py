"""Standardise images, as (batch, y, x × colour), on their way from bytes to the first layer."""

import torch
from torch import Tensor

from cnn_lab.fast.kernels.bounds import expect
from cnn_lab.fast.kernels.compiler import kernel
from cnn_lab.fast.kernels.functions import inverse_root
from cnn_lab.fast.kernels.memory import empty
from cnn_lab.fast.kernels.vectors import (
    LANES,
    Array,
    Cell,
    Value,
    grid,
    loop,
    share,
    shuffle,
    where,
)


def _mean_power(image: Array, origin: Value, power: int) -> Value:
    """The mean of (pixel − origin) ** power, in every lane. Summing by rows keeps it accurate."""
    height, width = image.shape
    total = Cell()
    for y in loop(height):
        row = Cell()
        for x in loop(width, LANES):
            term = image[y, x] - origin
            if (mask := image.mask(x)) is not None:
                term = where(mask, term, 0)
            row.value += term * term if power == 2 else term
        total.value += row.value
    for bit in range(LANES.bit_length() - 1):
        total.value += shuffle(total.value, total.value, [lane ^ 1 << bit for lane in range(LANES)])
    return total.value * (1 / (height * width))


@kernel
def _standardise(images: Array, given: Array | None, out: Array) -> None:
    _, height, width = images.shape
    expect(given, 2, width)
    expect(out, *images.shape)
    floor = 1 / (height * width)
    for n in share(images.shape[0]):
        if not given:
            first = images[n, 0, 0]
            origin = shuffle(first, first, [0] * LANES)  # so that a flat image gives exact zeros
            mean = origin + _mean_power(images.at(n), origin, 1)
            variance = _mean_power(images.at(n), mean, 2)
            scale = inverse_root(where(variance < floor, floor, variance))
        for y, x in grid(*images.shape[1:]):
            if given:
                mean, scale = given[0, x], given[1, x]
            out[n, y, x] = (images[n, y, x] - mean) * scale


@torch.no_grad()
def standardise(images: Tensor, given: Tensor | None, dtype: torch.dtype) -> Tensor:
    """By the given mean and scale of each colour, or else by each image's own."""
    given = None if given is None else given.repeat(1, images.shape[2])
    out = empty(images.shape, dtype)
    _standardise(images.contiguous().flatten(2), given, out.flatten(2))
    return out
