"""Images as they come from NumPy and torch."""

from typing import Any

import numpy as np


def channels_last(image: Any) -> Any:
    """One image of a tensor, a batch or a Dataset. Its bands may come first, as torch has them."""
    array = image
    if hasattr(image, "requires_grad"):  # a tensor; NumPy has no bf16
        array = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if not isinstance(array, np.ndarray) or array.ndim != 3:
        return array
    comes_first = array.shape[2] > 4 and len(array) < min(array.shape[1:])
    return np.moveaxis(array, 0, 2) if comes_first else array
