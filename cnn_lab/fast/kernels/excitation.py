"""Squeeze and excitation: each channel of a map is scaled by a function of the map's means."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cnn_lab.fast.kernels.bounds import expect
from cnn_lab.fast.kernels.compiler import kernel
from cnn_lab.fast.kernels.memory import empty_like
from cnn_lab.fast.kernels.vectors import Array, claim, grid


@kernel
def _sum_pixels(x: Array, other: Any, out: Array, pixels: Any) -> None:
    """Each image's sum of x, or of x·other. Maps are (pixel, channel)."""
    expect(x, out.shape[0] * pixels, out.shape[1])
    expect(other, *x.shape)
    for n in claim(out.shape[0]):
        out.at(n).clear()
        for pixel, c in grid(pixels, x.shape[1]):
            at = n * pixels + pixel, c
            out[n, c] += x[at] * (other[at] if other else 1)


@kernel
def _scale(x: Array, gate: Array, added: Any, out: Array, pixels: Any) -> None:
    expect(x, gate.shape[0] * pixels, gate.shape[1])
    expect(added, *gate.shape)
    expect(out, *x.shape)
    for n in claim(gate.shape[0]):
        for pixel, c in grid(pixels, x.shape[1]):
            at = n * pixels + pixel, c
            out[at] = x[at] * gate[n, c] + (added[n, c] if added else 0)


def _sums(x: Tensor, other: Tensor | None = None) -> Tensor:
    out = x.new_empty(len(x), x.shape[3], dtype=torch.float32)
    other = None if other is None else other.flatten(0, 2)
    _sum_pixels(x.flatten(0, 2), other, out, x.shape[1] * x.shape[2])
    return out


def _scaled(x: Tensor, gate: Tensor, added: Tensor | None = None) -> Tensor:
    out = empty_like(x)
    _scale(x.flatten(0, 2), gate, added, out.flatten(0, 2), x.shape[1] * x.shape[2])
    return out


class _Squeeze(torch.autograd.Function):
    """Its backward pass also does that of `_Excite` for the map, which saves writing it twice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, waiting: list[Tensor]) -> Tensor:
        ctx.waiting, ctx.pixels = waiting, x.shape[1] * x.shape[2]
        return _sums(x) / ctx.pixels

    @staticmethod
    def backward(ctx: Any, mean_grad: Tensor) -> tuple[Tensor, None]:
        gate, grad = ctx.waiting.pop(), ctx.waiting.pop()
        return _scaled(grad, gate, (mean_grad / ctx.pixels).contiguous()), None


class _Excite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, waiting: list[Tensor]) -> Tensor:
        ctx.save_for_backward(x, gate)
        ctx.waiting = waiting
        return _scaled(x, gate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        (x, gate), grad = ctx.saved_tensors, grad.contiguous()
        ctx.waiting[:] = grad, gate
        return None, _sums(x, grad), None


def excite(x: Tensor, gate_of: Callable[[Tensor], Tensor]) -> Tensor:
    """x·gate_of(means), where the means and the gate are (batch, channel)."""
    waiting: list[Tensor] = []
    gate = gate_of(_Squeeze.apply(x, waiting))
    return _Excite.apply(x.detach(), gate.float().contiguous(), waiting)
