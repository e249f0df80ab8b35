"""Lightning checkpoints of plain tensors and values, written whole and checked when read."""

import errno
import io
import re
import zipfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn
from torch.utils import serialization

from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.predictions import Suspect
from cnn_lab.system.console import stderr
from cnn_lab.system.errors import DamagedFile, UserError
from cnn_lab.system.storage import atomic_write
from cnn_lab.system.text import shown

if TYPE_CHECKING:  # reading a checkpoint does not wait for Lightning
    from pytorch_lightning import LightningModule


_UNREACHABLE = (errno.EACCES, errno.EPERM, errno.ESTALE)  # the file itself may be whole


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
    stored = _read(run, run.folds_checkpoint)
    stored["suspects"] = list(map(Suspect._make, stored["suspects"]))
    return Folds(**stored)


def save(
    path: Path,
    module: "LightningModule",
    progress: Progress,
    optimizer: torch.optim.Optimizer | None = None,
    records: dict[str, bytes] | None = None,
) -> None:
    """`last.ckpt` has an `optimizer`, and the `records` by file name, which a repair restores."""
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
    if records:
        arrays = {name: np.frombuffer(content, np.uint8) for name, content in records.items()}
        checkpoint["records"] = {name: torch.tensor(array) for name, array in arrays.items()}
    _write(path, checkpoint)


def records_in(checkpoint: dict[str, Any]) -> dict[str, bytes]:
    return {name: kept.numpy().tobytes() for name, kept in checkpoint.get("records", {}).items()}


def _write(path: Path, checkpoint: dict[str, Any]) -> None:
    # Through memory, since torch turns a full disk's OSError into a puzzle.
    buffer = io.BytesIO()
    with serialization.config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
        torch.save(checkpoint, buffer)
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def _read(run: RunFolder, path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if zipfile.ZipFile(file).testzip():  # torch writes checksums, but never reads them
                raise zipfile.BadZipFile("a checksum is wrong")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) in _UNREACHABLE:
            raise
        problem = "is damaged, or holds more than weights" if path.exists() else "is missing"
        message = f"{path} {problem}. Restore it from a backup, or {_remedy(run, path)}"
        raise DamagedFile(message, path) from error


def _remedy(run: RunFolder, damaged: Path) -> str:
    if damaged == run.last_checkpoint:
        if not run.best_checkpoint.exists():
            return "delete it, and `resume` will start from step 0."
        again = run.command("repeat", None, f"model.init_from={shown(run.path)}")
        return f"start a new run from best.ckpt with: {again}"
    if damaged == run.best_checkpoint and run.last_checkpoint.exists():
        return "delete it to use the later weights in last.ckpt."
    return f"train again with: {run.command('repeat')}"


def read_last(run: RunFolder) -> dict[str, Any]:
    return _read(run, run.last_checkpoint)


def read_best(run: RunFolder) -> dict[str, Any]:
    return _read(run, run.best_checkpoint)


def final_weights(run: RunFolder) -> dict[str, Tensor]:
    """Where the run kept a moving average, that takes the network's place."""
    stored = _final(run).get("state_dict", {})
    averaged = sorted(stored, key=lambda key: key.startswith("average."))  # those last
    return {re.sub(r"^average\.", "network.", key): stored[key] for key in averaged}


def _final(run: RunFolder) -> dict[str, Any]:
    """The best checkpoint or, in a run stopped during its first epoch, the last."""
    if not run.has_checkpoint:
        verb = "repeat" if run.result.status == "finished" else "resume"
        raise UserError(
            f"{run.path} has no checkpoint: neither best.ckpt nor last.ckpt. "
            f"Train it with: {run.command(verb)}"
        )
    if run.best_checkpoint.exists():
        try:
            return read_best(run)
        except DamagedFile:
            with suppress(DamagedFile, KeyError):
                if _is_best(last := read_last(run)):
                    _warn(f"{run.best_checkpoint} is damaged. last.ckpt has the same weights.")
                    return last
            raise
    last = read_last(run)
    if epoch := run.result.best_epoch:
        instead = f"Using last.ckpt, which may score otherwise than the best epoch, {epoch}, did."
        same = "last.ckpt has the same weights."
        _warn(f"{run.best_checkpoint} is missing. {same if _is_best(last) else instead}")
    return last


def _is_best(last: dict[str, Any]) -> bool:
    best = last["progress"]["best"]
    return best is not None and best["step"] == last["global_step"]


def _warn(line: str) -> None:
    stderr.print(line, style="yellow")


def load_weights(module: nn.Module, weights: dict[str, Tensor], run: RunFolder) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(
            f"The checkpoint does not fit {run.config_file}. Undo any edit to that file.\n{error}"
        ) from error
