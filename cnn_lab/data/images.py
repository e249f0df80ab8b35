"""The one decoder: a file, a Pillow image or an array becomes upright uint8 RGB of one size."""

import errno
import hashlib
import io
import itertools
import os
import struct
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageOps, JpegImagePlugin, UnidentifiedImageError

from cnn_lab.settings.data import Resize
from cnn_lab.settings.size import Size
from cnn_lab.system.hardware import available_cores

Source = Path | str | Image.Image | np.ndarray
Identity = tuple[int, int, int]
"""An image's digest, width and height."""

MAX_PIXELS = 250_000_000
BACKGROUND = "white"
THUMBNAIL = Size(16, 16)
# Pillow knows more, among them EPS, which it would hand to Ghostscript.
_FORMATS = ("PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_LEAST_DRAFTED_SIDE = 256
# On smaller images, threads lose more to the interpreter's lock than they gain.
_LEAST_THREADED_PIXELS = 96**2


class UnreadableImage(Exception):
    """Its text is a short reason, to follow the file's name."""

    passing = False
    """True where the system, not the file, was at fault, so that another try may succeed."""


class Decoded(NamedTuple):
    pixels: np.ndarray
    digest: int
    """63 bits that copies of an image share, whatever their name and the size asked for."""
    width: int
    height: int
    thumbnail: np.ndarray | None = None
    """The whole image at `THUMBNAIL`, by which near copies are found."""


def decode(source: Source, size: Size | int, resize: Resize) -> np.ndarray:
    """The image as (height, width, 3) uint8. Raises `UnreadableImage`."""
    result = next(decode_many([source], Size.of(size), resize))
    if isinstance(result, UnreadableImage):
        raise result
    return result.pixels


def decode_many(
    sources: Iterable[Source], size: Size, resize: Resize, thumbnails: bool = False
) -> Iterator[Decoded | UnreadableImage]:
    """Decode on all cores, in order, holding a few dozen images for each core."""

    def attempt(source: Source) -> Decoded | UnreadableImage:
        try:
            return _fit(*_decode(source, size), size, resize, thumbnails)
        except Exception as error:  # a damaged file can make a decoder raise anything
            failure = UnreadableImage(_reason(error))
            from_system = getattr(error, "errno", None) not in (None, errno.ENOENT)
            failure.passing = from_system or isinstance(error, MemoryError)
            return failure

    def work(queue: Iterator[tuple[int, Source]]) -> dict[int, Decoded | UnreadableImage]:
        return {key: attempt(source) for key, source in queue}

    cores, waiting, small = available_cores(), iter(sources), False
    with ThreadPoolExecutor(cores) as pool:
        while chunk := list(itertools.islice(waiting, 64 * cores)):
            # A Pillow image loads lazily, so two threads must not share one.
            queue = iter({id(source): source for source in chunk}.items())
            # Filters belong to the process, so they are restored before the caller runs again.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module=r"PIL\.")
                parts = [work(queue)] if small else pool.map(work, [queue] * min(cores, len(chunk)))
                results = {key: result for part in parts for key, result in part.items()}
            read = sum(r.width * r.height for r in results.values() if isinstance(r, Decoded))
            small = read / len(results) + size.pixels / 4 < _LEAST_THREADED_PIXELS
            yield from (results[id(source)] for source in chunk)


def _decode(source: Source, size: Size) -> tuple[Image.Image, Identity | None]:
    if isinstance(source, np.ndarray):
        source = _from_array(source)
    if isinstance(source, Image.Image):
        _check_size(source.size)
        return _rgb(_upright(source.copy())), None
    if not isinstance(source, str | os.PathLike):
        raise UnreadableImage(f"a {type(source).__name__} is not a path, Pillow image or array")
    with open(source, "rb") as file:  # noqa: PTH123 - a Path costs a tenth of a small image
        if file.peek(3).startswith(b"\xff\xd8\xff"):
            return _decode_jpeg(file.read(), size)
        image = _open(file)
        _check_size(image.size)
        return _rgb(_upright(image)), None


def _decode_jpeg(content: bytes, size: Size) -> tuple[Image.Image, Identity | None]:
    # `Image.open` would refuse a phone's 200-megapixel photo, which drafts cheaply.
    image = JpegImagePlugin.JpegImageFile(stream := io.BytesIO(content))
    _check_size(image.size)
    image.decodermaxblock = len(content)  # one call, so threads trade the interpreter's lock less
    identity = None
    if min(image.size) >= _LEAST_DRAFTED_SIDE:
        # A draft's pixels depend on `size`, so what follows the metadata names this image.
        identity = _digest(stream.read(), image.size), *image.size
        image.draft("RGB", (max(size),) * 2)  # the image may still be turned
    return _rgb(_upright(image)), identity


def _open(file: BinaryIO) -> Image.Image:
    if not (start := file.read(8)):
        raise UnreadableImage("the file is empty")
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        if start[4:8] != b"ftyp":
            raise
    import pi_heif  # called directly: its Pillow plugin would change the caller's `Image.open`

    file.seek(0)
    heif = pi_heif.open_heif(file)
    _check_size(heif.size)
    return heif.to_pillow()


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    # In place, the pixels are turned before Pillow can fail to rewrite a camera's odd tags.
    with suppress(KeyError, SyntaxError, ValueError, TypeError, struct.error):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 and (array.ndim != 3 or array.shape[2] not in (3, 4)):
        raise UnreadableImage(f"an array must be height × width × 1, 3 or 4, not {array.shape}")
    return Image.fromarray(_eight_bits(array))


def _eight_bits(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        return (values >> 8).astype(np.uint8)
    low, high = values.min(), values.max()
    if not (low >= 0 and high <= 255):
        raise UnreadableImage(f"its values run from {low:g} to {high:g}, not within 0–1 or 0–255")
    scale = 255 if values.dtype.kind in "fb" and high <= 1 else 1
    return np.rint(values * scale).astype(np.uint8)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255
        values = np.asarray(image)
        if image.mode == "I" and values.min() >= 0 and 255 < values.max() < 2**16:
            values = values.astype(np.uint16)
        clear = image.info.get("transparency")
        image = Image.fromarray(_eight_bits(values))
        if clear is not None:
            image.putalpha(Image.fromarray(values != clear))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _fit(
    image: Image.Image, identity: Identity | None, size: Size, resize: Resize, thumbnail: bool
) -> Decoded:
    width, height = image.size
    aspect = size.width / size.height
    left, top = max(width - height * aspect, 0) / 2, max(height - width / aspect, 0) / 2
    box = (left, top, width - left, height - top) if resize == "crop" else None
    pixels = np.asarray(image.resize(size.pillow, Image.Resampling.BILINEAR, box))
    identity = identity or (_digest(image.tobytes(), image.size), width, height)
    if not thumbnail:
        return Decoded(pixels, *identity)
    small = image.resize(THUMBNAIL.pillow, Image.Resampling.BILINEAR, reducing_gap=2)
    return Decoded(pixels, *identity, np.frombuffer(small.tobytes(), np.uint8))


def _digest(content: bytes, size: tuple[int, int]) -> int:
    digest = hashlib.sha256(content)
    digest.update(repr(size).encode())
    return int.from_bytes(digest.digest()[:8]) >> 1


def _check_size(size: tuple[int, int]) -> None:
    if not 0 < size[0] * size[1] <= MAX_PIXELS:
        raise UnreadableImage(
            f"{size[0]}×{size[1]} is outside the limits of 1 pixel to {MAX_PIXELS // 10**6} million"
        )


def _reason(error: Exception) -> str:
    if isinstance(error, UnreadableImage):
        return str(error)
    if isinstance(error, UnidentifiedImageError):
        return "not an image in a known format"
    if isinstance(error, Image.DecompressionBombError):
        return str(error).partition(", could be")[0]
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    if "truncated" in str(error).lower():
        return "the file is cut off (truncated)"
    return f"damaged: {str(error).strip() or type(error).__name__}"
