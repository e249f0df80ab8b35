"""Choose how to convolve, from an estimate of each method's cycles."""

import functools
import math
from typing import Any

import torch

from cnn_lab.fast.kernels import fourier
from cnn_lab.fast.kernels.direct import DirectConv
from cnn_lab.fast.kernels.pooling import Geometry
from cnn_lab.fast.kernels.products import TILE, paired
from cnn_lab.fast.kernels.vectors import LANES

TRANSFORM_CYCLES = 12  # for a vector of channels, at one pixel of a tile
MAX_DIRECT_WEIGHTS = 2**15  # more fall out of the cache, and torch is as fast
MIN_DIRECT_BATCH = 4


@functools.cache
def choose(x: torch.Size, channels: int, g: Geometry, dtype: torch.dtype, threads: int) -> Any:
    """The fastest kernel for a convolution of stride 1, or None to leave it to torch."""
    (batch, _, _, depth), size = x, g.size
    if paired(dtype) and depth >= LANES and torch.cpu.get_capabilities().get("amx_bf16"):
        return None  # torch uses matrix units that vector code cannot match
    vectors, in_vectors = math.ceil(channels / LANES), math.ceil(depth / LANES)
    mix = depth * vectors / (4 if paired(dtype) else 2)  # cycles to mix one pixel's channels
    turns = math.ceil(batch / threads) * threads  # threads take whole images, so some may idle

    def by_fourier(tiling: fourier.Tiling) -> float:
        products = max(batch * tiling.tiles, TILE // 2) * tiling.frequencies * 4
        # The filters count double, as they come from memory and are transposed first.
        transforms = turns * tiling.tiles * (vectors + in_vectors) + 2 * depth * vectors
        return products * mix + transforms * tiling.period**2 * TRANSFORM_CYCLES

    tiling = min(fourier.tilings(g), key=by_fourier, default=None)
    if tiling and by_fourier(tiling) < batch * math.prod(g.out) * size**2 * mix:
        return functools.partial(fourier.FourierConv.apply, tiling)
    busy = batch >= max(MIN_DIRECT_BATCH, 0.75 * turns)
    return DirectConv.apply if busy and channels * depth * size**2 <= MAX_DIRECT_WEIGHTS else None
