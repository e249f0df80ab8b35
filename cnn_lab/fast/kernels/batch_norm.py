"""Batch normalisation joined with the sum and the activation after it, and sums over each channel.

The kernels take maps as (pixel, channel), so one serves every size of map.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cnn_lab.fast.kernels.bounds import expect, expect_at_least
from cnn_lab.fast.kernels.compiler import kernel
from cnn_lab.fast.kernels.functions import ACTIVATIONS, inverse_root
from cnn_lab.fast.kernels.memory import empty_like
from cnn_lab.fast.kernels.vectors import (
    FLOATS,
    LANES,
    THREAD,
    THREADS,
    Array,
    Cell,
    clamp,
    grid,
    loop,
    scratch,
    share,
    where,
    words,
)

BLOCK = 16  # the pixels that pass a vector of channels while its constants are in registers
SAMPLES = 8
COSTLY = ("gelu", "silu")  # for other activations, a slope is quicker to compute again than to keep
MEAN, SCALE, BIAS, ROOT = range(4)  # what is kept of each channel; ROOT is 1/√variance


def _blocks(x: Array) -> Iterator[tuple[Iterator[Any], Any]]:
    """This thread's pixels, a few at a time, for each vector of channels."""
    for block in share((x.shape[0] + (BLOCK - 1)) // BLOCK):
        for c in loop(x.shape[1], LANES):
            yield loop(clamp(block * BLOCK + BLOCK, 0, x.shape[0]), start=block * BLOCK), c


def _own_totals(x: Array, totals: Array) -> Array:
    expect(totals, THREADS, 3, x.shape[1])
    own = scratch(torch.float32, 3, x.shape[1])
    own.clear()
    return own


def _hand_in(own: Array, totals: Array) -> None:
    for at in grid(*own.shape):
        totals[THREAD, *at] = own[at]


def _sums(totals: Array, c: Any) -> list[Any]:
    sums = Cell(), Cell()
    for thread in loop(THREADS):
        for which, cell in enumerate(sums):
            cell.value += totals[thread, which, c]
    return [cell.value for cell in sums]


def _totals(x: Tensor) -> Tensor:
    return x.new_empty(torch.get_num_threads(), 3, x.shape[-1], dtype=torch.float32)


def _first_thread() -> Iterator[Any]:
    return loop(1, start=THREAD)


@kernel
def _moments(x: Array, totals: Array, *, centred: bool) -> None:
    """Sums of the values and of their squares, measured from an origin, which comes third."""
    own = _own_totals(x, totals)
    expect_at_least(x.shape[0], 1)
    for c in loop(x.shape[1] * centred, LANES):  # from a typical value, the squares do not cancel
        samples = [x.shape[0] * (19 * i + 7) // (19 * SAMPLES + 5) for i in range(SAMPLES)]
        own[2, c] = sum(x[row, c] for row in samples) * (1 / SAMPLES)
    for rows, c in _blocks(x):
        origin, total, squares = own[2, c], Cell(), Cell()
        for row in rows:
            value = x[row, c] - origin
            total.value, squares.value = total.value + value, squares.value + value * value
        own[0, c] += total.value
        own[1, c] += squares.value
    _hand_in(own, totals)


def channel_sums(x: Tensor) -> Tensor:
    _moments(x.flatten(0, -2), totals := _totals(x), centred=False)
    return totals[:, 0].sum(0)


@kernel
def _normalise(
    x: Array, residual: Any, totals: Any, weight: Array, bias: Array, means: Array,
    variances: Array, kept: Array, out: Array, *, name: str, eps: float, momentum: float,
) -> None:  # fmt: skip
    """By the batch's `totals`, which the running statistics then follow, or else by those."""
    channels = x.shape[1]
    for array in (weight, bias, means, variances):
        expect(array, channels)
    expect(totals, THREADS, 3, channels)
    expect(kept, 4, channels)
    expect(residual, *x.shape)
    expect(out, *x.shape)
    own, count = scratch(torch.float32, 2, channels), words(x.shape[0]).to(FLOATS, "sitofp")
    for c in loop(channels, LANES):
        if totals:
            offset, square = (total * (1 / count) for total in _sums(totals, c))
            mean, variance = totals[0, 2, c] + offset, square - offset * offset
            variance = where(variance < 0, 0, variance)
        else:
            mean, variance = means[c], variances[c]
        root = inverse_root(variance + eps)
        own[MEAN, c], own[SCALE, c] = mean, weight[c] * root
        for _ in _first_thread():
            for which, value in enumerate((mean, weight[c] * root, bias[c], root)):
                kept[which, c] = value
            if totals:
                means[c] += (mean - means[c]) * momentum
                variances[c] += (variance * count * (1 / (count - 1)) - variances[c]) * momentum
    for rows, c in _blocks(x):
        mean, scale, shift = own[MEAN, c], own[SCALE, c], bias[c]
        for row in rows:
            value = (x[row, c] - mean) * scale + shift + (residual[row, c] if residual else 0)
            out[row, c], _ = ACTIVATIONS[name](value)


@kernel
def _through_activation(
    x: Array, result: Any, kept: Array, grad: Array, out: Any, totals: Array, *, name: str
) -> None:
    """After a sum, the activation is a ReLU, whose slope shows in its `result`."""
    own = _own_totals(x, totals)
    expect(kept, 4, x.shape[1])
    for array in (result, grad, out):
        expect(array, *x.shape)
    for rows, c in _blocks(x):
        mean, scale, shift = kept[MEAN, c], kept[SCALE, c], kept[BIAS, c]
        total, covariance = Cell(), Cell()
        for row in rows:
            centred = x[row, c] - mean
            _, slope = ACTIVATIONS[name](result[row, c] if result else centred * scale + shift)
            inner = grad[row, c] * slope
            if out:
                out[row, c] = inner
            total.value, covariance.value = total.value + inner, covariance.value + inner * centred
        own[0, c] += total.value
        own[1, c] += covariance.value
    _hand_in(own, totals)


@kernel
def _through_statistics(
    x: Array, kept: Array, totals: Array, grad: Array, out: Array, weight_grad: Array,
    bias_grad: Array, *, name: str, training: bool,
) -> None:  # fmt: skip
    channels = x.shape[1]
    expect(kept, 4, channels)
    expect(totals, THREADS, 3, channels)
    expect(grad, *x.shape)
    expect(out, *x.shape)
    expect(weight_grad, channels)
    expect(bias_grad, channels)
    own = scratch(torch.float32, 2, channels)
    each = 1 / words(x.shape[0]).to(FLOATS, "sitofp") if training else 0
    for c in loop(channels, LANES):
        (total, covariance), root = _sums(totals, c), kept[ROOT, c]
        own[0, c], own[1, c] = total * each, covariance * root * root * each
        for _ in _first_thread():
            weight_grad[c], bias_grad[c] = covariance * root, total
    for rows, c in _blocks(x):
        mean, scale, offset, slope = kept[MEAN, c], kept[SCALE, c], own[0, c], own[1, c]
        shift = kept[BIAS, c]
        for row in rows:
            centred = x[row, c] - mean
            inner = grad[row, c] * ACTIVATIONS[name](centred * scale + shift)[1]
            out[row, c] = (inner - offset - slope * centred) * scale


def suits(x: Tensor, norm: Any) -> bool:
    # One value has no variance. Weight averaging and fine-tuning callbacks change the settings.
    return x.numel() > norm.num_features and norm.momentum is not None and norm.track_running_stats


class BatchNorm(torch.autograd.Function):
    """activation(norm(x) + residual). With a residual, the activation is `relu` or `none`.

    `overwrite` promises that nothing else reads the output's gradient, whose memory is then reused.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any, name: str,
        residual: Any = None, overwrite: bool = False,
    ) -> Tensor:  # fmt: skip
        totals, kept, out = None, weight.new_empty(4, len(weight)), empty_like(x)
        x, added = x.flatten(0, -2), None if residual is None else residual.flatten(0, -2)
        if norm.training:
            _moments(x, totals := _totals(x), centred=True)
            norm.num_batches_tracked.add_(1)
        learnt = weight, bias, norm.running_mean, norm.running_var
        options = {"name": name, "eps": norm.eps, "momentum": norm.momentum}
        _normalise(x, added, totals, *learnt, kept, out.view_as(x), **options)
        ctx.training, ctx.activation, ctx.overwrite = norm.training, name, overwrite
        ctx.summed = residual is not None
        ctx.save_for_backward(x, kept, out if ctx.summed and name != "none" else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, kept, result), name, shape = ctx.saved_tensors, ctx.activation, grad.shape
        grad, totals = grad.contiguous().view_as(x), _totals(x)
        out = grad if ctx.overwrite and not ctx.summed else empty_like(x)
        inner = out if name in COSTLY else None
        if result is not None:
            result, inner = result.view_as(x), grad if ctx.overwrite else empty_like(x)
        _through_activation(x, result, kept, grad, inner, totals, name=name)
        if inner is not None:
            grad, name = inner, "none"
        learnt = [kept.new_empty(shape[-1]) for _ in "wb"]
        _through_statistics(x, kept, totals, grad, out, *learnt, name=name, training=ctx.training)
        return out.view(shape), *learnt, None, None, grad.view(shape) if ctx.summed else None, None
