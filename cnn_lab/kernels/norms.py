"""The normalisations: of the pixels, across channels (LRN) and across the batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cnn_lab.kernels.compiler import kernel
from cnn_lab.kernels.functions import ACTIVATIONS, inverse_root
from cnn_lab.kernels.vectors import (
    FLOATS,
    LANES,
    Array,
    Cell,
    Value,
    grid,
    loop,
    scratch,
    share,
    shuffle,
    typed,
    where,
)


def _across_lanes(x: Value) -> Value:
    """The sum of the lanes, in every lane."""
    for bit in range(LANES.bit_length() - 1):
        x += shuffle(x, x, [lane ^ 1 << bit for lane in range(LANES)])
    return x


@kernel
def _standardise(images: Array, out: Array) -> None:
    """Sums go by rows, which keeps them exact for bytes and nearly so for floats."""
    height, width = images.shape[1:]
    count = height * width
    inside = scratch(torch.float32, width)  # lanes past a row's end must not count
    for (x,) in grid(width):
        inside[x] = 1

    def mean(term: Any) -> Value:
        total = Cell()
        for y in loop(height):
            row = Cell()
            for (x,) in grid(width):
                row.value += term(images[n, y, x], x)
            total.value += row.value
        return _across_lanes(total.value) * (1 / count)

    def squared_deviation(pixel: Value, x: Any) -> Value:
        deviation = (pixel - centre) * (inside[x] if width % LANES else 1)
        return deviation * deviation

    for n in share(images.shape[0]):
        first = images[n, 0, 0]
        origin = shuffle(first, first, [0] * LANES)  # so that a flat image gives exact zeros
        centre = origin + mean(
            lambda pixel, x: (pixel - origin) * (inside[x] if width % LANES else 1)
        )
        variance = mean(squared_deviation)
        scale = inverse_root(where(variance < 1 / count, 1 / count, variance))
        for y, x in grid(height, width):
            out[n, y, x] = (images[n, y, x] - centre) * scale


def standardise(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Each image less its own mean, over its own deviation."""
    out = torch.empty_like(images, dtype=dtype)
    _standardise(images.flatten(2), out.flatten(2))
    return out


class Response(NamedTuple):
    """An activation, then LRN with beta 0.75."""

    activation: str
    radius: int
    bias: float
    alpha: float


def _neighbourhood(pixel: list[Value], radius: int) -> list[Value]:
    """For each channel, the sum over those within the radius."""
    padded = [typed(0, FLOATS), *pixel, typed(0, FLOATS)]
    sums = []
    for below, here, above in zip(padded, pixel, padded[2:], strict=False):
        steps = range(1, radius + 1)
        lower = sum(shuffle(below, here, range(LANES - by, 2 * LANES - by)) for by in steps)
        sums.append(
            lower + sum((shuffle(here, above, range(by, LANES + by)) for by in steps), here)
        )
    return sums


@kernel
def _lrn(x: Array, grad: Array | None, out: Array, *, response: Response) -> None:
    """The output, or given its gradient, the input's."""
    activation, radius, bias, alpha = response
    channels, rough = range(0, x.shape[1], LANES), x.dtype == torch.bfloat16
    for p in share(x.shape[0]):
        values, slopes = zip(*(ACTIVATIONS[activation](x[p, c]) for c in channels), strict=True)
        totals = _neighbourhood([value * value for value in values], radius)
        roots = [inverse_root(total * alpha + bias, rough) for total in totals]
        scales = [root * root * inverse_root(root, rough) for root in roots]
        if grad is None:
            for c, value, scale in zip(channels, values, scales, strict=True):
                out[p, c] = value * scale
            continue
        own = [grad[p, c] * scale for c, scale in zip(channels, scales, strict=True)]
        pulls = [g * v * (root * root) for g, v, root in zip(own, values, roots, strict=True)]
        for i, pull in enumerate(_neighbourhood(pulls, radius)):
            out[p, channels[i]] = (own[i] - values[i] * (1.5 * alpha) * pull) * slopes[i]


class Lrn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, response: Response) -> Tensor:
        out = torch.empty_like(x)
        _lrn(x.flatten(0, 2), None, out.flatten(0, 2), response=response)
        ctx.save_for_backward(x)
        ctx.response = response
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        out = torch.empty_like(x)
        _lrn(*(t.flatten(0, 2) for t in (x, grad.contiguous(), out)), response=ctx.response)
        return out, None
