"""What this machine offers, and the process-wide tuning of a command-line run."""

import atexit
import contextlib
import ctypes
import functools
import gc
import mmap
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _MADV_HUGEPAGE = -1, -4, 14  # from glibc's headers
_GIGABYTE = 2**30


def available_cores(root: Path = Path("/")) -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Rounded down: a thread that is throttled stalls all the others.
    return max(1, int(min([allowed or 1, *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """The CPU quota of each control group, version 1 or 2, that this process is under."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            match " ".join(_read(folder / file) for file in files).split():
                case [quota, period] if quota.isdigit():
                    yield int(quota) / int(period)


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""


def cpu_name() -> str:
    import torch

    return torch.cpu.get_capabilities().get("cpu_name") or platform.machine()


def native_bf16() -> bool:
    """Whether torch computes in bf16 on this CPU without emulating it."""
    import torch

    in_use = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return in_use and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@functools.cache
def openmp() -> Any:
    """The C library behind torch's threads; None where it has no GOMP interface, as on Windows."""
    import torch

    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "GOMP_parallel") else None


@functools.cache
def tune_process() -> None:
    """Settings that outlive a call, and so belong to the command line only."""
    gc.disable()  # collecting takes a fifth of the imports' time, and finds nothing
    import pytorch_lightning  # noqa: F401
    import torch

    gc.freeze()
    gc.enable()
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
