"""Settle `auto` settings on this machine, and set torch and Lightning up for one run."""

import logging
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Literal

import torch

from cnn_lab.errors import UserError
from cnn_lab.hardware import available_cores, cpu_name, native_bf16
from cnn_lab.runs import Environment
from cnn_lab.settings.training import TrainerSettings


def accelerator(trainer: TrainerSettings) -> str:
    name = {"gpu": "cuda", "auto": "cuda" if torch.cuda.is_available() else "cpu"}.get(
        trainer.accelerator, trainer.accelerator
    )
    present = {"cuda": torch.cuda.device_count, "mps": torch.mps.device_count}
    if name in present and present[name]() < trainer.devices:
        raise UserError(
            f"Torch finds {present[name]()} {name} devices here, and trainer.devices is "
            f"{trainer.devices}. Set trainer.accelerator=cpu, or ask for devices that are there."
        )
    return name


def settle(trainer: TrainerSettings, earlier: Environment | None, cores: int | None) -> Environment:
    """A resumed run keeps its precision and, where the cores allow, its threads."""
    device = accelerator(trainer)
    most = max(1, (cores or available_cores()) // trainer.devices)
    precision: Literal["fp32", "bf16"]
    if trainer.precision != "auto":
        precision = trainer.precision
    elif earlier:
        precision = earlier.precision
    elif device == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    else:
        precision = "bf16" if device == "cpu" and native_bf16() else "fp32"
    return Environment(
        versions={
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in ("cnn-lab", "torch", "pytorch-lightning")},
        },
        hardware=torch.cuda.get_device_name() if device == "cuda" else cpu_name(),
        threads=trainer.threads or min(most, earlier.threads if earlier else most),
        precision=precision,
    )


@contextmanager
def configured(threads: int) -> Iterator[None]:
    """Set the threads and silence Lightning's tips; put everything back afterwards."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels, threads_before = [logger.level for logger in loggers], torch.get_num_threads()
    torch.set_num_threads(threads)
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.filterwarnings(
                "ignore", module="pytorch_lightning|lightning_fabric|torchmetrics"
            )
            yield
    finally:
        torch.set_num_threads(threads_before)
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
