"""Augmentation's compiled loops, over (image, row, 3 × column) uint8."""

from typing import Any

import numpy as np
from numba import njit, types, uint16, uint32
from numba.extending import intrinsic

CUTOUT_GREY = 128


@njit(cache=True, nogil=True)
def transform(
    images: np.ndarray, windows: np.ndarray, colours: np.ndarray, holes: np.ndarray
) -> np.ndarray:
    """Resample each image through its window, recolour it and blank its hole."""
    count, side, width = images.shape
    # Pixels move as four bytes, so each buffer has one to spare.
    result = np.empty(images.size + 1, np.uint8)[:-1].reshape(images.shape)
    spare = np.zeros((3, width + 1), np.uint8)
    line, near, far = spare[0], spare[1], spare[2]
    for n in range(count):
        above, below, down = _taps(windows[n, 0, 0], windows[n, 0, 1], side, 1)
        left, right, across = _taps(windows[n, 1, 0], windows[n, 1, 1], side, 3)
        whole_pixels, weights = not across.any(), np.repeat(across, 3)
        for y in range(side):
            row = result[n, y]
            _blend(images[n, above[y]], images[n, below[y]], down[y], line)
            if whole_pixels:
                _pick(line, left, row)
                continue
            _pick(line, left, near)
            _pick(line, right, far)
            for i in range(width):
                row[i] = _between(near[i], far[i], weights[i])
        if len(colours):
            _recolour(result[n].reshape(-1), colours[n, 0], colours[n, 1], colours[n, 2])
        result[n, holes[n, 0] : holes[n, 2], 3 * holes[n, 1] : 3 * holes[n, 3]] = CUTOUT_GREY
    return result


@njit(cache=True, nogil=True)
def mix(images: np.ndarray, blends: np.ndarray, boxes: np.ndarray) -> None:
    """In place, blend each image with the one before it, then copy that one's box over it."""
    last = images[-1].copy()
    for n in range(len(images) - 1, -1, -1):
        partner = images[n - 1] if n else last
        if blends[n]:
            own, other, weight = images[n].reshape(-1), partner.reshape(-1), blends[n]
            for i in range(len(own)):
                own[i] = _between(own[i], other[i], weight)
        start, stop = 3 * boxes[n, 1], 3 * boxes[n, 3]
        for y in range(boxes[n, 0], boxes[n, 2]):
            patch = partner[y, start:stop]
            _blend(patch, patch, uint16(0), images[n, y, start:stop])


@njit(inline="always")
def _taps(start: float, step: float, side: int, stride: int) -> tuple:
    """Each output position's two neighbours in the source, and the second's weight in 256ths."""
    first, second = np.empty(side, np.uint32), np.empty(side, np.uint32)
    weights = np.empty(side, np.uint16)
    last = side - 1
    for i in range(side):
        at = abs(start + i * step)
        if at > last:  # reflect, as often as it takes
            at = last - abs(at % max(2 * last, 1) - last) if last else 0.0
        low = int(at)
        first[i], second[i] = stride * low, stride * min(low + 1, last)
        weights[i] = int(256 * (at - low))
    return first, second, weights


@njit(inline="always")
def _pick(line: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    for x in range(len(offsets)):
        _store(out, 3 * x, _load(line, offsets[x]))  # type: ignore[call-arg]


@njit(inline="always")
def _blend(one: np.ndarray, other: np.ndarray, weight: Any, out: np.ndarray) -> None:
    for i in range(len(one)):
        out[i] = _between(one[i], other[i], weight)


@njit(inline="always")
def _between(one: int, other: int, weight: int) -> Any:
    return uint16(one * uint16(256 - weight) + other * weight + uint16(128)) >> 8


@njit(inline="always")
def _recolour(values: np.ndarray, own: float, grey: float, offset: float) -> None:
    f = np.float32
    for pixel in range(len(values) // 3):
        red, green, blue = f(values[3 * pixel]), f(values[3 * pixel + 1]), f(values[3 * pixel + 2])
        base = grey * (f(0.299) * red + f(0.587) * green + f(0.114) * blue) + offset + f(0.5)
        values[3 * pixel] = min(max(np.int32(own * red + base), 0), 255)
        values[3 * pixel + 1] = min(max(np.int32(own * green + base), 0), 255)
        values[3 * pixel + 2] = min(max(np.int32(own * blue + base), 0), 255)


def _pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    start = context.make_array(signature.args[0])(context, builder, values[0]).data
    word = context.get_value_type(types.CPointer(uint32))
    return builder.bitcast(builder.gep(start, [values[1]]), word)


@intrinsic
def _load(_: Any, array: Any, index: Any) -> Any:
    """Four bytes at any index: a pixel in one instruction, where indexing would take three."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, values), align=1)

    return uint32(array, types.intp), build


@intrinsic
def _store(_: Any, array: Any, index: Any, pixel: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _pointer(context, builder, signature, values), align=1)

    return types.void(array, types.intp, uint32), build
