"""A data set's images for the page, large enough to judge."""

from collections.abc import Sequence

from PIL import Image

from cnn_lab.data.dataset import Dataset
from cnn_lab.data.images import Decoded, Decoding, decode_many
from cnn_lab.settings.data import DataSettings
from cnn_lab.settings.size import Size

SIDE = 320


def photos(dataset: Dataset, data: DataSettings, rows: Sequence[int]) -> list[Image.Image]:
    """The part of each image that the network saw: from its file, and in its own proportions."""
    pictures = [Image.fromarray(dataset.pixels[row]) for row in rows]
    if dataset.root:
        size = Size(*(max(1, side * SIDE // max(dataset.size)) for side in dataset.size))
        files = [dataset.root / dataset.path(row) for row in rows]
        for place, image in enumerate(decode_many(files, Decoding.of(data, size))):
            if isinstance(image, Decoded):
                shape = (image.width, image.height) if data.resize == "stretch" else size.pillow
                scale = min(SIDE, max(image.width, image.height)) / max(shape)
                width, height = (max(1, round(scale * side)) for side in shape)
                pictures[place] = Image.fromarray(image.pixels).resize((width, height))
    for picture in pictures:
        picture.thumbnail((SIDE, SIDE))
    return pictures
