"""Tuning of the whole process: for good on the command line, and for one run in the Python API."""

import atexit
import ctypes
import gc
import mmap
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from cnn_lab.system.hardware import OMP_PAUSE_SOFT, match_threads_to_openmp, openmp

# From glibc's headers.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _MADV_HUGEPAGE = -1, -3, -4, 14
# Where glibc's own settings end up, once a process has freed large blocks.
_USUAL_MALLOC = {_M_TRIM_THRESHOLD: 2**26, _M_MMAP_THRESHOLD: 2**25, _M_MMAP_MAX: 2**16}
_GIGABYTE = 2**30
_CROWDED_PERCENT = 30  # of one core, used by other programs
_allowed = _tuned = False


def allow_tuning() -> None:
    """Let `importing_torch` tune this process, because it belongs to cnn-lab alone."""
    global _allowed
    _allowed = True
    if os.name == "nt":  # these are in milliseconds, and are read when torch is imported
        os.environ.setdefault("MIMALLOC_PURGE_DELAY", "10000")  # keep freed tensors' pages
        os.environ.setdefault("KMP_BLOCKTIME", "1")  # stay awake until the next kernel
    # Beside a busy program, a thread that spins as it waits takes the core from the one it awaits.
    if "OMP_WAIT_POLICY" not in os.environ:  # these are read once, when torch is imported
        os.environ["OMP_WAIT_POLICY"] = "passive"
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")  # enough to reach the next kernel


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
    if platform.libc_ver()[0] == "glibc":
        _keep_memory(ctypes.CDLL(None))


@contextmanager
def tuned() -> Iterator[None]:
    """Give someone else's process the command's allocator and sleeping threads, for a while."""
    with ExitStack() as afterwards:
        if not _tuned and platform.libc_ver()[0] == "glibc":
            _keep_memory(libc := ctypes.CDLL(None))
            afterwards.callback(libc.malloc_trim, ctypes.c_size_t(0))
            for setting in _USUAL_MALLOC.items():
                afterwards.callback(libc.mallopt, *setting)
            if "OMP_WAIT_POLICY" not in os.environ and hasattr(openmp(), "omp_pause_resource_all"):
                done = threading.Event()
                threading.Thread(target=_sleep_when_crowded, args=[done], daemon=True).start()
                afterwards.callback(done.set)
        yield


def _sleep_when_crowded(done: threading.Event) -> None:
    """It is too late to set a policy, but libgomp stops spinning while threads outnumber cores."""
    import psutil

    library, own = openmp(), psutil.Process()
    while not done.wait(0.25):
        if sum(psutil.cpu_percent(percpu=True)) - own.cpu_percent() > _CROWDED_PERCENT:
            library.GOMP_parallel(
                library.omp_get_thread_num, None, library.omp_get_num_procs() + 1, 0
            )
        else:
            library.omp_pause_resource_all(OMP_PAUSE_SOFT)  # ends this thread's idle team


def _keep_memory(libc: ctypes.CDLL) -> None:
    # Keep freed tensors in the heap: faulting their pages in again costs more than some layers.
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(_M_MMAP_MAX, 0)
    # Ask for huge pages in the heap's next gigabyte, which takes no memory until it is used.
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(_GIGABYTE):
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(_GIGABYTE), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
