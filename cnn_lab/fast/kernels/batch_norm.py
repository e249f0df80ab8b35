"""Batch normalisation joined with the activation after it, and sums over each channel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cnn_lab.fast.kernels.bounds import expect
from cnn_lab.fast.kernels.compiler import kernel
from cnn_lab.fast.kernels.functions import ACTIVATIONS
from cnn_lab.fast.kernels.vectors import THREAD, THREADS, Array, Cell, Value, grid, loop, share


def _sum_up(x: Array, totals: Array, terms: Callable[[Any], tuple[Value, Value]]) -> None:
    expect(totals, THREADS, 2, x.shape[3])
    for n in share(x.shape[0]):
        for y, c in grid(x.shape[1], x.shape[3]):
            sums = Cell(), Cell()
            for column in loop(x.shape[2]):
                for cell, term in zip(sums, terms((n, y, column, c)), strict=True):
                    cell.value += term
            for which, cell in enumerate(sums):
                totals[THREAD, which, c] += cell.value


def _totals(x: Tensor) -> Tensor:
    return x.new_zeros(torch.get_num_threads(), 2, x.shape[-1], dtype=torch.float32)


@kernel
def _moments(x: Array, origin: Array | None, totals: Array) -> None:
    expect(origin, x.shape[3])

    def terms(at: Any) -> tuple[Value, Value]:
        value = x[at] - (origin[at[3]] if origin else 0)
        return value, value * value

    _sum_up(x, totals, terms)


def channel_sums(x: Tensor) -> Tensor:
    _moments(x, None, totals := _totals(x))
    return totals[:, 0].sum(0)


@kernel
def _normalise(x: Array, affine: Array, out: Array, *, name: str) -> None:
    """`affine` holds each channel's mean, scale and bias."""
    expect(affine, 3, x.shape[3])
    expect(out, *x.shape)
    for n in share(x.shape[0]):
        for y, column, c in grid(*x.shape[1:]):
            value = (x[n, y, column, c] - affine[0, c]) * affine[1, c] + affine[2, c]
            out[n, y, column, c], _ = ACTIVATIONS[name](value)


@kernel
def _through_activation(
    x: Array, affine: Array, grad: Array, out: Array, sums: Array, *, name: str
) -> None:
    expect(affine, 3, x.shape[3])
    expect(grad, *x.shape)
    expect(out, *x.shape)

    def terms(at: Any) -> tuple[Value, Value]:
        centred = x[at] - affine[0, at[3]]
        _, slope = ACTIVATIONS[name](centred * affine[1, at[3]] + affine[2, at[3]])
        out[at] = inner = grad[at] * slope
        return inner, inner * centred

    _sum_up(x, sums, terms)


@kernel
def _through_statistics(x: Array, affine: Array, corrections: Array, grad: Array) -> None:
    expect(affine, 3, x.shape[3])
    expect(corrections, 2, x.shape[3])
    expect(grad, *x.shape)
    for n in share(x.shape[0]):
        for y, column, c in grid(*x.shape[1:]):
            correction = corrections[0, c] + corrections[1, c] * (x[n, y, column, c] - affine[0, c])
            grad[n, y, column, c] = (grad[n, y, column, c] - correction) * affine[1, c]


def _statistics(x: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """The mean and variance to normalise by; in training, the running ones follow them."""
    if not norm.training:
        return norm.running_mean, norm.running_var
    count = x.numel() // x.shape[-1]
    # Measured from a typical value, the squares do not cancel.
    origin = x[:, x.shape[1] // 2, x.shape[2] // 2][:16].float().mean(0)
    _moments(x, origin, totals := _totals(x))
    offset, square = totals.sum(0) / count
    mean, variance = origin + offset, (square - offset.square()).clamp(min=0)
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
    norm.num_batches_tracked += 1
    return mean, variance


class BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any, name: str) -> Tensor:
        mean, variance = _statistics(x, norm)
        precision = 1 / (variance + norm.eps)
        affine = torch.stack([mean, weight * precision.sqrt(), bias])
        _normalise(x, affine, out := torch.empty_like(x), name=name)
        ctx.save_for_backward(x, affine, precision)
        ctx.training, ctx.activation = norm.training, name
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, affine, precision = ctx.saved_tensors
        out, totals = torch.empty_like(x), _totals(x)
        _through_activation(x, affine, grad.contiguous(), out, totals, name=ctx.activation)
        bias_grad, covariance = totals.sum(0)
        share_of_each = x.shape[3] / x.numel() if ctx.training else 0
        corrections = torch.stack([bias_grad, covariance * precision]) * share_of_each
        _through_statistics(x, affine, corrections, out)
        return out, covariance * precision.sqrt(), bias_grad, None, None
