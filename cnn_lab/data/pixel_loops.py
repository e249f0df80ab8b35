"""Augmentation's compiled loops, over (image, row, 3 × column) uint8.

Each works a row at a time, so that every stage after the first finds it in cache.
"""

import numpy as np
from numba import njit, uint16, uint64

CUTOUT_GREY = 128


@njit(cache=True, nogil=True)
def transform(
    images: np.ndarray, windows: np.ndarray, colours: np.ndarray, holes: np.ndarray
) -> np.ndarray:
    """Resample each image through its window, recolour it and blank its hole."""
    result = np.empty_like(images)
    side = images.shape[1]
    between = np.empty(3 * side, np.uint8)
    for n in range(len(images)):
        above, below, down = _taps(windows[n, 0, 0], windows[n, 0, 1], side, 1)
        left, right, across = _taps(windows[n, 1, 0], windows[n, 1, 1], side, 3)
        whole_pixels = not (down.any() or across.any())
        for y in range(side):
            row = result[n, y]
            if whole_pixels:
                _pick(images[n, above[y]], left, row)
            else:
                _blend(images[n, above[y]], images[n, below[y]], down[y], between)
                _interpolate(between, left, right, across, row)
        if len(colours):
            _recolour(result[n].reshape(-1), colours[n, 0], colours[n, 1], colours[n, 2])
        result[n, holes[n, 0] : holes[n, 2], 3 * holes[n, 1] : 3 * holes[n, 3]] = CUTOUT_GREY
    return result


@njit(cache=True, nogil=True)
def mix(images: np.ndarray, blends: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Blend each image with the one before it, then copy that one's box over it."""
    result = np.empty_like(images)
    for n in range(len(images)):
        partner = images[n - 1]
        _blend(images[n].reshape(-1), partner.reshape(-1), blends[n], result[n].reshape(-1))
        start, stop = 3 * boxes[n, 1], 3 * boxes[n, 3]
        for y in range(boxes[n, 0], boxes[n, 2]):
            patch = partner[y, start:stop]
            _blend(patch, patch, uint16(0), result[n, y, start:stop])
    return result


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


# Unsigned indices spare Numba a test for negative ones on every access.
@njit(inline="always")
def _pick(source: np.ndarray, columns: np.ndarray, row: np.ndarray) -> None:
    for x in range(len(columns)):
        at = uint64(columns[x])
        for channel in range(3):
            row[uint64(3 * x + channel)] = source[at + uint64(channel)]


@njit(inline="always")
def _interpolate(
    source: np.ndarray, left: np.ndarray, right: np.ndarray, weights: np.ndarray, row: np.ndarray
) -> None:
    for x in range(len(left)):
        one, other, weight = uint64(left[x]), uint64(right[x]), weights[x]
        for channel in range(3):
            near, far = source[one + uint64(channel)], source[other + uint64(channel)]
            row[uint64(3 * x + channel)] = (near * (256 - weight) + far * weight + 128) >> 8


@njit(inline="always")
def _blend(one: np.ndarray, other: np.ndarray, weight: int, out: np.ndarray) -> None:
    rest = uint16(256 - weight)
    for i in range(len(out)):
        out[i] = uint16(one[i] * rest + other[i] * weight + uint16(128)) >> 8


@njit(inline="always")
def _recolour(values: np.ndarray, own: float, grey: float, offset: float) -> None:
    f = np.float32
    for pixel in range(len(values) // 3):
        red, green, blue = f(values[3 * pixel]), f(values[3 * pixel + 1]), f(values[3 * pixel + 2])
        base = grey * (f(0.299) * red + f(0.587) * green + f(0.114) * blue) + offset + f(0.5)
        values[3 * pixel] = min(max(np.int32(own * red + base), 0), 255)
        values[3 * pixel + 1] = min(max(np.int32(own * green + base), 0), 255)
        values[3 * pixel + 2] = min(max(np.int32(own * blue + base), 0), 255)
