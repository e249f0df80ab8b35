"""Convolution as one complex matrix product per frequency, which stays accurate in bf16.

A spectrum is (frequency × row, part, channel). A row is a tile of an image, or a filter. A complex
number is one pair of bf16, or two float parts.
"""

import cmath
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cnn_lab.fast.kernels.batch_norm import channel_sums
from cnn_lab.fast.kernels.bounds import expect, expect_at_least
from cnn_lab.fast.kernels.compiler import kernel
from cnn_lab.fast.kernels.memory import empty
from cnn_lab.fast.kernels.pooling import (
    Geometry,
    Window,
    expect_outputs,
    outputs,
    read_unpooled,
    write_pooled,
)
from cnn_lab.fast.kernels.products import TILE, TILE_COLUMNS, outer_sum, paired, swap_channels
from cnn_lab.fast.kernels.vectors import (
    FLOATS,
    LANES,
    Array,
    clamp,
    grid,
    loop,
    pair,
    runs,
    scratch,
    share,
)
from cnn_lab.network.convolution import Pair

PERIODS = (3, 4, 5, 6, 8, 9, 10, 12, 15, 16, 18, 20)
Complex = tuple[Any, Any]


class Tiling(NamedTuple):
    """Square tiles of `period` pixels. For each axis, `counts` of them lie `steps` apart."""

    period: int
    counts: Pair = (1, 1)
    steps: Pair = (0, 0)

    @property
    def tiles(self) -> int:
        return math.prod(self.counts)

    @property
    def frequencies(self) -> int:
        return self.period**2 // 2 + 2 - self.period % 2


class Layout(NamedTuple):
    """A map of `size` starts `offset` pixels into the first tile. A tile holds `extent` of it."""

    tiling: Tiling
    size: Pair
    offset: int
    extent: Pair
    window: Window | None = None
    is_filter: bool = False


def tilings(g: Geometry) -> Iterator[Tiling]:
    """Each period's way to cover the map."""

    def along(axis: int, period: int) -> Pair | None:
        out, step = g.out[axis], period - g.size + 1
        if period >= max(out + g.size - 1 - g.before, g.size):  # what wraps around is only padding
            return 1, out
        return (math.ceil(out / step), step) if step > 1 else None

    for period in PERIODS:
        if (down := along(0, period)) and (across := along(1, period)):
            yield Tiling(period, (down[0], across[0]), (down[1], across[1]))


def _turn(z: Complex, turns: float) -> Complex:
    w = cmath.exp(2j * math.pi * turns)
    cos, sin = round(w.real, 12), round(w.imag, 12)
    return z[0] * cos - z[1] * sin, z[0] * sin + z[1] * cos


def _dft(zs: list[Complex], sign: int) -> list[Complex]:
    """Cooley and Tukey's recursion; what is zero or unused drops out of the compiled code."""
    n = len(zs)
    radix = next((r for r in (4, 2, 3) if n % r == 0 and r < n), None)
    if radix:
        parts = [_dft(zs[r::radix], sign) for r in range(radix)]
        columns = [
            _dft([_turn(part[k], sign * r * k / n) for r, part in enumerate(parts)], sign)
            for k in range(n // radix)
        ]
        return [column[r] for r in range(radix) for column in columns]

    def output(k: int) -> Complex:  # opposite inputs share their cosines and sines
        re, im = zs[0]
        for j in range(1, n // 2 + 1):
            (a, b), (c, d) = zs[j], zs[-j] if 2 * j < n else (0, 0)
            cos, sin = _turn((1, 0), sign * j * k / n)
            re, im = re + (a + c) * cos - (b - d) * sin, im + (b + d) * cos + (a - c) * sin
        return re, im

    return [output(k) for k in range(n)]


def _padded_dft(zs: list[Complex], period: int, sign: int) -> list[Complex]:
    return _dft(zs + [(0, 0)] * (period - len(zs)), sign)


def _columns(layout: Layout) -> Iterator[tuple[Any, list[tuple[Any, float]]]]:
    """Each horizontal frequency, with the place and the weight of its vertical ones.

    A real map needs half of its spectrum. The filters carry the weights that make up for the rest.
    """
    period = layout.tiling.period
    half, mirrored = period // 2 + 1, 2 - period % 2

    def weight(copies: int) -> float:
        return copies / period**2 if layout.is_filter else 1

    for i in loop(mirrored):
        copies = [2 if 2 * v % period else 1 for v in range(half)]
        yield i * (half - 1), [(i * half + v, weight(copies[v])) for v in range(half)]
    for i in loop(half - mirrored):
        yield i + 1, [(i * period + mirrored * half + v, weight(2)) for v in range(period)]


def _tiles(canvas: Array, n: Any, layout: Layout) -> Iterator[tuple[Any, ...]]:
    """Each tile of image `n` with its row of the spectrum, for each vector of channels."""
    _, (down, across), steps = layout.tiling
    for i, j, c in grid(down, across, canvas.shape[2]):
        yield canvas.crop(i * steps[0], j * steps[1], layout.extent), (n * down + i) * across + j, c


def _expect(layout: Layout, maps: Array, winners: Array, spectrum: Array) -> None:
    batch, _, _, channels = maps.shape
    expect_outputs(maps, winners, batch, (*layout.size, channels), layout.window)
    parts = 1 if spectrum.dtype == torch.int32 else 2
    expect(spectrum, spectrum.shape[0], parts, math.ceil(channels / LANES) * LANES)
    expect_at_least(spectrum.shape[0], batch * layout.tiling.tiles * layout.tiling.frequencies)


def _workspace(layout: Layout, maps: Array) -> tuple[Array, Array, Array]:
    """A canvas for all tiles, the map's place in it, and a tile transformed along its rows."""
    period, counts, steps = layout.tiling
    height, width = ((counts[axis] - 1) * steps[axis] + layout.extent[axis] for axis in (0, 1))
    canvas = scratch(maps.dtype, height, width, maps.shape[3])
    halfway = scratch(torch.float32, period // 2 + 1, layout.extent[0], 2, LANES)
    return canvas, canvas.crop(layout.offset, layout.offset, layout.size), halfway


@kernel
def _analyse(maps: Array, winners: Array, spectrum: Array, *, layout: Layout, sign: int) -> None:
    """From maps to their spectrum: along each tile's rows, then down its columns."""
    _expect(layout, maps, winners, spectrum)
    period, (height, width) = layout.tiling.period, layout.extent
    plane = spectrum.shape[0] // layout.tiling.frequencies
    canvas, inside, halfway = _workspace(layout, maps)
    canvas.clear()
    for n in share(maps.shape[0]):
        read_unpooled(inside, maps, winners, n, layout.window)
        for tile, row, c in _tiles(canvas, n, layout):
            for y in loop(height):
                zs = _padded_dft([(tile[y, x, c], 0) for x in range(width)], period, sign)
                for u in range(period // 2 + 1):
                    halfway[u, y, 0, 0], halfway[u, y, 1, 0] = zs[u]
            for u, places in _columns(layout):
                column = [(halfway[u, y, 0, 0], halfway[u, y, 1, 0]) for y in range(height)]
                zs = _padded_dft(column, period, sign)
                for (f, weight), (re, im) in zip(places, zs, strict=False):
                    target = spectrum.at(f * plane + row)
                    if spectrum.dtype == torch.int32:
                        target[0, c] = pair(re * weight, im * weight)
                    else:
                        target[0, c], target[1, c] = re * weight, im * weight
                    _prefetch_next(target, c)


def _prefetch_next(row: Array, c: Any) -> None:
    """The CPU cannot follow a stream for every frequency by itself."""
    if row.shape[0] == 1:
        row.prefetch(0, c + 2 * LANES)
    else:
        row.prefetch(2, c)
        row.prefetch(3, c)


@kernel
def _synthesise(
    spectrum: Array, bias: Array | None, maps: Array, winners: Array, *, layout: Layout, sign: int
) -> None:
    """From a spectrum to maps, as the real part of the transform; tiles that overlap add up."""
    _expect(layout, maps, winners, spectrum)
    expect(bias, maps.shape[3])
    (period, counts, steps), (height, width) = layout.tiling, layout.extent
    plane = spectrum.shape[0] // layout.tiling.frequencies
    overlapping = any(counts[axis] > 1 and layout.extent[axis] > steps[axis] for axis in (0, 1))
    canvas, inside, halfway = _workspace(layout, maps)

    def read(row: Any, c: Any, f: Any, weight: float) -> Complex:
        source = spectrum.at(f * plane + row)
        _prefetch_next(source, c)
        if spectrum.dtype == torch.float32:
            return source[0, c] * weight, source[1, c] * weight
        both = source[0, c]
        return (both << 16).to(FLOATS) * weight, (both & -0x10000).to(FLOATS) * weight

    for n in share(maps.shape[0]):
        if overlapping:
            canvas.clear()
        for tile, row, c in _tiles(canvas, n, layout):
            for u, places in _columns(layout):
                column = [read(row, c, *place) for place in places]
                for y, z in enumerate(_padded_dft(column, period, sign)[:height]):
                    halfway[u, y, 0, 0], halfway[u, y, 1, 0] = z
            for y in loop(height):
                zs: list[Complex] = [
                    (halfway[u, y, 0, 0], halfway[u, y, 1, 0]) for u in range(period // 2 + 1)
                ]
                zs[0] = zs[0][0] + (bias[c] if bias else 0), 0
                for x, (value, _) in enumerate(_padded_dft(zs, period, sign)[:width]):
                    tile[y, x, c] = value + (tile[y, x, c] if overlapping else 0)
        write_pooled(inside, maps, winners, n, layout.window)


@kernel
def _multiply(
    a: Array, b: Array, out: Array, frequencies: Any, rows: Any, depth: Any, *, transpose: bool
) -> None:
    """out = conj(a) @ b for each frequency, with `a` transposed or not."""

    def terms(a_row: Any, b_row: Any, ms: list[Any], cs: list[Any]) -> Iterator[Any]:
        for k in loop(depth):
            places = [(a_row + k, m) if transpose else (a_row + m, k) for m in ms]
            if transpose:  # going down columns, ask for the next frequency and the next tiles
                a.prefetch(a_row + k + depth, 0, ms[0])
                a.prefetch(a_row + k, 0, ms[0] + 2 * LANES)
            # The real part is a·(re, im) and the imaginary part a·(im, −re).
            if b.dtype == torch.int32:
                both = [b[b_row + k, 0, c] for c in cs]
                columns = [both + [(z << 16 | z >> 16) ^ -(2**31) for z in both]]
            else:
                re, im = ([b[b_row + k, part, c] for c in cs] for part in (0, 1))
                columns = [re + im, im + [-x for x in re]]
            for part, values in enumerate(columns):
                yield (a.spread(row, part, channel) for row, channel in places), values

    width = min(TILE_COLUMNS // 2, out.shape[2] // LANES)
    height = min(TILE // (2 * width), a.shape[2] if transpose else TILE)
    a_rows, b_rows, out_rows = (x.shape[0] // frequencies for x in (a, b, out))
    expect(a, a.shape[0], b.shape[1], a.shape[2])
    expect(out, out.shape[0], *b.shape[1:])
    expect_at_least(a.shape[2] if transpose else a_rows, rows, height)
    expect_at_least(a_rows if transpose else a.shape[2], depth)
    expect_at_least(b_rows, depth)
    expect_at_least(out_rows, rows, height)
    for f in share(frequencies):
        a_row, b_row, out_row = a_rows * f, b_rows * f, out_rows * f
        for m in loop(rows, height):
            first = clamp(m, 0, rows - height)  # the last tile overlaps the one before
            ms = [first + offset for offset in range(height)]
            for cs in runs(out.shape[2], width, LANES):
                sums = outer_sum([[0, 0] * len(cs)] * height, terms(a_row, b_row, ms, cs))
                for row, parts in zip(ms, sums, strict=True):
                    for c, re, im in zip(cs, parts, parts[len(cs) :], strict=False):
                        if out.dtype == torch.int32:
                            out[out_row + row, 0, c] = pair(re, im)
                        else:
                            out[out_row + row, 0, c], out[out_row + row, 1, c] = re, im


def _spectrum(tiling: Tiling, rows: int, channels: int, dtype: torch.dtype) -> Tensor:
    rows = max(rows, TILE // 2) | 1  # odd, so that frequencies fall into different cache sets
    parts, dtype = (1, torch.int32) if paired(dtype) else (2, torch.float32)
    padded = math.ceil(channels / LANES) * LANES
    return empty((tiling.frequencies * rows, parts, padded), dtype)


def _transform(
    maps: Tensor, layout: Layout, dtype: torch.dtype, winners: Tensor | None = None, sign: int = -1
) -> Tensor:
    spectrum = _spectrum(layout.tiling, len(maps) * layout.tiling.tiles, maps.shape[3], dtype)
    _analyse(maps.contiguous(), winners, spectrum, layout=layout, sign=sign)
    return spectrum


class FourierConv(torch.autograd.Function):
    """Takes the arguments of `DirectConv`, after a tiling.

    The output and both gradients all use the same product, conj(a) @ b. Each gets the conjugates
    that it needs by choosing the sign of its transforms.
    """

    @staticmethod
    def forward(ctx: Any, tiling: Tiling, x: Tensor, filters: Tensor, bias: Any, g: Any) -> Tensor:
        (channels, _, _, depth), (size, out_size, before, window, _) = filters.shape, g
        rows = len(x) * tiling.tiles
        height, width = (
            tiling.period if tiling.counts[axis] > 1 else before + x.shape[1 + axis]
            for axis in (0, 1)
        )
        x_layout = Layout(tiling, (x.shape[1], x.shape[2]), before, (height, width))
        filter_layout = Layout(Tiling(tiling.period), (size, size), 0, (size, size), is_filter=True)
        out_layout = Layout(tiling, out_size, 0, tiling.steps, window)
        if depth != x.shape[3]:  # the spectra are padded, so no kernel would notice
            raise ValueError(f"Filters for {depth} channels cannot take {x.shape[3]}.")
        x_spectrum = _transform(x, x_layout, x.dtype)
        weights = _transform(swap_channels(filters), filter_layout, x.dtype)
        product = _spectrum(tiling, rows, channels, x.dtype)
        _multiply(x_spectrum, weights, product, tiling.frequencies, rows, depth, transpose=False)
        out, winners = outputs(x, out_size, channels, window)
        _synthesise(product, bias, out, winners, layout=out_layout, sign=-1)
        ctx.save_for_backward(x_spectrum, filters, winners)
        ctx.layouts = x_layout, filter_layout, out_layout
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_spectrum, filters, winners = ctx.saved_tensors
        x_layout, filter_layout, out_layout = ctx.layouts
        tiling, (channels, _, _, depth) = x_layout.tiling, filters.shape
        rows, frequencies = len(grad) * tiling.tiles, tiling.frequencies
        grad = grad.contiguous()
        spectrum = _transform(grad, out_layout, grad.dtype, winners)
        x_grad = filter_grad = None
        if ctx.needs_input_grad[2]:
            product = _spectrum(tiling, channels, depth, grad.dtype)
            _multiply(spectrum, x_spectrum, product, frequencies, channels, rows, transpose=True)
            filter_grad = filters.new_empty(filters.shape)
            _synthesise(product, None, filter_grad, None, layout=filter_layout, sign=1)
        if ctx.needs_input_grad[1]:
            weights = _transform(filters, filter_layout, grad.dtype, sign=1)
            product = _spectrum(tiling, rows, depth, grad.dtype)
            _multiply(spectrum, weights, product, frequencies, rows, channels, transpose=False)
            x_grad, _ = outputs(grad, x_layout.size, depth, None)
            _synthesise(product, None, x_grad, None, layout=x_layout, sign=-1)
        bias_grad = channel_sums(grad) if ctx.needs_input_grad[3] else None
        return None, x_grad, filter_grad, bias_grad, None
