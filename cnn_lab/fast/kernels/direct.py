"""Convolution by its definition, for few channels: an image at a time, so it stays in cache."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cnn_lab.fast.kernels.batch_norm import channel_sums
from cnn_lab.fast.kernels.bounds import expect, expect_at_least
from cnn_lab.fast.kernels.compiler import kernel
from cnn_lab.fast.kernels.memory import empty_like
from cnn_lab.fast.kernels.pooling import (
    Geometry,
    copy,
    expect_outputs,
    outputs,
    read_unpooled,
    winning_pixel,
    write_pooled,
)
from cnn_lab.fast.kernels.products import TILE, column_runs, outer_sum, paired
from cnn_lab.fast.kernels.vectors import (
    AVX512,
    LANES,
    THREAD,
    THREADS,
    Array,
    Cell,
    grid,
    loop,
    pair,
    runs,
    scratch,
    share,
)


def _pack(filters: Tensor, dtype: torch.dtype) -> Tensor:
    """(out, y, x, in) becomes (1, y, floats or pairs along x and in, out)."""
    filters = filters.flatten(2)
    if paired(dtype):
        filters = F.pad(filters.to(dtype), (0, filters.shape[2] % 2)).contiguous().view(torch.int32)
    return filters.permute(1, 2, 0).contiguous()[None]


def _expect_packed(filters: Any, dtype: torch.dtype, size: int, depth: int, channels: int) -> None:
    expect(filters, 1, size, math.ceil(size * depth / (2 if paired(dtype) else 1)), channels)


def _expect_maps(x: Array, out: Array, winners: Any, g: Geometry) -> None:
    expect_outputs(out, winners, x.shape[0], (*g.out, out.shape[3]), g.window)
    for side, out_side in zip(x.shape[1:3], g.out, strict=True):  # padding makes up the rest
        expect_at_least(side + g.before, (out_side - 1) * g.stride + 1)
        expect_at_least(out_side * g.stride + g.size - 1, side + g.before)


def _canvas(dtype: torch.dtype, out: Sequence[int], size: int, channels: int, stride: int) -> Array:
    """Zeros under filters of `size` that make `out`, and a pixel more for a pair's second half."""
    height, width = (side * stride + size for side in out)
    canvas = scratch(dtype if paired(dtype) else torch.float32, height, width, channels)
    canvas.clear()
    return canvas


def _correlate(canvas: Array, filters: Array, bias: Any, out: Array, stride: int) -> None:
    size, depth, channels = filters.shape
    step = 2 if paired(canvas.dtype) else 1
    for y in loop(out.shape[0]):
        for cs in column_runs(channels):
            for xs in runs(out.shape[1], TILE // len(cs)):
                terms = (
                    (
                        (canvas.spread(y * stride + dy, x * stride, j * step) for x in xs),
                        [filters[dy, j, c] for c in cs],
                    )
                    for dy in loop(size)
                    for j in loop(depth)
                )
                sums = outer_sum([[bias[c] if bias else 0 for c in cs]] * len(xs), terms)
                for x, row in zip(xs, sums, strict=True):
                    for c, total in zip(cs, row, strict=True):
                        out[y, x, c] = total


def _add_filter_gradient(canvas: Array, grad: Array, total: Array, stride: int) -> None:
    """Sum over pixels, so pairs are made of neighbours in a row."""
    size, depth, channels = total.shape
    step = 1
    if paired(canvas.dtype):
        pairs, step = scratch(torch.int32, *canvas.shape), 2
        left, right = canvas.rows(), canvas.crop(0, stride, canvas.shape[:2]).rows()
        for index in grid(left.shape[0] - 1, left.shape[1]):
            pairs.rows()[index] = pair(left[index], right[index])
        canvas = pairs

    def gradient(y: Any, x: Any, c: Any) -> Any:
        return pair(grad[y, x, c], grad[y, x + 1, c]) if step == 2 else grad[y, x, c]

    for cs in column_runs(channels):
        rows = TILE // len(cs)
        for dys in runs(size, max(1, rows // depth)):
            for js in runs(depth, rows):
                taps = [(dy, j) for dy in dys for j in js]
                terms = (
                    (
                        (canvas.spread(y * stride + dy, x * stride, j) for dy, j in taps),
                        [gradient(y, x, c) for c in cs],
                    )
                    for y in loop(grad.shape[0])
                    for x in loop(grad.shape[1], step)
                )
                sums = outer_sum([[0] * len(cs)] * len(taps), terms)
                for tap, row in zip(taps, sums, strict=True):
                    for c, value in zip(cs, row, strict=True):
                        total[*tap, c] += value


def skips_losers(depth: int, g: Geometry) -> bool:
    """Whether `_add_winners` suits. With wider vectors, it is estimated to save nothing."""
    pooled = g.window is not None and g.window.stride > 1
    return (
        pooled and not AVX512 and depth <= 3 and g.size * math.ceil(g.size * depth / LANES) <= TILE
    )


def _add_winners(canvas: Array, grad: Array, winners: Array, total: Array, g: Geometry) -> None:
    """The filters' gradient from the pool's winners alone, as no other pixel has a gradient.

    Each channel has winners of its own, so vectors run along a row of the filter.
    """
    assert g.window
    height, width, channels = grad.shape
    starts, grads = (scratch(dtype, width, channels) for dtype in (torch.int32, torch.float32))
    taps = [(dy, j) for dy in range(g.size) for j in range(0, total.shape[2], LANES)]
    flat = Array(canvas.pointer, canvas.dtype, (LANES,))
    for y in loop(height):
        for x, c in grid(width, channels):
            down, across = winning_pixel(winners[y, x, c], y, x, g.window, g.out)
            starts[x, c] = (down * canvas.strides[0] + across * canvas.strides[1]) * g.stride
            grads[x, c] = grad[y, x, c]
        for c in loop(channels):
            sums = [Cell(total[c, dy, j]) for dy, j in taps]
            for x in loop(width):
                patch, weight = flat.moved(starts.number(x, c)), grads.spread(x, c)
                for (dy, j), cell in zip(taps, sums, strict=True):
                    cell.value += patch[dy * canvas.strides[0] + j] * weight
            for (dy, j), cell in zip(taps, sums, strict=True):
                total[c, dy, j] = cell.value


@kernel
def _backward_from_winners(
    x: Array, grad: Array, winners: Array, parts: Array, *, g: Geometry
) -> None:
    """The filters' gradient alone, as (thread, out, y, whole vectors along x and in)."""
    _expect_maps(x, grad, winners, g)
    expect(parts, THREADS, grad.shape[3], g.size, math.ceil(g.size * x.shape[3] / LANES) * LANES)
    higher = g.out[0] + LANES, g.out[1]  # a vector may reach past the last row
    canvas = _canvas(x.dtype, higher, g.size, x.shape[3], g.stride)
    for n in share(x.shape[0]):
        copy(x.at(n), canvas.crop(g.before, g.before, x.shape[1:3]))
        _add_winners(canvas, grad.at(n), winners.at(n), parts.at(THREAD), g)


@kernel
def _forward(x: Array, filters: Array, bias: Any, out: Array, winners: Any, *, g: Geometry) -> None:
    _expect_maps(x, out, winners, g)
    _expect_packed(filters, x.dtype, g.size, x.shape[3], out.shape[3])
    expect(bias, out.shape[3])
    canvas = _canvas(x.dtype, g.out, g.size, x.shape[3], g.stride)
    full = scratch(x.dtype, *g.out, out.shape[3]) if g.window else None
    for n in share(x.shape[0]):
        copy(x.at(n), canvas.crop(g.before, g.before, x.shape[1:3]))
        _correlate(canvas, filters.at(0), bias, full or out.at(n), g.stride)
        if full:
            write_pooled(full, out, winners, n, g.window)


@kernel
def _backward(
    x: Array, grad: Array, winners: Any, flipped: Any, x_grad: Any, parts: Any, *, g: Geometry
) -> None:
    """Either gradient may be None. The filters' comes in parts, one for each thread."""
    _expect_maps(x, grad, winners, g)
    _expect_packed(flipped, x.dtype, g.size, grad.shape[3], x.shape[3])
    expect(x_grad, *x.shape)
    expect_at_least(1, g.stride if x_grad else 1)
    expect(parts, THREADS, g.size, g.size * x.shape[3], grad.shape[3])
    margin = g.size - 1 - g.before if x_grad else 0
    padded = _canvas(x.dtype, x.shape[1:3] if x_grad else g.out, g.size, grad.shape[3], 1)
    full = padded.crop(margin, margin, g.out)
    canvas = _canvas(x.dtype, g.out, g.size, x.shape[3], g.stride)
    for n in share(x.shape[0]):
        read_unpooled(full, grad, winners, n, g.window)
        if x_grad:
            _correlate(padded, flipped.at(0), None, x_grad.at(n), 1)
        if parts:
            copy(x.at(n), canvas.crop(g.before, g.before, x.shape[1:3]))
            _add_filter_gradient(canvas, full, parts.at(THREAD), g.stride)


class DirectConv(torch.autograd.Function):
    """Filters are (out, y, x, in)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, bias: Tensor | None, g: Geometry) -> Tensor:
        out, winners = outputs(x, g.out, len(filters), g.window)
        _forward(x, _pack(filters, x.dtype), bias, out, winners, g=g)
        ctx.save_for_backward(x, filters, winners)
        ctx.geometry = g
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, filters, winners = ctx.saved_tensors
        (channels, size, _, depth), g = filters.shape, ctx.geometry
        row, threads = size * depth, torch.get_num_threads()
        grad, flipped, x_grad, parts, filter_grad = grad.contiguous(), None, None, None, None
        if ctx.needs_input_grad[0]:
            flipped = _pack(filters.flip(1, 2).transpose(0, 3), x.dtype)
            x_grad = empty_like(x)
        if ctx.needs_input_grad[1] and x_grad is None and skips_losers(depth, g):
            parts = filters.new_zeros(threads, channels, size, math.ceil(row / LANES) * LANES)
            _backward_from_winners(x, grad, winners, parts, g=g)
            filter_grad = parts[..., :row].sum(0).view(filters.shape)
        else:
            if ctx.needs_input_grad[1]:
                parts = filters.new_zeros(threads, size, row, channels)
            _backward(x, grad, winners, flipped, x_grad, parts, g=g)
            if parts is not None:
                filter_grad = parts.sum(0).permute(2, 0, 1).reshape(filters.shape).contiguous()
        return x_grad, filter_grad, channel_sums(grad) if ctx.needs_input_grad[2] else None, None
