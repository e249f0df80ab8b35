"""What the network will see of the images: their range, their bands and their shape."""

import math
from collections.abc import Iterator

import numpy as np

from cnn_lab.data.dataset import Dataset
from cnn_lab.settings import Settings
from cnn_lab.settings.model import MAX_IMAGE_SIZE
from cnn_lab.settings.size import Size
from cnn_lab.system.text import command, counted, some

FAR = 2  # times as wide or as tall as the network's input
USUAL_MULTIPLE = 8  # of a side, so that three pools halve it evenly


def input_lines(settings: Settings, dataset: Dataset, usual_too: bool) -> Iterator[str]:
    """Without `usual_too`, only what sets this data apart from ordinary photos."""
    if usual_too or dataset.extents:
        yield _range_line(settings, dataset)
    if usual_too or settings.data.bands or dataset.bands.keys() - {1, 3}:
        yield _bands_line(settings, dataset)
    if usual_too or _distortion(dataset, dataset.size) > FAR:
        yield _shape_line(settings, dataset)


def _range_line(settings: Settings, dataset: Dataset) -> str:
    given, deep = settings.data.range, list(dataset.extents.values())
    if given == "per_image":
        return "Range: each image of more than 8 bits is scaled by itself (data.range=per_image)."
    if not (deep and given):
        return "Range: 8 bits, used as they are."
    low, high = given
    how = "measured on the training images" if dataset.measured_range else "data.range"
    line = (
        f"Range: {low:.8g} is black and {high:.8g} is white ({how}), "
        f"in {counted(len(deep), 'image')} of more than 8 bits."
    )
    outside = [row for row, (a, b) in dataset.extents.items() if b < low or a > high]
    if outside:
        names = some(map(dataset.path, outside))
        line += f" {len(outside):,} lie outside it and are blank ({names}). Widen data.range."
    return line


def _bands_line(settings: Settings, dataset: Dataset) -> str:
    counts = sorted(dataset.bands.items()) or [(3, len(dataset.rows))]
    found = ", ".join(f"{bands} in {counted(images, 'image')}" for bands, images in counts)
    if picked := settings.data.bands:
        return f"Bands or pages: {found}; the network sees {', '.join(map(str, picked))}."
    fourth = " The fourth is not transparency, and is left out; data.bands picks others."
    return f"Bands: {found}.{fourth * (4 in dataset.bands)}"


def _shape_line(settings: Settings, dataset: Dataset) -> str:
    size, resize = dataset.size, settings.data.resize
    factor = _distortion(dataset, size)
    loss = {
        "stretch": f"is stretched {factor:.1f} times along one side, and none is lost",
        "pad": f"fills {1 / factor:.0%} of it, and none is lost",
        "crop": f"loses {1 - 1 / factor:.0%} to the crop",
    }
    line = f"Shape: {size.height} high, {size.width} wide. With data.resize={resize}, a usual image"
    line += f" {loss[resize] if factor >= 1.005 else 'keeps its shape'}."
    better = _better_size(settings, dataset)
    if factor > FAR and _distortion(dataset, better) < FAR * 0.75:
        line += f" This suits them better: {command(f'model.image_size={better.typed}')}"
    return line


def _distortion(dataset: Dataset, size: Size) -> float:
    return math.exp(np.median(np.abs(np.log(dataset.aspects * size.height / size.width))))


def _better_size(settings: Settings, dataset: Dataset) -> Size:
    """As many pixels, in the shape of most images."""
    patch, aspect = settings.model.patch_side, float(np.median(dataset.aspects))
    multiple = patch if patch > 1 else USUAL_MULTIPLE
    height = math.sqrt(dataset.size.pixels / aspect)
    counts = (round(side / multiple) for side in (height, height * aspect))
    return Size(*(multiple * min(max(1, count), MAX_IMAGE_SIZE // multiple) for count in counts))
