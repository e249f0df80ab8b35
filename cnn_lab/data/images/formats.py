"""Open a file with the library that reads all of it: Pillow drops bands, pages and low bits."""

import hashlib
import io
import logging
import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageOps, JpegImagePlugin, UnidentifiedImageError

Source = Path | str | Image.Image | np.ndarray

MAX_PIXELS = 250_000_000
MAX_VALUES = 4 * MAX_PIXELS
ORIENTATION = 0x0112
# Pillow knows more, among them EPS, which it would hand to Ghostscript.
_FORMATS = ("PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DEEP_COLOUR_PNGS = (b"\x10\x02", b"\x10\x04", b"\x10\x06")  # the header's depth and colour type
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_LEAST_DRAFTED_SIDE = 256


class UnreadableImage(Exception):
    """Its text is a short reason, to follow the file's name."""

    passing = False
    """True where the system, not the file, was at fault, so that another try may succeed."""


class Raw(NamedTuple):
    """An image's values as they are stored."""

    values: np.ndarray
    """(height, width, bands), or with several pages (page, height, width, bands)."""
    white: int | None = None
    """The largest value of its bit depth, where the file states one."""
    scientific: bool = True
    """Whether it is a TIFF or an array, whose last band may as well be a measurement as alpha."""
    orientation: int = 1


class Opened(NamedTuple):
    image: Image.Image | Raw
    identity: tuple[int, int, int] | None = None
    """The digest, width and height of a JPEG that was decoded at a reduced scale."""


@contextmanager
def own_limits() -> Iterator[None]:
    """Pillow would refuse a phone's 200-megapixel photo, and warn of odd tags. Both are global."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2  # it allows twice this
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.|tifffile")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def open_image(source: Source, side: int, pillow_only: bool, picking: bool) -> Opened:
    """A JPEG may be reduced, down to `side`. With `picking`, a TIFF always gives its bands."""
    if isinstance(source, np.ndarray):
        return Opened(_from_array(source))
    if isinstance(source, Image.Image):
        _check_size(source.size)
        return Opened(_upright(source.copy()))
    if not isinstance(source, str | os.PathLike):
        raise UnreadableImage(f"a {type(source).__name__} is not a path, Pillow image or array")
    with open(source, "rb") as file:  # noqa: PTH123 - a Path costs a tenth of a small image
        start = file.peek(26)
        if start.startswith(b"\xff\xd8\xff"):
            return _jpeg(file.read(), side)
        if not pillow_only and start.startswith(_TIFF_STARTS) and (raw := _tiff(file, picking)):
            return Opened(raw)
        image = _with_pillow(file)
        _check_size(image.size)
        if not pillow_only and image.format == "PNG" and start[24:26] in _DEEP_COLOUR_PNGS:
            return Opened(_deep_png(file, image))
        if not pillow_only and image.format == "PPM" and image.mode == "I":
            return Opened(_deep_pgm(image))
        return Opened(_upright(image))


def _from_array(array: np.ndarray) -> Raw:
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif":
        raise UnreadableImage(
            f"an array must be numbers of height × width × bands, not {array.dtype} {array.shape}"
        )
    _check_size(array.shape[1::-1])
    return Raw(np.atleast_3d(array))


def _jpeg(content: bytes, side: int) -> Opened:
    image = JpegImagePlugin.JpegImageFile(stream := io.BytesIO(content))
    _check_size(size := image.size)
    image.decodermaxblock = len(content)  # one call, so threads trade the interpreter's lock less
    if min(size) < _LEAST_DRAFTED_SIDE:
        return Opened(_upright(image))
    # A draft's pixels depend on `side`, so what follows the metadata names this image.
    name = digest(stream.read(), size)
    image.draft("RGB", (side, side))  # the image may still be turned
    drafted = image.size
    on_its_side = _upright(image).size != drafted
    return Opened(image, (name, *(size[::-1] if on_its_side else size)))


def _tiff(file: BinaryIO, picking: bool) -> Raw | None:
    """None for an ordinary picture, which Pillow reads."""
    import tifffile

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it remarks on harmless tags
    with tifffile.TiffFile(file, name="image") as tiff:
        if not tiff.pages:
            raise UnreadableImage("the file is cut off (truncated)")
        first: Any = tiff.pages.first
        # The smaller pages of a pyramid, and a thumbnail, show the first page again.
        pages: list[Any] = [p for p in tiff.pages if _is_page(p, first)]
        plain = first.bitspersample <= 8 and first.samplesperpixel in (1, 3) and len(pages) == 1
        measured = first.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
        if len(pages) == 1 and (not measured or (plain and not picking)):
            return None
        _check_size((first.imagewidth, first.imagelength))
        if len(pages) * first.size > MAX_VALUES:
            raise UnreadableImage(f"it has more than the limit of {MAX_VALUES:,} values")
        if any(page.shape != first.shape for page in pages):
            raise UnreadableImage(f"its {len(pages)} pages differ in size; save each by itself")
        values = np.stack([_page_values(page) for page in pages])
        white = 2**first.bitspersample - 1 if values.dtype.kind == "u" else None
        if first.photometric == _WHITE_IS_ZERO:
            values = ~values if values.dtype.kind in "bi" else (white or 1) - values
        if "GDAL_NODATA" in first.tags and values.dtype.itemsize > 1:
            values = np.where(values == first.nodata, np.float32("nan"), values)
        orientation = first.tags.valueof(ORIENTATION, 1)
        return Raw(values if len(pages) > 1 else values[0], white, orientation=int(orientation))


def _is_page(page: Any, first: Any) -> bool:
    is_copy = page.is_reduced or page.is_mask or 2 * page.imagewidth <= first.imagewidth
    return page.index == 0 or not is_copy


def _page_values(page: Any) -> np.ndarray:
    places = [page.axes.index(axis) for axis in "YX"]
    values = np.moveaxis(page.asarray(maxworkers=1), places, (0, 1))
    return values.reshape(*values.shape[:2], -1)


def _deep_png(file: BinaryIO, image: Image.Image) -> Raw:
    import imagecodecs

    logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # it remarks on interlacing
    orientation = image.getexif().get(ORIENTATION, 1) if "exif" in image.info else 1
    file.seek(0)
    return Raw(imagecodecs.png_decode(file.read()), 2**16 - 1, False, orientation)


def _deep_pgm(image: Any) -> Raw:
    """Pillow stretches the file's own maximum to 16 bits, which this undoes."""
    (tile,) = image.tile
    white = 2**16 - 1 if tile.codec_name == "raw" else tile.args[-1]
    values = np.rint(np.asarray(image) * (white / (2**16 - 1))).astype(np.uint16)
    return Raw(values[..., None], white, False)


def _with_pillow(file: BinaryIO) -> Image.Image:
    file.seek(0)
    if not (start := file.read(8)):
        raise UnreadableImage("the file is empty")
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        if start[4:8] != b"ftyp":
            raise
    import pillow_heif  # called directly: its Pillow plugin would change the caller's `Image.open`

    file.seek(0)
    heif = pillow_heif.open_heif(file)
    _check_size(heif.size)
    return heif.to_pillow()


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    # In place, the pixels are turned before Pillow can fail to rewrite a camera's odd tags.
    with suppress(KeyError, SyntaxError, ValueError, TypeError, struct.error):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def turned(image: Image.Image, orientation: int) -> Image.Image:
    if orientation != 1:
        image.getexif()[ORIENTATION] = orientation
    return _upright(image)


def digest(content: Any, size: Sequence[int]) -> int:
    hashed = hashlib.sha256(content)
    hashed.update(repr(size).encode())
    return int.from_bytes(hashed.digest()[:8]) >> 1


def _check_size(size: Sequence[int]) -> None:
    if not 0 < size[0] * size[1] <= MAX_PIXELS:
        raise UnreadableImage(
            f"{size[0]}×{size[1]} is outside the limits of 1 pixel to {MAX_PIXELS // 10**6} million"
        )
