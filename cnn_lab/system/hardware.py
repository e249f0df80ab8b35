"""What this machine offers."""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

OMP_PAUSE_SOFT = 1  # from omp.h


def available_cores(root: Path = Path("/")) -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Rounded down: a thread that is throttled stalls all the others.
    return max(1, int(min([allowed or 1, *_quotas(root)])))


def usable_threads(cores: int) -> int:
    """The threads for a process that has `cores`: fewer if OpenMP's variables ask for fewer."""
    given = [os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "OMP_THREAD_LIMIT")]
    if given[0] == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        del given[0]  # torchrun sets that by itself
    outermost = (text.partition(",")[0].strip() for text in given)
    return max(1, min([cores, *(int(text) or cores for text in outermost if text.isdecimal())]))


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


def vector_set() -> str | None:
    """AVX512, AVX2 or NEON; None on a CPU that has none of them."""
    import torch

    if torch.cpu.get_capabilities().get("neon"):
        return "NEON"
    in_use = torch.backends.cpu.get_cpu_capability()
    return in_use if in_use in ("AVX2", "AVX512") else None


def runs_kernels() -> bool:
    """Whether this machine has the vectors and the threads that the fast path is written for."""
    return bool(vector_set() and openmp())


@functools.cache
def openmp() -> Any:
    """The C library behind torch's threads: Intel's on Windows, else one with GNU's interface."""
    import torch

    if os.name == "nt":
        with contextlib.suppress(OSError):
            return ctypes.CDLL("libiomp5md.dll")  # by this name, the copy that torch has loaded
        return None
    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "GOMP_parallel"):
        return None
    if hasattr(library, "omp_pause_resource_all"):
        # A forked child would wait for ever for its parent's threads. They start again when needed.
        os.register_at_fork(before=lambda: library.omp_pause_resource_all(OMP_PAUSE_SOFT))
    return library


def match_threads_to_openmp() -> None:
    """Have torch ask for no more threads than it will get, since oneDNN waits for them all.

    From the first call on, the process is also safe to fork.
    """
    import torch

    if library := openmp():
        library.omp_set_dynamic(0)
        granted = library.omp_get_thread_limit() if library.omp_get_max_active_levels() else 1
        if torch.get_num_threads() > granted:
            torch.set_num_threads(granted)
