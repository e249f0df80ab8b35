"""Tensors for the kernels to fill."""

import math
import platform
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

ALIGNMENT, MIN_BYTES = 64, 2**16
_GLIBC = platform.libc_ver()[0] == "glibc"  # on Windows, only torch's allocator keeps freed pages


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """As `torch.empty`, but from plain malloc, so that the heap stays smaller.

    Torch asks glibc for aligned blocks, and a freed one is too small for the next of its own size.
    """
    count = math.prod(shape)
    if count * dtype.itemsize < MIN_BYTES or not _GLIBC:
        return torch.empty(shape, dtype=dtype, device="cpu")
    block = np.empty(count * dtype.itemsize + ALIGNMENT, np.uint8)
    flat = torch.frombuffer(block, dtype=dtype, count=count, offset=-block.ctypes.data % ALIGNMENT)
    return flat.view(shape).detach()  # autograd would refuse in-place changes to a view


def empty_like(x: Tensor) -> Tensor:
    return empty(x.shape, x.dtype)
