"""Values of more than 8 bits: one range is measured for a set, and maps them all to bytes."""

import math
from collections.abc import Sequence

import numpy as np

from cnn_lab.data.images.formats import UnreadableImage

Range = tuple[float, float]
"""The values that become black and white."""

USUAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)
SAMPLED_VALUES = 2**16
ODD_PIXELS, ODD_IMAGES = 0.001, 0.05  # at each end
GRID = 16  # a measured range is widened to multiples of at most this share of itself


class NeedsRange(UnreadableImage):
    """Its values say nothing of which of them is white."""


def to_bytes(values: np.ndarray, scale: Range) -> np.ndarray:
    """Values outside the range are clipped, and NaN is black."""
    low, high = scale
    with np.errstate(over="ignore", invalid="ignore"):
        levels = np.subtract(values, low, dtype=np.result_type(values, np.float32))
        levels *= 255 / ((high - low) or 1)
    return np.rint(np.fmin(np.fmax(levels, 0, out=levels), 255, out=levels)).astype(np.uint8)


def extent(values: np.ndarray) -> Range:
    """Where one image's values lie, without a few hot pixels and without a fill for "no data"."""
    step = 1 + math.isqrt(values.size // SAMPLED_VALUES)
    sample = values[::step, ::step].astype(np.float64).ravel()
    if not len(sample := np.sort(sample[np.isfinite(sample)])):
        raise UnreadableImage("all its values are NaN or infinite")
    inner = sample[(sample > sample[0]) & (sample < sample[-1])]
    if len(inner) and (span := inner[-1] - inner[0]):
        sample = sample[(sample >= inner[0] - span) & (sample <= inner[-1] + span)]
    odd = min(math.ceil(ODD_PIXELS * len(sample)), (len(sample) - 1) // 2)
    return float(sample[odd]), float(sample[-1 - odd])


def measure(extents: Sequence[Range], among_bytes: bool) -> Range:
    """One range for images of these extents. `among_bytes` says that most others have 8 bits."""
    lows, highs = np.array(extents).T
    low = np.quantile(lows, ODD_IMAGES, method="nearest")
    high = np.quantile(highs, 1 - ODD_IMAGES, method="nearest")
    span = high - low
    low, high = lows[lows >= low - span].min(), highs[highs <= high + span].max()
    # Round ends stay the same when a few images are added, and so does the cache.
    white = next((white for white in USUAL_WHITES if 0 <= low <= high <= white), None)
    if white and (low == high or high - low >= white / (GRID if among_bytes else 2)):
        return 0, white
    step = 2.0 ** math.floor(math.log2((high - low or 1) / GRID))
    return math.floor(low / step) * step, (math.floor(high / step) + 1) * step


def usual_range(values: np.ndarray, white: int | None) -> Range:
    """For an image that comes without a set. It is refused where that would be a guess."""
    if white:
        return 0, white
    low, high, is_float = values.min(), values.max(), values.dtype.kind == "f"
    if low >= 0 and high <= 255 and not (is_float and 1 < high < 2):
        return (0, 1) if is_float and high <= 1 else (0, 255)
    if values.dtype == np.uint16 and high >= 2**12:
        return 0, 2**16 - 1
    raise NeedsRange(
        f"its values run from {low:g} to {high:g}, and the run has no data.range for them; "
        "scale them to 0–255"
    )


def by_own_values(values: np.ndarray) -> np.ndarray:
    """`data.range=per_image`, with which runs that store no range were trained."""
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        return (values >> 8).astype(np.uint8)
    low, high = values.min(), values.max()
    if not (low >= 0 and high <= 255):
        raise UnreadableImage(f"its values run from {low:g} to {high:g}, not within 0–1 or 0–255")
    return np.rint(values * (255 if values.dtype.kind == "f" and high <= 1 else 1)).astype(np.uint8)
