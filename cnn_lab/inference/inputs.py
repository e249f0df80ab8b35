"""Whatever `predict` is given, as single images."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from cnn_lab.data.images import Source
from cnn_lab.data.images.arrays import channels_last
from cnn_lab.data.scan import find_images
from cnn_lab.system.errors import UserError
from cnn_lab.system.storage import expand_home


def single_images(given: Any, has_bands: bool) -> Iterator[Source]:
    """A folder with no image stands for itself, so that it is reported."""
    if isinstance(given, str | os.PathLike):
        path = expand_home(given)
        yield from (os.path.isdir(path) and list(find_images(path))) or [path]  # noqa: PTH112
    elif isinstance(given, Image.Image):
        yield given
    elif isinstance(given, Tensor) or (
        isinstance(given, np.ndarray) and given.dtype.kind not in "OSU"  # not a column of paths
    ):
        yield from _from_array(given, has_bands)
    elif isinstance(given, Iterable) and not isinstance(given, bytes):
        for item in given:
            yield from single_images(item, has_bands)
    else:
        raise UserError(
            f"Cannot predict from {type(given).__name__}. Give paths, Pillow images or arrays."
        )


def _from_array(array: Tensor | np.ndarray, has_bands: bool) -> Iterator[Source]:
    is_grey_batch = array.ndim == 3 and array.shape[2] > 4 and len(array) not in (3, 4)
    if array.ndim > 3 or (is_grey_batch and not has_bands):
        yield from map(channels_last, array)
    else:  # in NumPy, three planes may be colours or grey images, so the decoder refuses them
        yield channels_last(array) if isinstance(array, Tensor) else array
