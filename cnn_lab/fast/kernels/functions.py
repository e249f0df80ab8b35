"""Activations on vectors, each giving its value and its slope, and the arithmetic they need."""

import math
from collections.abc import Callable
from typing import Any

from cnn_lab.fast.kernels.sigmoids import TO_POWER, at_least, at_most, exp2, sigmoid
from cnn_lab.fast.kernels.vectors import AVX512, FLOATS, LANES, Value, call, typed, where


def _polynomial(x: Value, coefficients: list[float]) -> Any:
    total: Any = 0
    for coefficient in reversed(coefficients):
        total = x * total + coefficient
    return total


def _abs(x: Value) -> Value:
    return call(FLOATS, f"llvm.fabs.v{LANES}f32", x)


def square_root(x: Value) -> Value:
    return call(FLOATS, f"llvm.sqrt.v{LANES}f32", x)


def inverse_root(x: Value, rough: bool = False) -> Value:
    """1/√x; if `rough`, to 14 bits, which is plenty for a bf16 result."""
    if not AVX512:
        return 1 / square_root(x)
    guess = call(FLOATS, "llvm.x86.avx512.rsqrt14.ps.512", x, x, typed(-1, "i16"))
    return guess if rough else guess * (1.5 - x * guess * guess * 0.5)


def _gelu(x: Value) -> tuple[Value, Value]:
    # Abramowitz and Stegun's 26.2.17, which errs by under 1e-7.
    density = exp2(x * x * (TO_POWER / 2), rough=False) * (2 * math.pi) ** -0.5
    terms = [0, 0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429]
    tail = density * _polynomial(1 / (_abs(x) * 0.2316419 + 1), terms)
    below = where(x < 0, tail, 1 - tail)
    return x * below, below + x * density


def _silu(x: Value) -> tuple[Value, Value]:
    gate = sigmoid(x * TO_POWER, rough=False)
    value = x * gate
    return value, value - value * gate + gate


def _hard_swish(x: Value) -> tuple[Value, Value]:
    gate = at_most(at_least(x * (1 / 6) + 0.5, 0), 1)
    return x * gate, where(_abs(x) < 3, x * (1 / 3) + 0.5, gate)


ACTIVATIONS: dict[str, Callable[[Value], tuple[Value, Any]]] = {
    "none": lambda x: (x, 1),
    "relu": lambda x: (where(x < 0, 0, x), where(x > 0, 1, 0)),
    "leaky_relu": lambda x: (where(x < 0, x * 0.01, x), where(x > 0, 1, 0.01)),
    "gelu": _gelu,
    "silu": _silu,
    "relu6": lambda x: (at_most(at_least(x, 0), 6), where((x > 0) & (x < 6), 1, 0)),
    "hard_swish": _hard_swish,
}
