"""What this machine offers, and the process-wide tuning of a command-line run."""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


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


def _capabilities() -> Any:
    import torch

    return torch.cpu.get_capabilities()


def cpu_name() -> str:
    return _capabilities().get("cpu_name") or platform.machine()


def native_bf16() -> bool:
    """Whether torch computes in bf16 on this CPU without emulating it."""
    import torch

    in_use = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return in_use and bool(_capabilities().get("avx512_bf16"))


def matrix_units() -> bool:
    """Whether the CPU has AMX, on which torch's own bf16 products outrun any vector code."""
    return bool(_capabilities().get("amx_bf16"))


@functools.cache
def openmp_parallel() -> Any:
    """The C function that runs another on torch's own threads; None if torch has no such thing."""
    import torch

    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function is not None:
        function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        function.restype = None
    return function


def tune_process() -> None:
    """Settings that outlive a call, and so belong to the command line only."""
    import torch

    torch.set_flush_denormal(True)  # threads inherit it, so this comes before torch's first use
    if platform.libc_ver()[0] == "glibc":
        # Keep freed tensors in the heap: faulting their pages in again costs more than some layers.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_MAX, 0)
