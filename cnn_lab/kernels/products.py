"""The register tile at the heart of every matrix product."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from cnn_lab.kernels.vectors import AVX512, BF16, LANES, Cell, Value, multiply_add, runs

TILE = 27 if AVX512 else 12  # the registers that hold sums
TILE_COLUMNS = 4 if AVX512 else 2


def paired(dtype: torch.dtype) -> bool:
    """Whether products of this type run on pairs of bf16; if not, they run on floats."""
    return BF16 and dtype == torch.bfloat16


def column_runs(channels: int, most: int = TILE_COLUMNS) -> Iterator[list[Any]]:
    return runs(channels, most, LANES)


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
