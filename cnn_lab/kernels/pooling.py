"""Max pooling: alone, after LRN, or as the way in and out of a convolution's per-image canvas."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cnn_lab.kernels.compiler import kernel
from cnn_lab.kernels.lrn import Response, respond
from cnn_lab.kernels.vectors import WORDS, Array, Value, clamp, grid, scratch, share, typed, where


class Window(NamedTuple):
    kernel: int
    stride: int
    before: int
    out_side: int


class Geometry(NamedTuple):
    """Filters of `size` pixels make a map of `side` pixels at stride 1; then comes any pool."""

    size: int
    side: int
    before: int
    window: Window | None = None


def outputs(like: Tensor, side: int, channels: int, window: Window | None) -> tuple[Tensor, Any]:
    """An empty batch of maps, pooled if there is a window, and room for each window's winner."""
    side = window.out_side if window else side
    out = like.new_empty(len(like), side, side, channels)
    return out, torch.empty_like(out, dtype=torch.uint8) if window else None


def _overhangs(window: Window, side: int) -> bool:
    return window.before > 0 or (window.out_side - 1) * window.stride + window.kernel > side


def _pixels(window: Window, side: int, y: Any, x: Any) -> Iterator[tuple[int, tuple[Any, Any]]]:
    """Past the edge a window sees the edge again, which changes neither maximum nor winner."""

    def along(at: Any) -> list[Any]:
        places = [at * window.stride + (tap - window.before) for tap in range(window.kernel)]
        return [clamp(p, 0, side - 1) for p in places] if _overhangs(window, side) else places

    return enumerate(itertools.product(along(y), along(x)))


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


def drain(canvas: Array, maps: Array, winners: Array, n: Any, window: Window | None) -> None:
    """Write one image to `maps[n]`, through the pool if there is one."""
    if window is None:
        return copy(canvas, maps.at(n))
    for y, x, c in grid(*maps.shape[1:]):
        pixels = _pixels(window, canvas.shape[0], y, x)
        entries = [(canvas[*pixel, c], typed(number, WORDS)) for number, pixel in pixels]
        maps[n, y, x, c], winners[n, y, x, c] = _best(entries)


def fill(canvas: Array, maps: Array, winners: Array, n: Any, window: Window | None) -> None:
    """The reverse of `drain`, on a canvas that was cleared before its first image."""
    if window is None:
        return copy(maps.at(n), canvas)
    overlapping = window.kernel > window.stride or _overhangs(window, canvas.shape[0])
    if overlapping:
        canvas.clear()
    for y, x, c in grid(*maps.shape[1:]):
        grad, winner = maps[n, y, x, c], winners[n, y, x, c]
        for number, pixel in _pixels(window, canvas.shape[0], y, x):
            earlier = canvas[*pixel, c] if overlapping else 0
            canvas[*pixel, c] = where(winner.equals(number), grad, 0) + earlier


@kernel
def _forward(x: Array, out: Array, winners: Any, *, response: Any, window: Any) -> None:
    full = scratch(x.dtype, *x.shape[1:]) if response and window else None
    for n in share(x.shape[0]):
        if response:
            respond(x.at(n), None, full or out.at(n), response)
        if window:
            drain(full or x.at(n), out, winners, n, window)


@kernel
def _backward(x: Any, grad: Array, winners: Any, out: Array, *, response: Any, window: Any) -> None:
    full = scratch(out.dtype, *out.shape[1:]) if response and window else None
    for n in share(out.shape[0]):
        if window:
            if window.stride > window.kernel or window.out_side * window.stride < out.shape[1]:
                (full or out.at(n)).clear()  # some pixels are in no window
            fill(full or out.at(n), grad, winners, n, window)
        if response:
            respond(x.at(n), full or grad.at(n), out.at(n), response)


class LrnPool(torch.autograd.Function):
    """LRN, a max pool, or the one and then the other while the image is in cache."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, response: Response | None, window: Window | None) -> Tensor:
        ctx.shape, ctx.steps = x.shape, {"response": response, "window": window}
        out, winners = outputs(x, x.shape[1], x.shape[3], window)
        _forward(x, out, winners, **ctx.steps)
        ctx.save_for_backward(x if response else None, winners)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, winners = ctx.saved_tensors
        _backward(x, grad.contiguous(), winners, out := grad.new_empty(ctx.shape), **ctx.steps)
        return out, None, None
