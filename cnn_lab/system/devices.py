"""Which device to compute on, and how exactly it computes."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from cnn_lab.system.console import stderr
from cnn_lab.system.errors import UserError
from cnn_lab.system.hardware import native_bf16


def choose_device(given: str, count: int = 1) -> str:
    """The device that `trainer.accelerator` or `--device` means here. It needs `count` of them."""
    if not re.fullmatch(r"auto|cpu|mps|gpu|cuda(:(0|[1-9][0-9]?))?", given):
        raise UserError(f"There is no device {given}. Choose auto, cpu, cuda, cuda:N or mps.")
    import torch

    if given == "auto" and not torch.cuda.is_available():
        return "cpu"
    name = "cuda" if given in ("auto", "gpu") else given
    kind, _, number = name.partition(":")
    present = {"cuda": torch.cuda.device_count, "mps": torch.mps.device_count}
    if kind in present and present[kind]() < (needed := int(number or 0) + count):
        raise UserError(
            f"Torch finds {present[kind]()} {kind} devices here, and this needs {needed}. Choose "
            "cpu as trainer.accelerator or --device, or ask for devices that are there."
        )
    if kind == "cuda" and (problem := _too_old(name)):
        if given != "auto":
            raise UserError(f"{problem} Install a torch that supports it, or use the CPU.")
        stderr.print(f"{problem} Using the CPU.", style="yellow")
        return "cpu"
    return name


def _too_old(device: str) -> str | None:
    """A sentence, if torch was built only for newer cards than this one."""
    import torch

    with warnings.catch_warnings(action="ignore"):  # torch says the same at length
        major, minor = torch.cuda.get_device_capability(device)
    built = re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    oldest = min(map(int, built), default=0)
    if 10 * major + minor >= oldest:
        return None
    return (
        f"The {torch.cuda.get_device_name(device)} is too old for torch {torch.__version__}: it "
        f"has compute capability {major}.{minor}, and this torch needs {oldest / 10}."
    )


def own_device(kind: str) -> str:
    """This process's device of that kind, where each process on a machine has one."""
    rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or "0"
    return f"cuda:{rank}" if kind == "cuda" else kind


def has_bf16(device: str) -> bool:
    """Whether this device computes in bf16 without emulating it."""
    import torch

    if device.startswith("cuda"):
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and native_bf16()


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Within this, fp32 on a GPU is not rounded to TF32, and cuDNN's results repeat."""
    import torch

    cudnn = torch.backends.cudnn
    # Torch has two interfaces to TF32. Only the new one is always readable, and only the old one
    # sets both.
    before = cudnn.conv.fp32_precision == "tf32", cudnn.deterministic, cudnn.benchmark  # type: ignore[attr-defined]
    rounds_products = torch.backends.cuda.matmul.fp32_precision == "tf32"
    cudnn.allow_tf32, cudnn.deterministic, cudnn.benchmark = False, True, False
    if rounds_products:
        torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        cudnn.allow_tf32, cudnn.deterministic, cudnn.benchmark = before
        if rounds_products:
            torch.set_float32_matmul_precision("high")
