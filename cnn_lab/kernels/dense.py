"""A large dense layer in fp32, where torch's own products are slow on some CPUs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cnn_lab.kernels.compiler import kernel
from cnn_lab.kernels.products import TILE, TILE_COLUMNS, column_runs, outer_sum, transpose
from cnn_lab.kernels.vectors import LANES, THREAD, Array, clamp, grid, loop, scratch, share

STRIP = TILE_COLUMNS * LANES  # the columns that are copied into a panel, which stays in cache


def suits(batch: int, units: int, features: int) -> bool:
    large = 8 <= batch <= 1024 and units <= 1024 and units * features >= 2**19
    return large and units % LANES == features % STRIP == 0


def _times(a: Array, first: Any, panel: Array, out: Array, cs: Sequence[Any], add: bool) -> None:
    """Columns `cs` of `out` get the product of `a`, from column `first` on, with the panel."""
    height = TILE // TILE_COLUMNS
    for top in loop(a.shape[0], height):
        ms = [clamp(top + offset, 0, a.shape[0] - 1) for offset in range(height)]
        terms = (
            ((a.spread(m, first + k) for m in ms), [panel[k, i * LANES] for i in range(len(cs))])
            for k in loop(panel.shape[0])
        )
        sums = outer_sum([[out[m, c] if add else 0 for c in cs] for m in ms], terms)
        for m, row in zip(ms, sums, strict=True):
            for c, total in zip(cs, row, strict=True):
                out[m, c] = total


@kernel
def _by_transposed(a: Array, b: Array, parts: Array) -> None:
    """Each thread's part of a @ b.T, from its share of the columns of both."""
    depth = math.gcd(a.shape[1], 256)
    panel = scratch(torch.float32, depth, STRIP)
    out = replace(parts, pointer=parts.at(THREAD * a.shape[0]).pointer)
    for block in share(a.shape[1] // depth):
        for cs in column_runs(out.shape[1]):
            for i, k in grid(len(cs), depth):
                places = [(cs[0] + i * LANES + row, block * depth + k) for row in range(LANES)]
                for offset, column in enumerate(transpose([b[at] for at in places])):
                    panel[k + offset, i * LANES] = column
                for row, at in places:
                    b.prefetch(row + LANES, at)
            _times(a, block * depth, panel, out, cs, add=True)


@kernel
def _by_wide(a: Array, b: Array, out: Array) -> None:
    """a @ b, a strip of b's columns at a time."""
    panel = scratch(torch.float32, a.shape[1], STRIP)
    for strip in share(b.shape[1] // STRIP):
        for k, c in grid(*panel.shape):
            panel[k, c] = b[k, strip * STRIP + c]
            b.prefetch(k, (strip + 1) * STRIP + c)
        _times(a, 0, panel, out, [strip * STRIP + c for c in range(0, STRIP, LANES)], add=False)


class Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        parts = x.new_zeros(torch.get_num_threads(), len(x), len(weight))
        _by_transposed(x, weight, parts.flatten(0, 1))
        ctx.save_for_backward(x, weight)
        return parts.sum(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            _by_wide(grad.contiguous(), weight, x_grad := torch.empty_like(x))
        if ctx.needs_input_grad[1]:
            _by_wide(grad.T.contiguous(), x, weight_grad := torch.empty_like(weight))
        return x_grad, weight_grad
