"""Activations on vectors, each giving its value and its slope, and the arithmetic they need."""

import math
from collections.abc import Callable
from typing import Any

from cnn_lab.fast.kernels.vectors import AVX512, FLOATS, LANES, WORDS, Value, call, typed, where


def _polynomial(x: Value, coefficients: list[float]) -> Any:
    total: Any = 0
    for coefficient in reversed(coefficients):
        total = x * total + coefficient
    return total


def _exp(x: Value) -> Value:
    """For x ≤ 0: a power of two, made from its bits, times a series in what remains."""
    x = where(x < -87, -87, x)
    magic = 1.5 * 2**23  # adding it rounds to an integer, which lands in the low bits
    shifted = x * math.log2(math.e) + magic
    rest = x - (shifted - magic) * math.log(2)
    series = _polynomial(rest, [1 / math.factorial(n) for n in range(7)])
    return series * ((shifted.to(WORDS) + 127) << 23).to(FLOATS)


def _abs(x: Value) -> Value:
    return call(FLOATS, f"llvm.fabs.v{LANES}f32", x)


def inverse_root(x: Value, rough: bool = False) -> Value:
    """1/√x; if `rough`, to 14 bits, which is plenty for a bf16 result."""
    if not AVX512:
        return 1 / call(FLOATS, f"llvm.sqrt.v{LANES}f32", x)
    guess = call(FLOATS, "llvm.x86.avx512.rsqrt14.ps.512", x, x, typed(-1, "i16"))
    return guess if rough else guess * (1.5 - x * guess * guess * 0.5)


def _gelu(x: Value) -> tuple[Value, Value]:
    # Abramowitz and Stegun's 26.2.17, which errs by under 1e-7.
    density = _exp(x * x * -0.5) * (2 * math.pi) ** -0.5
    terms = [0, 0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429]
    tail = density * _polynomial(1 / (_abs(x) * 0.2316419 + 1), terms)
    below = where(x < 0, tail, 1 - tail)
    return x * below, below + x * density


def _silu(x: Value) -> tuple[Value, Value]:
    small = _exp(-_abs(x))
    sigmoid = where(x < 0, small, 1) * (1 / (small + 1))
    return x * sigmoid, sigmoid * (x * (1 - sigmoid) + 1)


ACTIVATIONS: dict[str, Callable[[Value], tuple[Value, Any]]] = {
    "none": lambda x: (x, 1),
    "relu": lambda x: (where(x < 0, 0, x), where(x > 0, 1, 0)),
    "leaky_relu": lambda x: (where(x < 0, x * 0.01, x), where(x > 0, 1, 0.01)),
    "gelu": _gelu,
    "silu": _silu,
}
