"""From an image's bands and pages to the three colours that a network takes."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from cnn_lab.data.images.formats import Raw, UnreadableImage, turned

BACKGROUND = "white"
# Transparency is mostly all or nothing, and a measurement such as infrared seldom is.
LEAST_EXTREMES, LEAST_EXTREMES_IF_SCIENTIFIC = 0.02, 0.5


class NeedsBands(UnreadableImage):
    """It has more bands or pages than a network takes, and only the user can choose."""


class Bands(NamedTuple):
    colours: np.ndarray
    """(height, width, 1 to 3), as they are stored."""
    alpha: np.ndarray | None
    available: int
    """How many bands or pages there were to choose from."""


def as_raw(image: Image.Image, judging: bool) -> Image.Image | Raw:
    """Its values, where Pillow would clip them or, if `judging`, might composite a measurement."""
    if image.mode.startswith(("I", "F")):
        values, white = np.asarray(image)[..., None], 2**16 - 1 if "16" in image.mode else None
        if not judging and image.mode == "I" and values.min() >= 0 and 255 < values.max() < 2**16:
            values = values.astype(np.uint16)
        if (clear := image.info.get("transparency")) is not None:
            values = np.dstack([values, (values != clear) * np.uint16(2**16 - 1)])
        return Raw(values, white, scientific=False)
    if judging and image.mode == "RGBA":
        *counts, opaque = image.getchannel("A").histogram()
        if counts[0] + opaque < LEAST_EXTREMES * (sum(counts) + opaque):
            return Raw(np.asarray(image), 255, scientific=False)
    return image


def choose(raw: Raw, picked: tuple[int, ...] | None, judging: bool) -> Bands:
    values = raw.values.astype(np.uint8) * 255 if raw.values.dtype == bool else raw.values
    count, noun = (len(values), "pages") if values.ndim == 4 else (values.shape[2], "bands")
    if picked and raw.scientific:
        if max(picked) > count:
            raise NeedsBands(f"data.bands asks for number {max(picked)}, and it has {count} {noun}")
        places = [number - 1 for number in picked]
        if values.ndim == 3:
            return Bands(values[..., places], None, count)
        if len(places) == 1:
            page = choose(raw._replace(values=values[places[0]]), None, judging)
            return page._replace(available=count)
        greys = values[places, ..., :3].mean(3).astype(values.dtype)
        return Bands(np.moveaxis(greys, 0, 2), None, count)
    if values.ndim == 4 or count > 4:
        turn = ", or move the bands last" if values.ndim == 3 and len(values) <= 4 else ""
        raise NeedsBands(f"it has {count} {noun}; pick up to three with data.bands{turn}")
    if count in (2, 4):
        last = values[..., -1]
        opaque = raw.white or (255 if last.dtype.kind != "f" or last.max() > 1 else 1)
        if not judging or _is_transparency(last, opaque, raw.scientific):
            return Bands(values[..., :-1], np.rint(last / opaque * 255).astype(np.uint8), count - 1)
    return Bands(values[..., :3], None, count)


def _is_transparency(band: np.ndarray, opaque: float, scientific: bool) -> bool:
    solid, clear = (band == opaque).mean(), (band == 0).mean()
    if scientific:
        return solid > 0 and solid + clear >= LEAST_EXTREMES_IF_SCIENTIFIC and band.max() == opaque
    return solid + clear >= LEAST_EXTREMES or band.min() == band.max()


def picture(levels: np.ndarray, alpha: np.ndarray | None, orientation: int) -> Image.Image:
    """From one to three bands of bytes. One is grey, and two are red and green."""
    if levels.shape[2] == 2:
        levels = np.dstack([levels, np.zeros_like(levels[..., 0])])
    image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    if alpha is not None:
        image.putalpha(Image.fromarray(alpha))
    return rgb(turned(image, orientation))


def rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
