"""Lightning checkpoints of plain tensors and values, written whole or not at all."""

import io
import re
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.predictions import Suspect
from cnn_lab.system.errors import UserError
from cnn_lab.system.storage import atomic_write

if TYPE_CHECKING:  # reading a checkpoint does not wait for Lightning
    from pytorch_lightning import LightningModule


class Best(BaseModel, populate_by_name=True):
    step: int
    epoch: int
    score: tuple[float, float] = Field(alias="merit")
    """The validation metric, then minus the loss, so that the larger pair is better."""


class Progress(BaseModel):
    """All that a resumed run needs beside the weights and the optimiser's moments."""

    step: int = 0
    epoch: int = 0
    """Epochs begun."""
    best: Best | None = None
    seconds: float = 0.0
    images: int = 0
    training_seconds: float = 0.0
    unlogged: list[float] = [0.0, 0.0, 0.0]
    """The sums of loss, correct answers and images since the last logged step."""
    log_sizes: dict[str, int] = Field(default_factory=dict)
    """The length of each log file, to which a resumed run cuts it back."""


class Folds(NamedTuple):
    """`folds.ckpt`: what cross-validation leaves."""

    fold_of: dict[int, int]
    """By an image's key, the fold in which it was held out."""
    group_of: dict[str, str]
    """The groups that the features showed to be copies, each with the one that it joined."""
    heads: list[dict[str, Tensor]]
    """For each fold, the weights of the blocks that learnt without it."""
    suspects: list[Suspect]
    """The audit. The user may edit `audit.csv`, so the page reads this."""


def save_folds(path: Path, folds: Folds) -> None:
    _write(path, folds._asdict() | {"suspects": list(map(tuple, folds.suspects))})


def read_folds(run: RunFolder) -> Folds:
    stored = read(run.folds_checkpoint)
    stored["suspects"] = list(map(Suspect._make, stored["suspects"]))
    return Folds(**stored)


def save(
    path: Path,
    module: "LightningModule",
    progress: Progress,
    optimizer: torch.optim.Optimizer | None = None,
) -> None:
    checkpoint = {
        "pytorch-lightning_version": metadata.version("pytorch-lightning"),
        "epoch": progress.epoch - 1,
        "global_step": progress.step,
        "hyper_parameters": dict(module.hparams),
        "state_dict": module.state_dict(),
    }
    if optimizer is not None:
        checkpoint["optimizer_states"] = [optimizer.state_dict()]
        checkpoint["lr_schedulers"] = []
        checkpoint["progress"] = progress.model_dump(by_alias=True)
    _write(path, checkpoint)


def _write(path: Path, checkpoint: dict[str, Any]) -> None:
    # Through memory, since torch turns a full disk's OSError into a puzzle.
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def read(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise UserError(
            f"{path} is damaged, or holds more than weights ({type(error).__name__}). "
            "Restore it from a copy."
        ) from error


def final_weights(run: RunFolder) -> dict[str, Tensor]:
    """The best checkpoint's or, in a run stopped during its first epoch, the last's.

    Where the run kept a moving average, that takes the network's place.
    """
    for path in (run.best_checkpoint, run.last_checkpoint):
        if path.is_file():
            stored = read(path).get("state_dict", {})
            averaged = sorted(stored, key=lambda key: key.startswith("average."))  # those last
            return {re.sub(r"^average\.", "network.", key): stored[key] for key in averaged}
    raise UserError(f"{run.path} has no checkpoint. Train it further with: {run.command('resume')}")


def load_weights(module: nn.Module, weights: dict[str, Tensor], run: RunFolder) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(
            f"The checkpoint does not fit {run.config_file}. Undo any edit to that file.\n{error}"
        ) from error
