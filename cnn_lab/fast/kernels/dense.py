"""A large dense layer, in panels that stay in cache. Weights are rounded on their way into one."""

import math
from typing import Any

import torch
from torch import Tensor

from cnn_lab.fast.kernels.bounds import expect
from cnn_lab.fast.kernels.compiler import kernel
from cnn_lab.fast.kernels.memory import empty_like
from cnn_lab.fast.kernels.products import TILE, TILE_COLUMNS, column_runs, outer_sum, transpose
from cnn_lab.fast.kernels.vectors import (
    LANES,
    THREAD,
    THREADS,
    Array,
    clamp,
    grid,
    loop,
    pair,
    scratch,
    share,
)

STRIP = TILE_COLUMNS * LANES  # the columns of a panel


def suits(batch: int, units: int, features: int, dtype: torch.dtype) -> bool:
    large = 8 <= batch <= 1024 and units <= 1024 and units * features >= 2**19
    return large and units % LANES == features % STRIP == batch * dtype.itemsize % 4 == 0


def _panel(a: Array, depth: int) -> tuple[Array, int]:
    """Scratch memory for `depth` rows of the right-hand matrix, and how many rows share a word.

    In bf16 two neighbouring rows share each word, which is how the CPU multiplies them.
    """
    step = 4 // a.dtype.itemsize
    return scratch(torch.int32 if step == 2 else torch.float32, depth // step, STRIP), step


def _times(a: Array, panel: Array, out: Array, cs: list[Any], add: bool) -> None:
    """Columns `cs` of `out` get the product of the first columns of `a` with the panel."""
    height, step = TILE // TILE_COLUMNS, 4 // a.dtype.itemsize
    for top in loop(a.shape[0], height):
        ms = [clamp(top + offset, 0, a.shape[0] - 1) for offset in range(height)]
        terms = (
            ((a.spread(m, k * step) for m in ms), [panel[k, i * LANES] for i in range(len(cs))])
            for k in loop(panel.shape[0])
        )
        sums = outer_sum([[out[m, c] if add else 0 for c in cs] for m in ms], terms)
        for m, row in zip(ms, sums, strict=True):
            for c, total in zip(cs, row, strict=True):
                out[m, c] = total
                out.prefetch(m, c + STRIP)


@kernel
def _by_transposed(a: Array, b: Array, parts: Array) -> None:
    """Each thread's part of a @ b.T, from its share of the columns of both."""
    (batch, features), units = a.shape, parts.shape[1]
    expect(b, units // LANES * LANES, features // STRIP * STRIP)  # whole panels
    expect(b, units, features)
    expect(parts, THREADS * batch, units)
    depth = math.gcd(a.shape[1], 256)
    panel, step = _panel(a, depth)
    for block in share(a.shape[1] // depth):
        for cs in column_runs(parts.shape[1]):
            for i, k in grid(len(cs), depth):
                places = [(cs[0] + i * LANES + row, block * depth + k) for row in range(LANES)]
                columns = transpose([b[at] for at in places])
                for j in range(0, LANES, step):
                    both = pair(*columns[j : j + 2]) if step == 2 else columns[j]
                    panel[(k + j) // step, i * LANES] = both
                for row, at in places:
                    b.prefetch(row + LANES, at)
            _times(a.moved(0, block * depth), panel, parts.moved(THREAD * a.shape[0]), cs, add=True)


@kernel
def _by_wide(a: Array, b: Array, out: Array) -> None:
    """a @ b, a strip of b's columns at a time."""
    panel, step = _panel(a, a.shape[1])
    expect(b, panel.shape[0] * step, b.shape[1] // STRIP * STRIP)  # whole panels
    expect(b, a.shape[1], out.shape[1])
    expect(out, a.shape[0], b.shape[1])
    for strip in share(b.shape[1] // STRIP):
        for k, c in grid(*panel.shape):
            rows = [b[k * step + j, strip * STRIP + c] for j in range(step)]
            panel[k, c] = pair(*rows) if step == 2 else rows[0]
            for j in range(step):
                b.prefetch(k * step + j, (strip + 1) * STRIP + c)
        _times(a, panel, out, [strip * STRIP + c for c in range(0, STRIP, LANES)], add=False)


class Dense(torch.autograd.Function):
    """x @ weight.T in the type of x, which is fp32 or `paired`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        parts = weight.new_zeros(torch.get_num_threads(), len(x), len(weight))
        _by_transposed(x, weight, parts.flatten(0, 1))
        ctx.save_for_backward(x, weight)
        return parts.sum(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad, x_grad, weight_grad = grad.to(x.dtype), None, None
        if ctx.needs_input_grad[0]:
            _by_wide(grad.contiguous(), weight, x_grad := empty_like(x))
        if ctx.needs_input_grad[1]:
            _by_wide(grad.T.contiguous(), x, weight_grad := empty_like(weight))
        return x_grad, weight_grad
