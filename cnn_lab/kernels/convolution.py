"""Choose how to convolve, from an estimate of each method's cycles."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from cnn_lab.kernels import fourier
from cnn_lab.kernels.direct import DirectConv
from cnn_lab.kernels.products import paired
from cnn_lab.kernels.vectors import LANES

TRANSFORM_CYCLES = 15  # for a vector of channels, at one pixel of a tile
MAX_DIRECT_FILTER = 2**15  # weights; torch is as fast on more


@functools.cache
def choose(
    x: torch.Size, weight: torch.Size, side: int, before: int, dtype: torch.dtype
) -> Callable[..., Any] | None:
    """The fastest kernel for a convolution of stride 1, or None to leave it to torch."""
    (batch, _, in_side, _), (channels, depth, size, _) = x, weight
    vectors, in_vectors = math.ceil(channels / LANES), math.ceil(depth / LANES)
    cycles = depth * vectors / (4 if paired(dtype) else 2)  # to mix the channels once

    def by_fourier(tiling: fourier.Tiling) -> float:
        rows = batch * tiling.count**2
        transforms = rows * (vectors + in_vectors) + depth * vectors
        return (
            max(rows, 12) * tiling.frequencies * 4 * cycles
            + transforms * tiling.period**2 * TRANSFORM_CYCLES
        )

    tiling = min(fourier.tilings(in_side, side, size, before), key=by_fourier, default=None)
    if tiling and by_fourier(tiling) < batch * (side * size) ** 2 * cycles:
        return lambda *arguments: fourier.FourierConv.apply(*arguments, tiling)
    return DirectConv.apply if math.prod(weight) <= MAX_DIRECT_FILTER else None
