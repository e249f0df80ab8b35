"""Depthwise convolution, straight from the maps: each row of a filter meets a run of pixels."""

import math
from typing import Any

import torch
from torch import Tensor

from cnn_lab.fast.kernels.batch_norm import channel_sums
from cnn_lab.fast.kernels.bounds import expect, within
from cnn_lab.fast.kernels.compiler import kernel
from cnn_lab.fast.kernels.memory import empty, empty_like
from cnn_lab.fast.kernels.tiles import Sliding
from cnn_lab.fast.kernels.vectors import (
    AVX512,
    LANES,
    THREAD,
    THREADS,
    Array,
    Cell,
    claim,
    clamp,
    loop,
    scratch,
    share,
    zeros,
)

MAX_RUN = 12 if AVX512 else 8


def _run(width: int, most: int) -> int:
    return math.ceil(width / math.ceil(width / most))


def _pixel(row: Array, start: Any, starts: range, offset: int, outside: Array) -> Array:
    """The pixel at `start + offset`, checked only if one of `starts` would be past an edge."""
    pixel, width = row.at(start + offset), row.shape[0]
    if starts[0] + offset >= 0 and starts[-1] + offset < width:
        return pixel
    return within(start + offset, width, pixel, outside)


def _filter_rows(y: Any, height: int, s: Sliding) -> Any:
    """For the output's row `y`, each row of the filter that is on the map, and the row under it."""
    top = y * s.stride - s.before[0]
    for dy in loop(clamp(height - top, 0, s.size), start=clamp(0 - top, 0, s.size)):
        yield dy, top + dy


def _under(row: Array, first: Any, firsts: range, s: Sliding, c: Any, blank: Array) -> Any:
    """Each value under a run of outputs, with the (output, filter column) pairs that use it."""
    starts = range(0, firsts[-1] * s.stride + 1, firsts.step * s.stride)
    for i in range((firsts.step - 1) * s.stride + s.size):
        uses = [(j, i - j * s.stride) for j in range(firsts.step) if 0 <= i - j * s.stride < s.size]
        yield _pixel(row, first * s.stride, starts, i - s.before[1], blank)[c], uses


@kernel
def _forward(x: Array, filters: Array, bias: Any, out: Array, *, s: Sliding) -> None:
    batch, height, _, channels = x.shape
    expect(filters, s.size, s.size, channels)
    expect(bias, channels)
    expect(out, batch, *s.out, channels)
    blank, spare = zeros(x.dtype, channels), scratch(x.dtype, channels)
    firsts = range(0, s.out[1], _run(s.out[1], MAX_RUN))
    for n in claim(batch):
        for y in loop(s.out[0]):
            for first in loop(s.out[1], firsts.step):
                for c in loop(channels, LANES):
                    sums = [Cell(bias[c] if bias else 0) for _ in range(firsts.step)]
                    for dy, row in _filter_rows(y, height, s):
                        weights = [filters[dy, dx, c] for dx in range(s.size)]
                        for value, uses in _under(x.at(n, row), first, firsts, s, c, blank):
                            for j, dx in uses:
                                sums[j].value += value * weights[dx]
                    for j, total in enumerate(sums):
                        _pixel(out.at(n, y), first, firsts, j, spare)[c] = total.value


def _input_gradient(grad: Array, filters: Array, out: Array, s: Sliding, blank: Array) -> None:
    (height, width, channels), (top, left) = out.shape, s.before
    run = _run(math.ceil(width / s.stride), max(1, MAX_RUN // s.stride))
    firsts, spare = range(0, math.ceil(width / s.stride), run), scratch(out.dtype, channels)
    starts = range(0, width, run * s.stride)
    for y in loop(height):
        lowest = clamp((y + (top - s.size + s.stride)) // s.stride, 0, s.out[0])
        beyond = clamp((y + top) // s.stride + 1, 0, s.out[0])
        for first in loop(firsts.stop, run):
            for c in loop(channels, LANES):
                sums = [Cell() for _ in range(run * s.stride)]
                for row in loop(beyond, start=lowest):
                    weights = [filters[y + top - row * s.stride, dx, c] for dx in range(s.size)]
                    for j in range(-s.size, run + s.size):
                        places = [(j * s.stride + dx - left, dx) for dx in range(s.size)]
                        if uses := [(i, dx) for i, dx in places if 0 <= i < len(sums)]:
                            value = _pixel(grad.at(row), first, firsts, j, blank)[c]
                            for i, dx in uses:
                                sums[i].value += value * weights[dx]
                for i, total in enumerate(sums):
                    _pixel(out.at(y), first * s.stride, starts, i, spare)[c] = total.value


def _add_filter_gradient(x: Array, grad: Array, total: Array, s: Sliding, blank: Array) -> None:
    firsts = range(0, s.out[1], _run(s.out[1], MAX_RUN))
    for y in loop(s.out[0]):
        for first in loop(s.out[1], firsts.step):
            for c in loop(x.shape[2], LANES):
                grads = [_pixel(grad.at(y), first, firsts, j, blank)[c] for j in range(firsts.step)]
                for dy, row in _filter_rows(y, x.shape[0], s):
                    sums: list[Any] = [0] * s.size
                    for value, uses in _under(x.at(row), first, firsts, s, c, blank):
                        for j, dx in uses:
                            sums[dx] += value * grads[j]
                    for dx, value in enumerate(sums):
                        total[dy, dx, c] += value


@kernel
def _backward(
    x: Array, grad: Array, filters: Array, x_grad: Any, parts: Any, *, s: Sliding
) -> None:
    """Either gradient may be None. The filters' comes in parts, one for each thread."""
    batch, _, _, channels = x.shape
    expect(grad, batch, *s.out, channels)
    expect(filters, s.size, s.size, channels)
    expect(x_grad, *x.shape)
    expect(parts, THREADS, s.size, s.size, channels)
    blank = zeros(x.dtype, channels)
    for n in share(batch):
        if parts:
            _add_filter_gradient(x.at(n), grad.at(n), parts.at(THREAD), s, blank)
        if x_grad:
            _input_gradient(grad.at(n), filters, x_grad.at(n), s, blank)


class DepthwiseConv(torch.autograd.Function):
    """Filters are (channel, y, x, 1)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, bias: Tensor | None, s: Sliding) -> Tensor:
        filters, out = (
            filters[..., 0].permute(1, 2, 0).contiguous(),
            empty((len(x), *s.out, x.shape[3]), x.dtype),
        )
        _forward(x, filters, bias, out, s=s)
        ctx.save_for_backward(x, filters)
        ctx.sliding = s
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, filters), grad, needs = ctx.saved_tensors, grad.contiguous(), ctx.needs_input_grad
        x_grad = empty_like(x) if needs[0] else None
        parts = filters.new_zeros(torch.get_num_threads(), *filters.shape) if needs[1] else None
        _backward(x, grad, filters, x_grad, parts, s=ctx.sliding)
        filter_grad = None if parts is None else parts.sum(0).permute(2, 0, 1)[..., None]
        return x_grad, filter_grad, channel_sums(grad) if needs[2] else None, None
