"""Convolution as matrix products over tiles: Winograd's for 3×3 filters, or plain patches.

Winograd's F(m, 3) makes m×m outputs from (m + 2)² multiplications, where the definition takes 9m².
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cnn_lab.fast.kernels import matmul
from cnn_lab.fast.kernels.batch_norm import channel_sums
from cnn_lab.fast.kernels.bounds import expect, within
from cnn_lab.fast.kernels.compiler import kernel
from cnn_lab.fast.kernels.memory import empty
from cnn_lab.fast.kernels.vectors import LANES, Array, claim, grid, loop, scratch, zeros
from cnn_lab.network.convolution import Pair

# For each m, the points that magnify rounding errors least: by 1.7, 2.6, 4.7 and 9.5 times.
POINTS = {
    2: (0, 1, -1),
    3: (0.382, -0.382, 1.279, -1.279),
    4: (0, 0.651, -0.651, 1.535, -1.535),
    5: (0.285, -0.285, 0.848, -0.848, 1.767, -1.767),
}
Matrix = tuple[tuple[float, ...], ...]


class Sliding(NamedTuple):
    """Square filters of `size` make a map of `out`. `before` is the padding above and left."""

    size: int
    stride: int
    before: Pair
    out: Pair


class Tiles(NamedTuple):
    """`counts` of tiles lie `step` apart, and `matrix` is applied along both axes of each.

    The results make a plane for each frequency, or without `planes`, a row for each tile.
    """

    matrix: Matrix
    step: int
    before: Pair
    counts: Pair
    planes: bool = True


def _combine(weights: tuple[float, ...], values: list[Any]) -> Any:
    return sum(value * weight for weight, value in zip(weights, values, strict=True))


def _workspace(maps: Array, spectrum: Array, tiles: Tiles) -> tuple[Array, Any]:
    """A row of tiles that is transformed down its columns only, and a way to find a result."""
    batch, _, width, channels = maps.shape
    (down, across), points, size = tiles.counts, len(tiles.matrix), len(tiles.matrix[0])
    rows = batch * (down * across)
    expect(spectrum, rows * points**2, channels)
    reach = max((across - 1) * tiles.step + size, tiles.before[1] + width)

    def result(n: Any, i: Any, j: Any, frequency: Any) -> Array:
        row = (n * down + i) * across + j
        return spectrum.at(frequency * rows + row if tiles.planes else row * points**2 + frequency)

    return scratch(torch.float32, points, reach, channels), result


@kernel
def _analyse(maps: Array, spectrum: Array, *, tiles: Tiles) -> None:
    (matrix, step, (top, left), (down, across), _), (_, height, width, channels) = tiles, maps.shape
    halfway, result = _workspace(maps, spectrum, tiles)
    halfway.clear()
    inside, blank = (
        halfway.crop(0, left, (len(matrix), width)).rows(),
        zeros(maps.dtype, width * channels),
    )
    taps = range(len(matrix[0]))
    for n in claim(maps.shape[0]):
        for i in loop(down):
            ys = [i * step + (tap - top) for tap in taps]
            rows = [within(y, height, maps.at(n).rows().at(y), blank) for y in ys]
            for x in loop(width * channels, LANES):
                values = [row[x] for row in rows]
                for u, weights in enumerate(matrix):
                    inside[u, x] = _combine(weights, values)
            for u in loop(len(matrix)):
                for j, c in grid(across, channels):
                    values = [halfway[u, j * step + tap, c] for tap in taps]
                    for v, weights in enumerate(matrix):
                        result(n, i, j, u * len(matrix) + v)[c] = _combine(weights, values)


@kernel
def _synthesise(spectrum: Array, bias: Any, maps: Array, *, tiles: Tiles) -> None:
    """The transpose of `_analyse`. It writes only the rows that a tile covers."""
    (matrix, step, (top, left), (down, across), _), (_, height, width, channels) = tiles, maps.shape
    expect(bias, width * channels)
    halfway, result = _workspace(maps, spectrum, tiles)
    halfway.clear()
    inside = halfway.crop(0, left, (len(matrix), width)).rows()
    blank, spare = zeros(maps.dtype, width * channels), scratch(maps.dtype, width * channels)
    columns, points = list(zip(*matrix, strict=True)), range(len(matrix))
    overlap = len(columns) - step
    for n in claim(maps.shape[0]):
        for i in loop(down):
            for u in loop(len(matrix)):
                for tap, c in grid(overlap, channels):
                    halfway[u, tap, c] = 0
                for j, c in grid(across, channels):
                    values = [result(n, i, j, u * len(matrix) + v)[c] for v in points]
                    for tap, weights in enumerate(columns):
                        at = u, j * step + tap, c
                        halfway[at] = _combine(weights, values) + (
                            halfway[at] if tap < overlap else 0
                        )
            ys = [i * step + (tap - top) for tap in range(len(columns))]
            rows = [within(y, height, maps.at(n).rows().at(y), spare) for y in ys]
            earlier = [within(i - 1, down, row, blank) for row in rows[: max(0, overlap)]]
            for x in loop(width * channels, LANES):
                values = [inside[u, x] for u in points]
                for tap, weights in enumerate(columns):
                    added = earlier[tap][x] if tap < overlap else bias[x] if bias else 0
                    rows[tap][x] = _combine(weights, values) + added


def analyse(maps: Tensor, tiles: Tiles | None, dtype: torch.dtype) -> Tensor:
    """The rows of a product. Without tiles, they are the maps' pixels or the flat filters."""
    if tiles is None:
        return maps.flatten(0, 2)
    rows, channels = len(maps) * math.prod(tiles.counts), maps.shape[3]
    spectrum = empty((rows * len(tiles.matrix) ** 2, channels), dtype)
    _analyse(maps, spectrum, tiles=tiles)
    return spectrum if tiles.planes else spectrum.view(rows, -1)


def synthesise(
    spectrum: Tensor, tiles: Tiles | None, shape: Any, dtype: torch.dtype, bias: Any = None
) -> Tensor:
    if tiles is None:
        return spectrum.view(shape)
    size = len(tiles.matrix[0])
    reach = (tiles.counts[0] - 1) * tiles.step + size - tiles.before[0]
    maps, bias = empty(shape, dtype), None if bias is None else bias.repeat(shape[2])
    if size < tiles.step or reach < shape[1]:
        maps.zero_()
    _synthesise(spectrum.view(-1, shape[3]), bias, maps, tiles=tiles)
    return maps


class Plan(NamedTuple):
    """How the input, the filters and the output become matrices, for `groups` products."""

    x: Tiles | None
    filters: Tiles | None
    out: Tiles | None
    out_size: Pair
    groups: int = 1


def _matrix(array: np.ndarray) -> Matrix:
    return tuple(map(tuple, array.round(10).tolist()))


@functools.cache
def patches(s: Sliding) -> Plan:
    tiles = Tiles(_matrix(np.eye(s.size)), s.stride, s.before, s.out, planes=False)
    return Plan(None if s[:3] == (1, 1, (0, 0)) else tiles, None, None, s.out)


@functools.cache
def winograd(s: Sliding, m: int) -> Plan:
    def powers(count: int) -> np.ndarray:  # the last point is at infinity
        return np.vstack([np.vander(POINTS[m], count, increasing=True), np.eye(count)[-1]])

    for_x = np.linalg.inv(powers(m + 2)).T
    largest = np.take_along_axis(for_x, abs(for_x).argmax(1, keepdims=True), 1)  # becomes a 1
    counts = math.ceil(s.out[0] / m), math.ceil(s.out[1] / m)
    return Plan(
        x=Tiles(_matrix(for_x / largest), m, s.before, counts),
        filters=Tiles(_matrix(powers(3) * largest), 3, (0, 0), (1, 1)),
        out=Tiles(_matrix(powers(m)), m, (0, 0), counts),
        out_size=s.out,
        groups=(m + 2) ** 2,
    )


def _weights(filters: Tensor, plan: Plan, dtype: torch.dtype) -> Tensor:
    return analyse(filters, plan.filters, dtype) if plan.filters else filters.flatten(1)


class TiledConv(torch.autograd.Function):
    """Filters are (out, y, x, in). Transforming again is about as quick as keeping the results."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
        rows, weights = analyse(x, plan.x, x.dtype), _weights(filters, plan, x.dtype)
        sums = matmul.product(rows, weights, plan.groups, True, None if plan.out else bias)
        ctx.save_for_backward(x, filters)
        ctx.plan = plan
        out = synthesise(sums, plan.out, (len(x), *plan.out_size, len(filters)), x.dtype, bias)
        return out.detach()  # autograd refuses in-place changes to a view that is made in here

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, filters), plan, grad = ctx.saved_tensors, ctx.plan, grad.contiguous()
        rows, x_grad, filter_grad = analyse(grad, plan.out, x.dtype), None, None
        if ctx.needs_input_grad[1]:
            dtype = x.dtype if plan.filters else filters.dtype
            sums = matmul.gradient(rows, analyse(x, plan.x, x.dtype), plan.groups, dtype)
            filter_grad = synthesise(sums, plan.filters, filters.shape, filters.dtype)
        if ctx.needs_input_grad[0]:
            sums = matmul.product(rows, _weights(filters, plan, x.dtype), plan.groups, False)
            x_grad = synthesise(sums, plan.x, x.shape, x.dtype)
        return x_grad, filter_grad, channel_sums(grad) if ctx.needs_input_grad[2] else None, None
