"""Tuning that outlives a call. It suits the command line, and not a notebook or another program."""

import atexit
import ctypes
import gc
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from cnn_lab.system.hardware import match_threads_to_openmp

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _MADV_HUGEPAGE = -1, -4, 14  # from glibc's headers
_GIGABYTE = 2**30
_allowed = _tuned = False


def allow_tuning() -> None:
    """Let `importing_torch` tune this process, because it belongs to cnn-lab alone."""
    global _allowed
    _allowed = True
    if os.name == "nt":  # these are in milliseconds, and are read when torch is imported
        os.environ.setdefault("MIMALLOC_PURGE_DELAY", "10000")  # keep freed tensors' pages
        os.environ.setdefault("KMP_BLOCKTIME", "1")  # stay awake until the next kernel
    # Beside a busy program, a thread that spins as it waits takes the core from the one it awaits.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # read once, when torch is imported


@contextmanager
def importing_torch() -> Iterator[None]:
    """Put this around an import that brings torch in."""
    collecting = gc.isenabled()
    gc.disable()  # collecting takes a fifth of the imports' time, and finds nothing
    try:
        yield
        match_threads_to_openmp()
        if _allowed and not _tuned:
            _tune()
    finally:
        if collecting:
            gc.enable()


def _tune() -> None:
    import torch

    global _tuned
    _tuned = True
    gc.freeze()
    atexit.register(gc.unfreeze)  # or some of torch's libraries report frozen objects as leaks
    torch.set_flush_denormal(True)  # threads inherit it, so this comes before torch's first use
    if platform.libc_ver()[0] != "glibc":
        return
    # Keep freed tensors in the heap: faulting their pages in again costs more than some layers.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(_M_MMAP_MAX, 0)
    # Ask for huge pages in the heap's next gigabyte, which takes no memory until it is used.
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(_GIGABYTE):
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(_GIGABYTE), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
