"""The plan of a run: everything that is decided before its first step, and never changes."""

import platform
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

import torch

from cnn_lab.data.batches import Length
from cnn_lab.data.dataset import Dataset
from cnn_lab.data.prepare import prepare
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.result import Environment, Result
from cnn_lab.settings import Settings
from cnn_lab.settings.training import TrainerSettings
from cnn_lab.system.devices import choose_device, has_bf16
from cnn_lab.system.errors import UserError
from cnn_lab.system.hardware import available_cores, cpu_name, usable_threads
from cnn_lab.training import cluster
from cnn_lab.training.limits import check_model
from cnn_lab.training.loggers import LoggerFactory, logger_factory


@dataclass(frozen=True)
class Plan:
    settings: Settings
    dataset: Dataset
    length: Length
    device: str
    environment: Environment
    """The precision and the threads, beside the versions and the hardware."""
    loggers: list[LoggerFactory]


def make_plan(
    settings: Settings,
    stored: RunFolder | None = None,
    in_sweep: bool = False,
    cores: int | None = None,
) -> Plan:
    """Load the data and check the machine. With `stored`, follow that folder's split."""
    trainer = settings.trainer
    cluster.check(trainer)
    device = choose_device(trainer.accelerator, trainer.devices)
    earlier = stored.result if stored and stored.started else Result()
    loggers = [logger_factory(name, given) for name, given in settings.loggers.items()]
    check_model(settings)
    settings, dataset = prepare(settings, stored, in_sweep)
    if trainer.patience and not len(dataset.splits["val"]):
        raise UserError("trainer.patience needs validation data. Set data.val_fraction=0.1.")
    return Plan(
        settings=settings,
        dataset=dataset,
        length=Length.of(settings, dataset),
        device=device,
        environment=_environment(trainer, device, earlier.environment, cores),
        loggers=loggers,
    )


def _environment(
    trainer: TrainerSettings, device: str, earlier: Environment | None, cores: int | None
) -> Environment:
    """A resumed run keeps its precision and, where the cores allow, its threads."""
    most = usable_threads((cores or available_cores()) // trainer.devices)
    precision: Literal["fp32", "bf16"]
    if trainer.precision != "auto":
        precision = trainer.precision
    elif earlier:
        precision = earlier.precision
    else:
        precision = "bf16" if has_bf16(device) else "fp32"
    return Environment(
        versions={
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in ("cnn-lab", "torch", "pytorch-lightning")},
        },
        hardware=torch.cuda.get_device_name() if device == "cuda" else cpu_name(),
        threads=trainer.threads or min(most, earlier.threads if earlier else most),
        precision=precision,
    )
