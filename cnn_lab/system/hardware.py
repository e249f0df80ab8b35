"""What this machine offers."""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cnn_lab.system.errors import UserError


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


def has_bf16(device: str) -> bool:
    """Whether this kind of device computes in bf16 without emulating it."""
    import torch

    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and native_bf16()


@functools.cache
def openmp() -> Any:
    """The C library behind torch's threads; None where it has no GOMP interface, as on Windows."""
    import torch

    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "GOMP_parallel") else None


def choose_device(accelerator: str, count: int = 1) -> str:
    """The kind of device that `trainer.accelerator` means here. There must be `count` of it."""
    import torch

    automatic = "cuda" if torch.cuda.is_available() else "cpu"
    name = {"gpu": "cuda", "auto": automatic}.get(accelerator, accelerator)
    present = {"cuda": torch.cuda.device_count, "mps": torch.mps.device_count}
    if name in present and present[name]() < count:
        raise UserError(
            f"Torch finds {present[name]()} {name} devices here, and trainer.devices is "
            f"{count}. Set trainer.accelerator=cpu, or ask for devices that are there."
        )
    return name


def own_device(kind: str) -> str:
    """This process's device of that kind, where each process on a machine has one."""
    rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or "0"
    return f"cuda:{rank}" if kind == "cuda" else kind
