"""What this machine offers."""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any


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
