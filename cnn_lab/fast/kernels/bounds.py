"""A kernel starts by stating the shapes it takes, because its loads and stores check nothing.

The comparisons run with the kernel, as the batch is not known before. Those of constants are
compiled away.
"""

from dataclasses import replace
from typing import Any

from cnn_lab.fast.kernels import vectors
from cnn_lab.fast.kernels.vectors import Array, emit, typed


def expect(array: Array | None, *shape: Any) -> None:
    """Refuse the call unless `array` has this shape, or was left out."""
    if array is not None:
        _require(len(array.shape), "eq", len(shape))
        for size, wanted in zip(array.shape, shape, strict=False):
            _require(size, "eq", wanted)


def expect_at_least(size: Any, *needs: Any) -> None:
    for need in needs:
        _require(size, "sge", need)


def within(index: Any, size: Any, inside: Array, outside: Array) -> Array:
    """`inside` if 0 ≤ index < size. `outside` is a blank to read, or spare room to write to."""
    holds = emit("i1", f"icmp ult {typed(index, 'i64')}, {typed(size, 'i64').name}")
    return replace(
        inside, pointer=emit("ptr", f"select {holds}, {inside.pointer}, {outside.pointer}")
    )


def _require(left: Any, comparison: str, right: Any) -> None:
    holds = emit("i1", f"icmp {comparison} {typed(left, 'i64')}, {typed(right, 'i64').name}")
    label = f"l{len(vectors.program.lines)}"
    vectors.program.lines += [f"br {holds}, label %{label}, label %refuse", f"{label}:"]
