"""What this machine offers, and the process-wide tuning of a command-line run."""

import os


def available_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0))


def cpu_name() -> str:
    return "cpu"


def native_bf16() -> bool:
    """Whether the CPU computes in bf16 without emulating it."""
    import torch

    return torch.cpu._is_avx512_bf16_supported()


def tune_process() -> None:
    """Settings that outlive a call, and so belong to the command line only."""
