"""The pixel work of `data.augment`, on rows of bytes. A word holds one pixel's three colours."""

from typing import Any

import torch
from torch import Tensor

from cnn_lab.data.augment import CUTOUT_GREY, LUMA, Draws, mixed_labels
from cnn_lab.fast.kernels.bounds import expect
from cnn_lab.fast.kernels.compiler import kernel
from cnn_lab.fast.kernels.vectors import (
    FLOATS,
    LANE_NUMBERS,
    LANES,
    WORDS,
    Array,
    Value,
    clamp,
    emit,
    loop,
    scratch,
    share,
    shuffle,
    typed,
    vector,
    where,
    words,
)

_EVEN_BYTES = 0x00FF00FF


def _blend(one: Value, other: Value, weight: Value) -> Value:
    """Blend the first and third byte of each word. `weight` is the other's share, in 256ths."""
    return (one * (256 - weight) + other * weight + 0x00800080) >> 8 & _EVEN_BYTES


def _blend_pixels(one: Value, other: Value, weight: Value) -> Value:
    red_and_blue = _blend(one & _EVEN_BYTES, other & _EVEN_BYTES, weight)
    return red_and_blue | _blend(one >> 8 & 255, other >> 8 & 255, weight) << 8


def _bytes(row: Array, x: Any) -> Value:
    return row.load(x).to(WORDS, "zext")


def _times(a: Value, b: Any) -> Value:
    """A product that is rounded before it is added to anything, as torch's is."""
    return emit(FLOATS, f"fmul {a}, {typed(b, FLOATS).name}")


def _recolour(pixels: Value, colours: Array) -> Value:
    values = [(pixels >> shift & 255).to(FLOATS, "sitofp") for shift in (0, 8, 16)]
    shares = [_times(value, share) for value, share in zip(values, LUMA, strict=True)]
    base = _times(shares[0] + shares[1] + shares[2], colours.spread(1)) + colours.spread(2) + 0.5
    levels = [(_times(value, colours.spread(0)) + base).to(WORDS, "fptosi") for value in values]
    red, green, blue = (where(x < 0, 0, where(x > 255, 255, x, WORDS), WORDS) for x in levels)
    return red | green << 8 | blue << 16


def _in_box(box: Array, y: Any, x: Any, scale: int) -> Value:
    """Which lanes from column `x` on are in the box, where a pixel takes `scale` lanes."""
    row, columns = words(y), words(x) + LANE_NUMBERS
    top, left, bottom, right = (box.spread(edge) for edge in range(4))
    down = row.not_below(top) & (row < bottom)
    return down & columns.not_below(left * scale) & (columns < right * scale)


def _store_pixels(row: Array, x: Any, pixels: Value) -> None:
    four = pixels.to(vector("i8", 4 * LANES))
    three = shuffle(four, four, [byte for byte in range(4 * LANES) if byte % 4 < 3])
    emit("void", f"store {three}, {row.at(3 * x).pointer}, align 1")


@kernel
def _transform(
    images: Array, ys: Array, xs: Array, colours: Any, holes: Array, out: Array, *, whole: bool
) -> None:
    """With `whole`, every position is a whole pixel, so nothing needs blending."""
    batch, height, width = images.shape[0], ys.shape[1], xs.shape[1]
    for table, columns in ((ys, height), (xs, width), (colours, 3), (holes, 4)):
        expect(table, batch, columns)
    expect(images, batch, height, 3 * width)
    expect(out, *images.shape)
    source, result = (scratch(torch.uint8, 4 * LANES * (width // LANES + 1)) for _ in range(2))
    for n in share(images.shape[0]):
        for y in loop(height):
            row = ys.number(n, y) >> 8
            above, below = images.at(n, row), images.at(n, clamp(row + 1, 0, height - 1))
            down = ys.spread(n, y) & 255
            for x in loop(3 * width, LANES):
                values = _bytes(above, x)
                source[x] = values if whole else _blend(values, _bytes(below, x), down)
            for x in loop(width, LANES):
                offsets = (xs[n, x] >> 8) * 3
                pixels = source.gather(offsets)
                if not whole:
                    pixels = _blend_pixels(pixels, source.gather(offsets + 3), xs[n, x] & 255)
                if colours:
                    pixels = _recolour(pixels, colours.at(n))
                blank = _in_box(holes.at(n), y, x, 1)
                _store_pixels(result, x, where(blank, CUTOUT_GREY * 0x010101, pixels, WORDS))
            for x in loop(3 * width, LANES):
                out[n, y, x] = _bytes(result, x)


@kernel
def _mix(images: Array, partners: Array, blends: Array, boxes: Array, out: Array) -> None:
    for table, columns in ((partners, 1), (blends, 1), (boxes, 4)):
        expect(table, images.shape[0], columns)
    expect(out, *images.shape)
    for n in share(images.shape[0]):
        partner = images.at(partners.number(n, 0))
        for y in loop(images.shape[1]):
            for x in loop(images.shape[2], LANES):
                weight = where(_in_box(boxes.at(n), y, x, 3), 256, blends.spread(n, 0), WORDS)
                out[n, y, x] = _blend(_bytes(images.at(n, y), x), _bytes(partner.at(y), x), weight)


@torch.no_grad()
def augment(images: Tensor, labels: Tensor, draws: Draws, classes: int) -> tuple[Tensor, Tensor]:
    rows, (ys, xs, colours, holes, mixing) = images.contiguous().flatten(2), draws
    whole = not ((ys.numpy() & 255).any() or (xs.numpy() & 255).any())
    _transform(rows, ys, xs, colours, holes, out := torch.empty_like(rows), whole=whole)
    if mixing:
        partners = torch.arange(len(rows), dtype=torch.int32).roll(1)[:, None]
        unmixed, out = out, torch.empty_like(out)
        _mix(unmixed, partners, mixing.blends[:, None], mixing.boxes, out)
    return out.view(images.shape), mixed_labels(labels, mixing, classes)
