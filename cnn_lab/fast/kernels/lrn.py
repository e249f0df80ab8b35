"""Local response normalisation, joined with the activation before it."""

import math
from collections.abc import Iterator
from functools import partial
from operator import add
from typing import Any, NamedTuple

import torch

from cnn_lab.fast.kernels.functions import ACTIVATIONS, inverse_root, square_root
from cnn_lab.fast.kernels.vectors import (
    AVX512,
    FLOATS,
    LANES,
    THREADS,
    Array,
    broadcast,
    loop,
    runs,
    shuffle,
)


class Response(NamedTuple):
    """An activation, then LRN with beta 0.75."""

    activation: str
    radius: int
    bias: float
    alpha: float


def _neighbourhood(values: list[Any], vectors: int, radius: int, zero: Any) -> list[Any]:
    """For each channel, the sum over those within the radius. A pixel takes `vectors` values."""

    def shifted(xs: list[Any], by: int) -> Iterator[Any]:
        sign, passed = 1 if by > 0 else -1, (abs(by) - 1) // LANES  # whole vectors
        lanes = [(lane + by - sign * passed * LANES) % (2 * LANES) for lane in range(LANES)]
        for i in range(len(xs)):
            sources = (i + sign * away for away in (passed, passed + 1))
            near, far = (xs[j] if j // vectors == i // vectors else zero for j in sources)
            yield shuffle(near, far, lanes)

    def one_side(reach: int, sign: int) -> list[Any]:
        if reach % 2:
            nearer = one_side(reach - 1, sign) if reach > 1 else [0] * len(values)
            return list(map(add, nearer, shifted(values, sign * reach)))
        half = one_side(reach // 2, sign)
        return list(map(add, half, shifted(half, sign * reach // 2)))

    return list(map(sum, zip(values, one_side(radius, 1), one_side(radius, -1), strict=True)))


def _powers(x: Any, rough: bool) -> tuple[Any, Any]:
    """x to the powers of −0.75 and −1."""
    if AVX512:
        root = inverse_root(x, rough)
        return root * root * inverse_root(root, rough), root * root
    root = square_root(x)  # with one division
    scale = 1 / (root * square_root(root))
    return scale, scale * root * scale


def respond(x: Array, grad: Array | None, out: Array, response: Response) -> None:
    """One image's output, or given the output's gradient, the input's."""
    activation, radius, bias, alpha = response
    channels, rough = range(0, x.shape[2], LANES), x.dtype == torch.bfloat16
    # If LLVM knew that this is zero, it would choose slower shuffles.
    zero = broadcast((THREADS >> 62).to("i32", "trunc")).to(FLOATS)
    around = partial(_neighbourhood, vectors=len(channels), radius=radius, zero=zero)
    for y in loop(x.shape[0]):
        for columns in runs(x.shape[1], math.ceil(LANES / 2 / len(channels))):  # to overlap waits
            places = [(y, column, c) for column in columns for c in channels]
            values, slopes = zip(*(ACTIVATIONS[activation](x[at]) for at in places), strict=True)
            totals = around([value * value for value in values])
            scales, inverses = zip(*(_powers(t * alpha + bias, rough) for t in totals), strict=True)
            if grad is None:
                for at, value, scale in zip(places, values, scales, strict=True):
                    out[at] = value * scale
                continue
            direct = [grad[at] * scale for at, scale in zip(places, scales, strict=True)]
            terms = [g * v * each for g, v, each in zip(direct, values, inverses, strict=True)]
            for i, total in enumerate(around(terms)):
                out[places[i]] = (direct[i] - values[i] * (1.5 * alpha) * total) * slopes[i]
