"""Max pooling: alone, after LRN, or as the way in and out of a convolution's per-image canvas."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cnn_lab.fast.kernels.bounds import expect
from cnn_lab.fast.kernels.compiler import kernel
from cnn_lab.fast.kernels.lrn import Response, respond
from cnn_lab.fast.kernels.memory import empty
from cnn_lab.fast.kernels.sigmoids import ROUNDER, at_least, at_most
from cnn_lab.fast.kernels.vectors import (
    FLOATS,
    WORDS,
    Array,
    Value,
    clamp,
    grid,
    scratch,
    share,
    typed,
    where,
    words,
)
from cnn_lab.network.convolution import Pair


class Window(NamedTuple):
    """A max pool. `before` is the padding above and to the left."""

    kernel: int
    stride: int
    before: Pair
    out: Pair


class Geometry(NamedTuple):
    """Square filters of `size` pixels make a map of `out`. Then comes any pool."""

    size: int
    out: Pair
    before: int
    window: Window | None = None
    stride: int = 1
    """Only the direct convolution takes another, and then gives its input no gradient."""


def outputs(like: Tensor, size: Pair, channels: int, window: Window | None) -> tuple[Tensor, Any]:
    """An empty batch of maps, pooled if there is a window, and room for each window's winner."""
    out = empty((len(like), *(window.out if window else size), channels), like.dtype)
    return out, empty(out.shape, torch.uint8) if window else None


def expect_outputs(
    out: Array, winners: Any, batch: Any, shape: Sequence[int], window: Window | None
) -> None:
    """Refuse all but what `outputs` gives for maps of `shape`, which is (y, x, channel)."""
    *size, channels = shape
    for array in (out, winners):
        expect(array, batch, *(window.out if window else size), channels)


def _overhangs(window: Window, canvas: Array, axis: int) -> bool:
    reach = (window.out[axis] - 1) * window.stride + window.kernel
    return window.before[axis] > 0 or reach > canvas.shape[axis]


def _pixels(window: Window, canvas: Array, y: Any, x: Any) -> Iterator[tuple[int, tuple[Any, Any]]]:
    """Past the edge a window sees the edge again, which changes neither maximum nor winner."""

    def along(axis: int, at: Any) -> list[Any]:
        places = [at * window.stride + (tap - window.before[axis]) for tap in range(window.kernel)]
        if _overhangs(window, canvas, axis):
            return [clamp(place, 0, canvas.shape[axis] - 1) for place in places]
        return places

    return enumerate(itertools.product(along(0, y), along(1, x)))


def winning_pixel(winner: Value, y: Any, x: Any, window: Window, size: Pair) -> list[Value]:
    """For each channel, the row and the column in a map of `size` that `winner` stands for."""
    down = (winner + 0.5) * (1 / window.kernel) - 0.5 + ROUNDER - ROUNDER
    places = []
    for axis, (at, tap) in enumerate([(y, down), (x, winner - down * window.kernel)]):
        first = words(at * window.stride - window.before[axis]).to(FLOATS, "sitofp")
        places.append(at_most(at_least(first + tap, 0), size[axis] - 1).to(WORDS, "fptosi"))
    return places


def _best(entries: list[tuple[Value, Any]]) -> tuple[Value, Any]:
    """As in torch, the first of equals or the last NaN. Halving lets comparisons overlap."""
    if not (half := len(entries) // 2):
        return entries[0]
    (a, first), (b, second) = _best(entries[:half]), _best(entries[half:])
    stays = a.not_below(b) & b.equals(b)
    return where(stays, a, b), where(stays, first, second, WORDS)


def copy(source: Array, target: Array) -> None:
    source, target = source.rows(), target.rows()
    for index in grid(*source.shape):
        target[index] = source[index]


def write_pooled(canvas: Array, maps: Array, winners: Array, n: Any, window: Window | None) -> None:
    """Write one image to `maps[n]`, through the pool if there is one."""
    if window is None:
        return copy(canvas, maps.at(n))
    for y, x, c in grid(*maps.shape[1:]):
        pixels = _pixels(window, canvas, y, x)
        entries = [(canvas[*pixel, c], typed(number, WORDS)) for number, pixel in pixels]
        maps[n, y, x, c], winners[n, y, x, c] = _best(entries)


def read_unpooled(
    canvas: Array, maps: Array, winners: Array, n: Any, window: Window | None
) -> None:
    """The reverse of `write_pooled`. The canvas must have been cleared before the first image."""
    if window is None:
        return copy(maps.at(n), canvas)
    overlapping = window.kernel > window.stride or any(
        _overhangs(window, canvas, axis) for axis in (0, 1)
    )
    if overlapping:
        canvas.clear()
    for y, x, c in grid(*maps.shape[1:]):
        grad, winner = maps[n, y, x, c], winners[n, y, x, c]
        for number, pixel in _pixels(window, canvas, y, x):
            earlier = canvas[*pixel, c] if overlapping else 0
            canvas[*pixel, c] = where(winner.equals(number), grad, 0) + earlier


@kernel
def _forward(x: Array, out: Array, winners: Any, *, response: Any, window: Any) -> None:
    expect_outputs(out, winners, x.shape[0], x.shape[1:], window)
    full = scratch(x.dtype, *x.shape[1:]) if response and window else None
    for n in share(x.shape[0]):
        if response:
            respond(x.at(n), None, full or out.at(n), response)
        if window:
            write_pooled(full or x.at(n), out, winners, n, window)


@kernel
def _backward(x: Any, grad: Array, winners: Any, out: Array, *, response: Any, window: Any) -> None:
    expect(x, *out.shape)
    expect_outputs(grad, winners, out.shape[0], out.shape[1:], window)
    full = scratch(out.dtype, *out.shape[1:]) if response and window else None
    for n in share(out.shape[0]):
        if window:
            short = any(window.out[axis] * window.stride < out.shape[1 + axis] for axis in (0, 1))
            if window.stride > window.kernel or short:
                (full or out.at(n)).clear()  # some pixels are in no window
            read_unpooled(full or out.at(n), grad, winners, n, window)
        if response:
            respond(x.at(n), full or grad.at(n), out.at(n), response)


class LrnPool(torch.autograd.Function):
    """LRN, a max pool, or the one and then the other while the image is in cache."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, response: Response | None, window: Window | None) -> Tensor:
        ctx.shape, ctx.steps = x.shape, {"response": response, "window": window}
        out, winners = outputs(x, (x.shape[1], x.shape[2]), x.shape[3], window)
        _forward(x, out, winners, **ctx.steps)
        ctx.save_for_backward(x if response else None, winners)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, winners = ctx.saved_tensors
        _backward(x, grad.contiguous(), winners, out := empty(ctx.shape, grad.dtype), **ctx.steps)
        return out, None, None
