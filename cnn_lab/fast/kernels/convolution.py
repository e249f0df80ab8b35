"""Choose how to convolve, from an estimate of each method's cycles."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from cnn_lab.fast.kernels import fourier, matmul, tiles
from cnn_lab.fast.kernels.depthwise import DepthwiseConv
from cnn_lab.fast.kernels.direct import DirectConv, skips_losers
from cnn_lab.fast.kernels.pooling import Geometry
from cnn_lab.fast.kernels.products import TILE, paired
from cnn_lab.fast.kernels.tiles import Sliding
from cnn_lab.fast.kernels.vectors import LANES, NEON

TRANSFORM_CYCLES = 12  # for a vector of channels, at one pixel of a tile
MAX_DIRECT_WEIGHTS = 2**15  # more fall out of the cache, and torch is as fast
MIN_DIRECT_BATCH = 4
MIN_ROWS = 64  # of a product; with fewer, packing its weights takes as long as using them
MAX_DEPTHWISE_SIZE, MAX_PATCH_SIZE = 9, 5
MIN_WINOGRAD_CHANNELS = 32
WINOGRAD_CYCLES = 4  # to transform a vector of channels, for each frequency


def _has_matrix_units(dtype: torch.dtype) -> bool:
    """Whether torch uses units that vector code cannot match."""
    return paired(dtype) and bool(torch.cpu.get_capabilities().get("amx_bf16"))


@functools.cache
def choose(x: torch.Size, channels: int, g: Geometry, dtype: torch.dtype, threads: int) -> Any:
    """The fastest kernel for a convolution of stride 1, or None to leave it to torch."""
    (batch, _, _, depth), size = x, g.size
    if depth >= LANES and _has_matrix_units(dtype):
        return None
    vectors, in_vectors = math.ceil(channels / LANES), math.ceil(depth / LANES)
    mix = depth * vectors / (4 if paired(dtype) else 2)  # cycles to mix one pixel's channels
    turns = math.ceil(batch / threads) * threads  # threads take whole images, so some may idle

    def by_fourier(tiling: fourier.Tiling) -> float:
        products = max(batch * tiling.tiles, TILE // 2) * tiling.frequencies * 4
        # The filters count double, as they come from memory and are transposed first.
        transforms = turns * tiling.tiles * (vectors + in_vectors) + 2 * depth * vectors
        return products * mix + transforms * tiling.period**2 * TRANSFORM_CYCLES

    tiling = min(fourier.tilings(g), key=by_fourier, default=None)
    share = 0.6 if skips_losers(depth, g) else 1  # its backward pass is then much the cheaper
    directly = batch * math.prod(g.out) * size**2 * mix * share
    if tiling and by_fourier(tiling) < directly:
        return functools.partial(fourier.FourierConv.apply, tiling)
    busy = batch >= max(MIN_DIRECT_BATCH, 0.75 * turns)
    return DirectConv.apply if busy and channels * depth * size**2 <= MAX_DIRECT_WEIGHTS else None


def choose_other(x: Tensor, channels: int, groups: int, s: Sliding) -> Any:
    """For a depthwise, strided or 1×1 convolution, a function of the map, filters and bias."""
    batch, depth = len(x), x.shape[3]
    if batch < MIN_DIRECT_BATCH:
        return None
    if groups > 1:
        suits = groups == depth == channels and s.stride <= s.size <= MAX_DEPTHWISE_SIZE
        return _given(DepthwiseConv, s) if suits else None
    on_pixels = depth < 8 and not x.requires_grad and s.before[0] == s.before[1] < s.size
    if on_pixels and channels * depth * s.size**2 <= MAX_DIRECT_WEIGHTS:
        return _given(DirectConv, Geometry(s.size, s.out, s.before[0], None, s.stride))
    if (s.size == 1 or (s.stride > 1 and s.size <= MAX_PATCH_SIZE)) and _multiplies(x, channels, s):
        return _given(tiles.TiledConv, tiles.patches(s))
    return None


def choose_for_backbone(x: Tensor, channels: int, groups: int, s: Sliding) -> Any:
    """As `choose_other`, but 3×3 filters may use Winograd's tiles, which round more in bf16."""
    wide = min(x.shape[3], channels) >= MIN_WINOGRAD_CHANNELS
    if (s.size, s.stride, groups) != (3, 1, 1) or not (wide and _multiplies(x, channels, s)):
        return choose_other(x, channels, groups, s)
    if paired(x.dtype) and not torch.is_grad_enabled():
        return None  # a score should not carry that rounding
    m = _winograd_tile(x.shape, channels, s, x.dtype)
    return m and _given(tiles.TiledConv, tiles.winograd(s, m))


def _given(function: Any, last: Any) -> Any:
    return lambda x, filters, bias: function.apply(x, filters, bias, last)


def _multiplies(x: Tensor, channels: int, s: Sliding) -> bool:
    """Whether our matrix products suit. On ARM, torch's may use Apple's matrix units."""
    whole_pairs = not paired(x.dtype) or channels % 2 == x.shape[3] % 2 == 0
    return (
        whole_pairs
        and len(x) * math.prod(s.out) >= MIN_ROWS
        and not (NEON or _has_matrix_units(x.dtype))
    )


@functools.cache
def _winograd_tile(x: torch.Size, channels: int, s: Sliding, dtype: torch.dtype) -> int | None:
    vectors, in_vectors = math.ceil(channels / LANES), math.ceil(x[3] / LANES)
    mix = x[3] * vectors / (4 if paired(dtype) else 2)
    cycles = {}
    for m in (2, 3, 4) if paired(dtype) else (2, 3, 4, 5):
        rows = x[0] * math.ceil(s.out[0] / m) * math.ceil(s.out[1] / m)
        transforms = rows * (vectors + in_vectors) + 2 * x[3] * vectors
        if rows >= matmul.MIN_ROWS:
            cycles[m] = (m + 2) ** 2 * (rows * mix + transforms * WINOGRAD_CYCLES)
    return min(cycles, key=cycles.__getitem__, default=None)
