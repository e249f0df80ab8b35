"""Further Lightning loggers, named in the config."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger

from cnn_lab.system.errors import UserError

LoggerFactory = Callable[[Path], Logger]


def logger_factory(name: str, given: dict[str, Any]) -> LoggerFactory:
    """Check a logger's settings now; it is made later, saving in the run folder by default."""
    arguments = dict(given)
    try:
        kind = pkgutil.resolve_name(arguments.pop("_target_", ""))
        if not issubclass(kind, Logger):
            raise TypeError("it is not a Lightning logger")
        signature = inspect.signature(kind)
        signature.bind_partial(**arguments)
    except (ValueError, ImportError, AttributeError, TypeError) as error:
        raise UserError(
            f"loggers.{name}: {error}. Give a class and its arguments, as in "
            f"loggers.{name}._target_=pytorch_lightning.loggers.CSVLogger."
        ) from error
    return functools.partial(_make, name, kind, arguments)


def _make(name: str, kind: Any, arguments: dict[str, Any], folder: Path) -> Logger:
    default = {"save_dir": str(folder)} if "save_dir" in inspect.signature(kind).parameters else {}
    try:
        return kind(**default | arguments)
    except (ImportError, TypeError, ValueError) as error:
        raise UserError(f"loggers.{name}: {error}") from error
