"""Train, sweep and diagnose image classifiers from YAML."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cnn_lab.api import configure, learn, load, repeat, resume, train
    from cnn_lab.data.batches import ImageData
    from cnn_lab.system.errors import UserError
    from cnn_lab.training.module import Classifier

__all__ = [
    "Classifier",
    "ImageData",
    "UserError",
    "configure",
    "learn",
    "load",
    "repeat",
    "resume",
    "train",
]

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "Classifier": "training.module",
    "ImageData": "data.batches",
    "UserError": "system.errors",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'cnn_lab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cnn_lab.{_HOMES.get(name, 'api')}"), name)
