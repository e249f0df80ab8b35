"""Open, scale and resize images, on all cores."""

import errno
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from cnn_lab.data.images import scale
from cnn_lab.data.images.formats import Raw, Source, UnreadableImage, digest, open_image, own_limits
from cnn_lab.data.images.pixels import as_raw, choose, picture, rgb
from cnn_lab.data.images.scale import Range
from cnn_lab.settings.data import DataSettings, Resize
from cnn_lab.settings.size import Size
from cnn_lab.system.hardware import available_cores

THUMBNAIL = Size(16, 16)
PADDING = "black"
# On smaller images, threads lose more to the interpreter's lock than they gain.
_LEAST_THREADED_PIXELS = 96**2


class Decoding(NamedTuple):
    """All that decides an image's pixels."""

    size: Size
    resize: Resize = "stretch"
    range: Range | Literal["per_image", "unknown"] | None = None
    """`unknown` serves to measure a set, and gives deep images pixels of no further use."""
    bands: tuple[int, ...] | None = None

    @classmethod
    def of(cls, data: DataSettings, size: Size) -> "Decoding":
        return cls(size, data.resize, data.range, data.bands)


class Decoded(NamedTuple):
    pixels: np.ndarray
    digest: int
    """63 bits that copies of an image share, whatever their name and the size asked for."""
    width: int
    height: int
    bands: int
    extent: Range | None
    """Where its values lie, if it has more than 8 bits."""
    thumbnail: np.ndarray | None
    """The whole image at `THUMBNAIL`, by which near copies are found."""


def decode(
    source: Source,
    size: int | Sequence[int],
    resize: Resize = "stretch",
    range: Range | Literal["per_image"] | None = None,
    bands: Sequence[int] | None = None,
) -> np.ndarray:
    """The image as (height, width, 3) uint8. Raises `UnreadableImage`."""
    decoding = Decoding(Size.of(size), resize, range, tuple(bands) if bands else None)
    result = next(decode_many([source], decoding))
    if isinstance(result, UnreadableImage):
        raise result
    return result.pixels


def decode_many(
    sources: Iterable[Source], decoding: Decoding, thumbnails: bool = False
) -> Iterator[Decoded | UnreadableImage]:
    """Decode in order, holding a few dozen images for each core."""

    def attempt(source: Source) -> Decoded | UnreadableImage:
        try:
            return _decode(source, decoding, thumbnails)
        except Exception as error:  # a damaged file can make a decoder raise anything
            return _failure(error)

    def work(queue: Iterator[tuple[int, Source]]) -> dict[int, Decoded | UnreadableImage]:
        return {key: attempt(source) for key, source in queue}

    cores, waiting, small = available_cores(), iter(sources), False
    with ThreadPoolExecutor(cores) as pool:
        while chunk := list(itertools.islice(waiting, 64 * cores)):
            # A Pillow image loads lazily, so two threads must not share one.
            queue = iter({id(source): source for source in chunk}.items())
            with own_limits():  # they end before the caller runs again
                parts = [work(queue)] if small else pool.map(work, [queue] * min(cores, len(chunk)))
                results = {key: result for part in parts for key, result in part.items()}
            read = sum(r.width * r.height for r in results.values() if isinstance(r, Decoded))
            small = read / len(results) + decoding.size.pixels / 4 < _LEAST_THREADED_PIXELS
            yield from (results[id(source)] for source in chunk)


def _decode(source: Source, decoding: Decoding, thumbnail: bool) -> Decoded:
    judging = decoding.range != "per_image"
    opened, identity = open_image(source, max(decoding.size), not judging, bool(decoding.bands))
    opened = opened if isinstance(opened, Raw) else as_raw(opened, judging)
    if isinstance(opened, Raw):
        image, outline, count, extent = _from_raw(opened, decoding)
        if extent or decoding.bands:  # its name must not depend on the range or on the bands
            values = np.ascontiguousarray(opened.values)
            identity = digest(values.data, values.shape), *image.size
    else:
        count, extent = 1 if opened.mode in ("1", "L", "LA") else 3, None
        image = outline = rgb(opened)
    identity = identity or (digest(image.tobytes(), image.size), *image.size)
    small = _thumbnail(outline) if thumbnail else None
    return Decoded(np.asarray(_resized(image, decoding)), *identity, count, extent, small)


def _from_raw(raw: Raw, decoding: Decoding) -> tuple[Image.Image, Image.Image, int, Range | None]:
    """The image, the same by its own extent, its number of bands, and that extent."""
    given = decoding.range
    colours, alpha, count = choose(raw, decoding.bands, judging=given != "per_image")
    if colours.dtype == np.uint8 or given == "per_image":
        levels = colours if colours.dtype == np.uint8 else scale.by_own_values(colours)
        return (image := picture(levels, alpha, raw.orientation)), image, count, None
    extent = scale.extent(colours)
    outline = picture(scale.to_bytes(colours, extent), alpha, raw.orientation)
    if given == "unknown":
        return outline, outline, count, extent
    levels = scale.to_bytes(colours, given or scale.usual_range(colours, raw.white))
    return picture(levels, alpha, raw.orientation), outline, count, extent


def _resized(image: Image.Image, decoding: Decoding) -> Image.Image:
    size, smooth, (width, height) = decoding.size, Image.Resampling.BILINEAR, image.size
    if decoding.resize == "pad":
        factor = min(size.width / width, size.height / height)
        image = image.resize(
            (max(1, round(width * factor)), max(1, round(height * factor))), smooth
        )
        return ImageOps.pad(image, size.pillow, smooth, PADDING)
    aspect = size.width / size.height
    left, top = max(width - height * aspect, 0) / 2, max(height - width / aspect, 0) / 2
    box = (left, top, width - left, height - top) if decoding.resize == "crop" else None
    return image.resize(size.pillow, smooth, box)


def _thumbnail(image: Image.Image) -> np.ndarray:
    small = image.resize(THUMBNAIL.pillow, Image.Resampling.BILINEAR, reducing_gap=2)
    return np.frombuffer(small.tobytes(), np.uint8)


def _failure(error: Exception) -> UnreadableImage:
    if isinstance(error, UnreadableImage):
        return error.with_traceback(None)  # which would keep the image alive
    failure = UnreadableImage(_reason(error))
    from_system = getattr(error, "errno", None) not in (None, errno.ENOENT)
    failure.passing = from_system or isinstance(error, MemoryError)
    return failure


def _reason(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "not an image in a known format"
    if isinstance(error, Image.DecompressionBombError):
        return str(error).partition(", could be")[0]
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    if "truncated" in str(error).lower():
        return "the file is cut off (truncated)"
    return f"damaged: {str(error).strip() or type(error).__name__}"
