"""Tensors for the kernels to fill."""

import ctypes
import math
import platform
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

ALIGNMENT, MIN_BYTES = 64, 2**16
_GLIBC = platform.libc_ver()[0] == "glibc"  # on Windows, only torch's allocator keeps freed pages


class _Scratch(threading.local):
    block: Tensor
    size = address = 0


_scratch = _Scratch()


def scratch_address(size: int) -> int:
    """Memory that is free until this thread calls its next kernel."""
    if size > _scratch.size:
        _scratch.block = empty([size], torch.uint8)
        _scratch.size, _scratch.address = size, _scratch.block.data_ptr()
    return _scratch.address


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """As `torch.empty`, but from plain malloc, so that the heap stays smaller.

    Torch asks glibc for aligned blocks, and a freed one is too small for the next of its own size.
    """
    count = math.prod(shape)
    if count * dtype.itemsize < MIN_BYTES or not _GLIBC:
        return torch.empty(shape, dtype=dtype, device="cpu")
    block = np.empty(count * dtype.itemsize + ALIGNMENT, np.uint8)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(block)) % ALIGNMENT  # type: ignore[arg-type]
    integers = np.ndarray(shape, f"i{dtype.itemsize}", block, offset)  # numpy has no bf16
    return torch.from_numpy(integers).view(dtype)


def empty_like(x: Tensor) -> Tensor:
    return empty(x.shape, x.dtype)
