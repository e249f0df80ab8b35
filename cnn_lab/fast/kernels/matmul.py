"""The three products of a linear layer, for `groups` layers at once, whose rows follow each other.

A convolution ends up here as one layer for each Winograd frequency, or as one over its patches.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cnn_lab.fast.kernels.bounds import expect, expect_at_least, within
from cnn_lab.fast.kernels.compiler import kernel
from cnn_lab.fast.kernels.memory import empty
from cnn_lab.fast.kernels.products import TILE, TILE_COLUMNS, column_runs, outer_sum, transpose
from cnn_lab.fast.kernels.vectors import (
    LANES,
    Array,
    claim,
    clamp,
    grid,
    loop,
    pair,
    scratch,
    zeros,
)

MIN_ROWS = 12  # the highest tile
STRIP = TILE_COLUMNS * LANES
BLOCK_BYTES = 2**18  # a block of rows stays in the second cache while all strips pass it
CHUNK = 128  # the rows of a weight gradient's sum that are packed at a time


def _panel(like: Array, depth: int, width: int) -> tuple[Array, int]:
    """Room for `depth` rows, and how many of them share a word. In bf16, two neighbours do."""
    step = 4 // like.dtype.itemsize
    rows = math.ceil(depth / LANES) * LANES // step
    return scratch(torch.int32 if step == 2 else torch.float32, rows, width), step


def _word(values: list[Any]) -> Any:
    return pair(*values) if values[1:] else values[0]


def _height(cs: list[Any]) -> int:
    return min(MIN_ROWS, TILE // len(cs) // 2 * 2)


@kernel
def _product(
    a: Array, b: Array, bias: Any, out: Array, block: Any, *, groups: int,
    transposed: bool,
) -> None:  # fmt: skip
    rows, depth, units = a.shape[0] // groups, a.shape[1], out.shape[1]
    panel, step = _panel(a, depth, STRIP)
    b_rows, b_columns = (units, depth) if transposed else (depth, units)
    expect(a, groups * rows, depth // step * step)
    expect(b, groups * b_rows, b_columns)
    expect(bias, units)
    expect(out, a.shape[0], units)
    expect_at_least(rows, MIN_ROWS)
    blocks = (rows + block - 1) // block
    for part in claim(groups * blocks):
        group = part // blocks
        first = (part - group * blocks) * block
        own_a, own_b, own_out = (
            a.moved(group * rows),
            b.moved(group * b_rows),
            out.moved(group * rows),
        )
        for cs in column_runs(units):
            lanes = range(0, len(cs) * LANES, LANES)
            if transposed:
                for c in loop(len(cs) * LANES, LANES):
                    sources = [own_b.at(clamp(cs[0] + c + i, 0, units - 1)) for i in range(LANES)]
                    for k in loop(depth, LANES):
                        columns = transpose([source[k] for source in sources])
                        for j in range(0, LANES, step):
                            panel[(k + j) // step, c] = _word(columns[j : j + step])
            else:
                for k in loop(depth // step):
                    for c, at in zip(lanes, cs, strict=True):
                        panel[k, c] = _word([own_b[k * step + j, at] for j in range(step)])
            height = _height(cs)
            for start in loop(clamp(first + block, 0, rows), height, first):
                top = clamp(start, 0, rows - height)  # the last tile overlaps the one before
                left, target = own_a.moved(top), own_out.moved(top)
                terms = (
                    (
                        (left.spread(m, k * step) for m in range(height)),
                        [panel[k, c] for c in lanes],
                    )
                    for k in loop(depth // step)
                )
                sums = outer_sum([[bias[c] if bias else 0 for c in cs]] * height, terms)
                for m, row in enumerate(sums):
                    for c, total in zip(cs, row, strict=True):
                        target[m, c] = total


def product(
    a: Tensor, b: Tensor, groups: int, transposed: bool, bias: Tensor | None = None
) -> Tensor:
    """a @ b or a @ b.T, in the type of `a`."""
    rows, units = len(a) // groups, len(b) // groups if transposed else b.shape[1]
    most = max(192, BLOCK_BYTES // ((a.shape[1] + units) * a.itemsize))
    blocks = max(math.ceil(rows / most), math.ceil(torch.get_num_threads() / groups))
    blocks += -blocks % torch.get_num_threads() * (groups == 1)
    block = math.ceil(rows / blocks / 24) * 24
    out = empty((len(a), units), a.dtype)
    _product(a, b, bias, out, block, groups=groups, transposed=transposed)
    return out


def _band(units: int, depth: int) -> int:
    """How many rows of a weight gradient a thread sums at a time."""
    bands = math.ceil(units / max(48, BLOCK_BYTES // (4 * depth)))
    return math.ceil(units / bands / 48) * 48


def _words(
    source: Array, top: Any, count: Any, step: int, blank: Array
) -> Iterator[tuple[Any, list[Array]]]:
    """Each row of a panel, with the rows of `source` that share it."""
    for k in loop((count + step - 1) // step):
        seconds = [within(k * 2 + 1, count, source.at(top + k * 2 + 1), blank)] * (step - 1)
        yield k, [source.at(top + k * step), *seconds]


@kernel
def _gradient(a: Array, b: Array, parts: Array, splits: Any, *, groups: int) -> None:
    """a.T @ b, as one part for each of `splits` stretches of the rows."""
    rows, units, depth = a.shape[0] // groups, a.shape[1], b.shape[1]
    expect(a, groups * rows, units)
    expect(b, a.shape[0], depth)
    expect(parts, splits * groups * units, depth)
    band, blank = _band(units, depth), zeros(a.dtype, max(units, depth))
    bands, totals = (
        math.ceil(units / band),
        scratch(torch.float32, band, -(-depth // LANES) * LANES),
    )
    (left, step), (right, _) = _panel(a, CHUNK, band), _panel(a, CHUNK, STRIP)
    left.clear()
    for part in claim(splits * groups * bands):
        plane = part // bands
        split, first = plane // groups, (part - plane * bands) * band
        base, height = (plane - split * groups) * rows, clamp(units - first, 0, band)
        start, stop = (base + rows * edge // splits for edge in (split, split + 1))
        totals.clear()
        for top in loop(stop, CHUNK, start):
            count = clamp(stop - top, 0, CHUNK)
            for k, sources in _words(a, top, count, step, blank):
                for c in loop(height, LANES):
                    left[k, c] = _word([source[first + c] for source in sources])
            for cs in column_runs(depth):
                lanes, tile = range(0, len(cs) * LANES, LANES), range(_height(cs))
                for k, sources in _words(b, top, count, step, blank):
                    for c, at in zip(lanes, cs, strict=True):
                        right[k, c] = _word([source[at] for source in sources])
                for m in loop(height, len(tile)):
                    terms = (
                        ((left.spread(k, m + i) for i in tile), [right[k, c] for c in lanes])
                        for k in loop((count + step - 1) // step)
                    )
                    sums = outer_sum([[totals[m + i, c] for c in cs] for i in tile], terms)
                    for i, row in enumerate(sums):
                        for c, total in zip(cs, row, strict=True):
                            totals[m + i, c] = total
        for m, c in grid(height, depth):
            parts[plane * units + first + m, c] = totals[m, c]


def gradient(grad: Tensor, x: Tensor, groups: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """grad.T @ x."""
    units, depth = grad.shape[1], x.shape[1]
    pieces, threads = groups * math.ceil(units / _band(units, depth)), torch.get_num_threads()
    splits = 1 if pieces >= 3 * threads else threads // math.gcd(pieces, threads)
    parts = empty((splits * groups * units, depth), dtype)
    _gradient(grad, x, parts, splits, groups=groups)
    return parts if splits == 1 else parts.view(splits, -1, depth).sum(0)
