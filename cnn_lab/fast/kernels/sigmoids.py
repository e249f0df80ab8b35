"""Activations that multiply x by a sigmoid, in as few instructions as their accuracy allows."""

import math
from collections.abc import Callable

from cnn_lab.fast.kernels.vectors import FLOATS, WORDS, Value, where

TO_POWER = -math.log2(math.e)
ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which lands in the low bits
# Minimax fits of 2**x between -1/2 and 1/2, which err by 1e-4 and by 1e-7.
_ROUGH = (1, 0.693282993, 0.242211385, 0.055008758)
_FINE = (1, 0.693146978, 0.24022242, 0.055507338, 0.00967152, 0.001326475)


def at_least(x: Value, low: Value | float) -> Value:
    """NaN in `x` stays."""
    return where(x < low, low, x)


def at_most(x: Value, high: float) -> Value:
    return where(x > high, high, x)


def exp2(x: Value, rough: bool) -> Value:
    """For x up to 127: a power of two, made from its bits, times a fit of what remains."""
    x = at_least(x, -64)  # so small a result is as good as 0, and keeps clear of denormals
    shifted = x + (ROUNDER + 127)
    rest = x - (shifted - (ROUNDER + 127))
    *lower, last = _ROUGH if rough else _FINE
    total = rest * last
    for coefficient in reversed(lower[1:]):
        total = (total + coefficient) * rest
    return (total + 1) * (shifted.to(WORDS) << 23).to(FLOATS)


def sigmoid(power: Value, rough: bool) -> Value:
    """The sigmoid of x, given x·TO_POWER."""
    return 1 / (exp2(at_most(power, 64), rough) + 1)


def _gated(*coefficients: float) -> Callable[[Value, bool], Value]:
    """x times the sigmoid of an odd polynomial in x."""
    first, second, third = (each * TO_POWER for each in coefficients)

    def activation(x: Value, rough: bool) -> Value:
        square = at_most(x * x, 49)
        return x * sigmoid(x * ((square * third + second) * square + first), rough)

    return activation


GATED = {
    "gelu": _gated(1.59498691, 0.0740375297, -0.000707291709),  # a fit that errs by 3e-5
    "gelu_tanh": _gated(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi), 0),
    "quick_gelu": _gated(1.702, 0, 0),
}
