"""Images as they come from NumPy and torch."""

from typing import Any

import numpy as np


def channels_last(image: Any) -> Any:
    """One image of a tensor, a batch or a Dataset. Its bands may come first, as torch has them."""
    array = image
    if hasattr(image, "requires_grad"):  # a tensor
        is_bf16 = str(image.dtype) == "torch.bfloat16"  # which NumPy lacks
        array = (image.float() if is_bf16 else image).numpy(force=True)
    if not isinstance(array, np.ndarray) or array.ndim != 3:
        return array
    comes_first = array.shape[2] > 4 and len(array) < min(array.shape[1:])
    return np.moveaxis(array, 0, 2) if comes_first else array
