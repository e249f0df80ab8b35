"""The one decoder: a file, a Pillow image or an array becomes upright uint8 RGB of one size."""

from cnn_lab.data.images.decoder import (
    PADDING,
    THUMBNAIL,
    Decoded,
    Decoding,
    decode,
    decode_many,
)
from cnn_lab.data.images.formats import Source, UnreadableImage
from cnn_lab.data.images.pixels import BACKGROUND

__all__ = [
    "BACKGROUND",
    "PADDING",
    "THUMBNAIL",
    "Decoded",
    "Decoding",
    "Source",
    "UnreadableImage",
    "decode",
    "decode_many",
]
