"""Frozen linear layers in 8-bit or 16-bit integers, or in floats, with the layer norm before them.

Each row of the input and of the weights gets a scale of its own, so no calibration is needed, and
a row's result does not depend on its batch. For 8 bits, both are first turned by the same Hadamard
matrix. That leaves their product as it is, and spreads an outlier over 128 channels.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cnn_lab.fast.kernels.bounds import expect
from cnn_lab.fast.kernels.compiler import kernel
from cnn_lab.fast.kernels.functions import ACTIVATIONS, inverse_root
from cnn_lab.fast.kernels.products import TILE, TILE_COLUMNS, transpose
from cnn_lab.fast.kernels.sigmoids import GATED, ROUNDER, at_least
from cnn_lab.fast.kernels.vectors import (
    AVX512,
    FLOATS,
    LANE_NUMBERS,
    LANES,
    WORDS,
    Array,
    Cell,
    Value,
    call,
    claim,
    clamp,
    loop,
    scratch,
    share,
    shuffle,
    typed,
    vector,
    where,
    words,
)

STRIP, HEIGHT = TILE_COLUMNS * LANES, TILE // TILE_COLUMNS  # of a tile of sums
CHUNK = 8 * HEIGHT  # the rows that pass a strip of weights while it is in cache
DEPTH_STEP, MAX_ROTATION = 64, 128
MAX_NORM = 32_000  # of a row in 16 bits: the product of two such rows cannot overflow
_HAS = torch.cpu.get_capabilities()
# A CPU that is held to AVX2 loses VNNI too.
VNNI = bool(
    _HAS.get("avx512_vnni") if AVX512 else _HAS.get("avx_vnni") and not _HAS.get("avx512_f")
)
SHORTS = vector("i16", 2 * LANES)
# Without VNNI, bytes' products are summed in 16 bits, for one vector of words at a time. For the
# input and for the weights, these limit a value, and the norm of the 16 values in such a sum.
SHORT_LIMITS = (127, 253), (64, 126)


def narrowest() -> int:
    """The bits in which this CPU multiplies fastest."""
    return 16 if AVX512 and not VNNI else 8


def _sums_in_shorts(bits: int) -> bool:
    return bits == 8 and not VNNI


def _across(x: Value, combine: Any) -> Value:
    """All lanes combined, in every lane."""
    for bit in range(LANES.bit_length() - 1):
        x = combine(x, shuffle(x, x, [lane ^ 1 << bit for lane in range(LANES)]))
    return x


def _rotate(xs: list[Value]) -> list[Value]:
    """The fast Walsh-Hadamard transform: within each vector, then between them."""
    for bit in range(LANES.bit_length() - 1):
        signs = where((LANE_NUMBERS & 1 << bit).equals(0), 1, -1)
        xs = [x * signs + shuffle(x, x, [lane ^ 1 << bit for lane in range(LANES)]) for x in xs]
    for _ in range(len(xs).bit_length() - 1):
        pairs = list(zip(xs[::2], xs[1::2], strict=True))
        xs = [a + b for a, b in pairs] + [a - b for a, b in pairs]
    return xs


def _rotation(depth: int, bits: int) -> int:
    return math.gcd(depth, MAX_ROTATION) if bits == 8 else 1


def _encode(row: Array, gain: Array, out: Array, bits: int, eps: Any, is_weight: bool) -> Value:
    """Write row·gain to `out`, and give the scale that restores it. `eps` asks for a layer norm."""
    (width,), (depth,), per_word = row.shape, gain.shape, 32 // bits
    line, total, squares = scratch(torch.float32, depth), Cell(), Cell()
    for c in loop(width, LANES):
        line[c] = x = row[c]
        if eps is not None:
            total.value, squares.value = total.value + x, squares.value + x * x
    for c in range(math.ceil(width / LANES) * LANES, depth, LANES):
        line[c] = 0
    mean: Any = 0
    scale = typed(1, FLOATS)
    if eps is not None:
        mean, square = (_across(s.value, Value.__add__) * (1 / width) for s in (total, squares))
        scale = inverse_root(at_least(square - mean * mean, 0) + eps)

    top, norm = SHORT_LIMITS[is_weight and not VNNI]
    size, block = Cell(), max(_rotation(depth, bits), DEPTH_STEP)
    for first in loop(depth, block):
        places = [first + c for c in range(0, block, LANES)]
        xs = [(line[c] - mean) * gain[c] for c in places]
        for c, x in zip(places, xs := _rotate(xs) if bits == 8 else xs, strict=True):
            (out if bits == 32 else line)[c] = x
        largest = [x * x for x in xs]
        if _sums_in_shorts(bits):
            both = zip(largest[::2], largest[1::2], strict=True)
            largest += [_across(a + b, Value.__add__) * (top / norm) ** 2 for a, b in both]
        while len(largest) > 1:  # by halves, so that the steps overlap
            a, b, *largest = largest
            largest.append(at_least(a, b) if bits == 8 else a + b)
        size.value = at_least(largest[0], size.value) if bits == 8 else largest[0] + size.value
    if bits == 32:
        return scale

    square = _across(size.value, at_least if bits == 8 else Value.__add__)
    factor = inverse_root(square + 1e-30) * (top if bits == 8 else MAX_NORM)
    # With half of their range added, the integers are positive, and can be summed into a word.
    half, ones = 2 ** (bits - 1), sum(1 << shift for shift in range(0, 32, bits))
    for c in loop(depth // per_word, LANES):
        xs = [line[c * per_word + j * LANES] * factor + (ROUNDER + half) for j in range(per_word)]
        word: Any = sum(x.to(WORDS) << bits * j for j, x in enumerate(xs))
        word -= int(np.float32(ROUNDER).view(np.int32)) * ones % 2**32
        out[c] = word ^ half * ones if is_weight or bits != 8 else word
    return scale * (1 / factor)


def _dot(total: Value, a: Value, b: Value, bits: int) -> Value:
    """total + the dot product within each word, or each half word. In 8 bits, `a` is unsigned."""
    if bits == 32:
        return total + a * b
    if _sums_in_shorts(bits):
        products = call(SHORTS, "llvm.x86.avx2.pmadd.ub.sw", *(x.to("<32 x i8>") for x in (a, b)))
        return (total.to(SHORTS) + products).to(WORDS)
    if bits == 8:
        return call(WORDS, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", total, a, b)
    name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
    return total + call(WORDS, name, a.to(SHORTS), b.to(SHORTS))


def _stretch(count: int, bits: int) -> int:
    """How many of a row's words go into one sum."""
    return LANES if _sums_in_shorts(bits) else count


def _word(bits: int) -> torch.dtype:
    return torch.float32 if bits == 32 else torch.int32


def _strips_shape(depth: int, units: int, bits: int) -> tuple[int, int, int]:
    """A strip has the words of its units' weights, and then the start of each sum."""
    count = depth * bits // 32
    return math.ceil(units / STRIP), count + count // _stretch(count, bits), STRIP


def _expect_packed(strips: Array, columns: Array, depth: int, units: int, bits: int) -> None:
    expect(strips, *(shape := _strips_shape(depth, units, bits)))
    expect(columns, 2, shape[0] * STRIP)


@kernel
def _pack(weight: Array, gain: Array, strips: Array, columns: Array, *, bits: int) -> None:
    """Fills the strips, and each column's scale. The weight has whole strips."""
    depth, units = _padded(weight.shape[1]), columns.shape[1]
    expect(weight, units, weight.shape[1])
    expect(gain, depth)
    _expect_packed(strips, columns, depth, units, bits)
    stretch = _stretch(count := depth * bits // 32, bits)
    rows = scratch(_word(bits), LANES, count)
    for group in share(units // LANES):
        first, scales = group * LANES, Cell()
        for i in loop(LANES):
            scale = _encode(weight.at(first + i), gain, rows.at(i), bits, None, is_weight=True)
            scales.value = where(LANE_NUMBERS.equals(words(i)), scale, scales.value)
        strip = first // STRIP
        for top in loop(count, stretch):
            offset = Cell(0, WORDS)  # what the 128 that makes a byte unsigned adds to a sum
            for k in loop(top + stretch, LANES, top):
                for j, word in enumerate(transpose([rows[i, k] for i in range(LANES)])):
                    strips[strip, k + j, first - strip * STRIP] = word
                    if bits == 8:
                        offset.value = _dot(offset.value, typed(0x80808080, WORDS), word, 8)
            lanes = SHORTS if _sums_in_shorts(bits) else WORDS
            start = Value(lanes, "zeroinitializer") - offset.value.to(lanes)
            strips[strip, top // stretch + count, first - strip * STRIP] = start.to(_kind(bits))
        columns[0, first] = scales.value * (1 / _rotation(depth, bits))


def _kind(bits: int) -> str:
    return FLOATS if bits == 32 else WORDS


def _multiply(rows: Array, strip: Array, out: Array, bits: int, fetch: Any) -> None:
    """A tile of sums, from encoded rows. `fetch` is called with the number of each word."""
    offsets, stretch = range(0, STRIP, LANES), _stretch(count := rows.shape[1], bits)
    if stretch < count:
        out.clear()
    for top in loop(count, stretch):
        starts = [strip[top // stretch + count, c] for c in offsets]
        sums = [[Cell(start, _kind(bits)) for start in starts] for _ in range(HEIGHT)]
        for k in loop(top + stretch, start=top):
            weights = [strip[k, c] for c in offsets]
            for i, cells in enumerate(sums):
                a = rows.spread(i, k)
                for cell, b in zip(cells, weights, strict=True):
                    cell.value = _dot(cell.value, a, b, bits)
            fetch(k)
        for i, cells in enumerate(sums):
            for c, cell in zip(offsets, cells, strict=True):
                total = cell.value
                if stretch < count:
                    total = _dot(out[i, c], total, typed(0x00010001, WORDS), 16)
                out[i, c] = total


def _layer(rows: Any, count: Any, packed: Any, units: int, bits: int, eps: Any) -> Any:
    """Yields each row's number and a column, with the outputs from there on, for `count` rows."""
    gain, strips, columns = packed
    expect(gain, depth := _padded(rows(0).shape[0]))
    _expect_packed(strips, columns, depth, units, bits)
    encoded = scratch(_word(bits), CHUNK, length := depth * bits // 32)
    scales, tile_sums = scratch(torch.float32, CHUNK, LANES), scratch(_word(bits), HEIGHT, STRIP)
    tiles = (count + (HEIGHT - 1)) // HEIGHT
    for m in loop(tiles * HEIGHT):
        scales[m, 0] = _encode(rows(m), gain, encoded.at(m), bits, eps, is_weight=False)
    for strip in loop(math.ceil(units / STRIP)):
        for tile in loop(tiles):

            def fetch(k: Any, strip: Any = strip, tile: Any = tile) -> None:
                """A chunk's tiles fetch the next strip between them."""
                strips.prefetch(strip + 1, 0, (tile * length + k) * (STRIP * HEIGHT // CHUNK))

            _multiply(encoded.moved(tile * HEIGHT), strips.at(strip), tile_sums, bits, fetch)
            for i in loop(HEIGHT):
                m = tile * HEIGHT + i
                for c in range(0, STRIP, LANES):
                    total, at = tile_sums[i, c], strip * STRIP + c
                    total = total if bits == 32 else total.to(FLOATS, "sitofp")
                    yield m, at, total * (columns[0, at] * scales[m, 0]) + columns[1, at]


@kernel
def _apply(
    x: Array, residual: Any, out: Array, *packed: Array, bits: int, eps: Any,
    hidden_units: int, activation: str | None,
) -> None:  # fmt: skip
    """One layer, or two with an activation between them."""
    (rows, _), units = x.shape, out.shape[1]
    expect(out, rows, units)
    expect(residual, rows, units)
    # Past the last row or vector, the last one is done again.
    for part in claim((rows + (CHUNK - 1)) // CHUNK):
        top = part * CHUNK
        count = clamp(rows - top, 0, CHUNK)

        def row(m: Any, top: Any = top) -> Value:
            return clamp(top + m, 0, rows - 1)

        source: Any = lambda m: x.at(row(m))  # noqa: E731
        if activation:
            hidden = scratch(torch.float32, CHUNK, math.ceil(hidden_units / STRIP) * STRIP)
            for m, c, value in _layer(source, count, packed[:3], hidden_units, bits, eps):
                exact = bits == 32 and ACTIVATIONS.get(activation)
                hidden[m, c] = exact(value)[0] if exact else GATED[activation](value, bits == 8)
            source, eps = replace(hidden, shape=(CHUNK, hidden_units)).at, None
        for m, c, value in _layer(source, count, packed[-3:], units, bits, eps):
            for _ in loop(clamp(units - c, 0, 1)) if units % STRIP else [0]:
                out[row(m), c] = value + (residual[row(m), c] if residual else 0)


def _padded(depth: int) -> int:
    return math.ceil(depth / DEPTH_STEP) * DEPTH_STEP


class Linear(NamedTuple):
    """`columns` holds each unit's scale and bias."""

    gain: Tensor
    strips: Tensor
    columns: Tensor
    units: int
    bits: int
    eps: float | None

    def __call__(
        self,
        x: Tensor,
        out: Tensor,
        residual: Tensor | None = None,
        activation: str | None = None,
        then: "Linear | None" = None,
    ) -> Tensor:
        """From rows to the rows of `out`, which must be another tensor than the inputs."""
        layers = *self[:3], *(then[:3] if then else ())
        options = {"bits": self.bits, "eps": self.eps, "hidden_units": self.units}
        _apply(x, residual, out, *layers, activation=activation, **options)
        return out


def pack(
    weight: Tensor,
    bias: Tensor | None,
    bits: int,
    norm: nn.LayerNorm | None = None,
    factors: Tensor | None = None,
) -> Linear:
    """`norm` comes before the layer, and `factors` multiply its outputs."""
    (units, width), depth = weight.shape, _padded(weight.shape[1])
    spare = -units % STRIP
    # Without these, the rotation would gather the channels' common mean into an outlier.
    signs = torch.from_numpy(np.random.default_rng(0).choice(np.array([-1, 1], "f"), depth))
    strips = weight.new_empty(_strips_shape(depth, units, bits), dtype=_word(bits))
    columns = weight.new_zeros(2, units + spare)
    whole = F.pad(weight, (0, 0, 0, spare)) if spare else weight.contiguous()
    _pack(whole, signs, strips, columns, bits=bits)
    gain = weight.new_ones(width) if norm is None or norm.weight is None else norm.weight
    if norm is not None and norm.bias is not None:
        columns[1, :units] += (weight * norm.bias).sum(1)  # a product's order depends on threads
    if bias is not None:
        columns[1, :units] += bias
    if factors is not None:
        columns[:, :units] *= factors
    eps = None if norm is None else norm.eps
    return Linear(F.pad(gain, (0, depth - width)) * signs, strips, columns, units, bits, eps)
