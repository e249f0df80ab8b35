"""What the matrix products share: the register tile, and transposition."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cnn_lab.fast.kernels.bounds import expect
from cnn_lab.fast.kernels.compiler import kernel
from cnn_lab.fast.kernels.vectors import (
    AVX512,
    BF16,
    LANES,
    NEON,
    Array,
    Cell,
    Value,
    clamp,
    grid,
    multiply_add,
    runs,
    share,
    shuffle,
)

TILE = 27 if AVX512 else 24 if NEON else 12  # the registers that hold sums
TILE_COLUMNS = 4 if AVX512 or NEON else 2


def paired(dtype: torch.dtype) -> bool:
    """Whether products of this type run on pairs of bf16; if not, they run on floats."""
    return BF16 and dtype == torch.bfloat16


def column_runs(channels: int, most: int = TILE_COLUMNS) -> Iterator[list[Any]]:
    return runs(channels, most, LANES)


def transpose(rows: list[Value]) -> list[Value]:
    """The columns of a square of vectors."""
    half = LANES // 2
    zips = [[i + side for i in range(at, at + half) for side in (0, LANES)] for at in (0, half)]
    for _ in range(half.bit_length()):
        rows = [shuffle(rows[i], rows[i + half], lanes) for i in range(half) for lanes in zips]
    return rows


@kernel
def _swap(x: Array, out: Array) -> None:
    """Past an edge, the last row is read or written again."""
    (_, size, _, depth), channels = x.shape, out.shape[3]
    expect(x, channels, size, size, depth)
    expect(out, depth, size, size, channels)
    for block in share(math.ceil(channels / LANES)):
        for dy, dx, c in grid(size, size, depth):
            rows = [x[clamp(block * LANES + i, 0, channels - 1), dy, dx, c] for i in range(LANES)]
            columns = transpose(rows)
            for i in reversed(range(LANES)):
                out[clamp(c + i, 0, depth - 1), dy, dx, block * LANES] = columns[i]


def swap_channels(filters: Tensor) -> Tensor:
    """(out, y, x, in) becomes (in, y, x, out), several times as fast as torch does it."""
    _swap(filters.contiguous(), out := filters.new_empty(filters.shape[::-1]))
    return out


def outer_sum(
    start: Sequence[Sequence[Any]], terms: Iterable[tuple[Iterable[Value], Sequence[Value]]]
) -> list[list[Value]]:
    """A tile plus outer products. Each term is a value for each row and one for each column."""
    tile = [[Cell(value) for value in row] for row in start]
    for row_values, column_values in terms:
        for cells, a in zip(tile, row_values, strict=True):
            for cell, b in zip(cells, column_values, strict=True):
                cell.value = multiply_add(cell.value, a, b)
    return [[cell.value for cell in cells] for cells in tile]
