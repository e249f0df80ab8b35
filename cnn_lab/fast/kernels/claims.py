"""Parts of a loop that go to whichever thread is free, so that a slow core holds nobody up.

This suits only loops whose parts add nothing together.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cnn_lab.fast.kernels import vectors
from cnn_lab.fast.kernels.bounds import expect
from cnn_lab.fast.kernels.vectors import Array, Value, emit, typed


def counter() -> Tensor:
    return torch.zeros(1, dtype=torch.int32, device="cpu")


def claim(counter: Array, count: Any) -> Iterator[Value]:
    expect(counter, 1)
    program, label = vectors.program, f"l{len(vectors.program.lines)}"
    program.lines += [f"br label %{label}", f"{label}:"]
    index = emit("i32", f"atomicrmw add {counter.pointer}, i32 1 monotonic").to("i64", "zext")
    more = emit("i1", f"icmp slt {index}, {typed(count, 'i64').name}")
    program.lines += [f"br {more}, label %{label}.body, label %{label}.end", f"{label}.body:"]
    yield index
    program.lines += [f"br label %{label}", f"{label}.end:"]
