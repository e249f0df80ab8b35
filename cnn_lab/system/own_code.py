"""A user's own code: finding it by its import path, and making its random draws repeat."""

import functools
import inspect
import pkgutil
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cnn_lab.system.errors import UserError


def resolve(path: str) -> Any:
    """The working folder is searched last. `python -m` would add it, but a script does not."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    return pkgutil.resolve_name(path)


def own_callable(key: str, path: str, args: dict[str, Any]) -> Callable[..., Any]:
    """A class, or a function that needs nothing but `args`, makes it. Others are given `args`."""
    try:
        found = resolve(path)
        if inspect.isclass(found) or _is_factory(found, args):
            return found(**args)
        return functools.partial(found, **args) if args else found
    except Exception as error:
        raise UserError(
            f"{key}={path} cannot be loaded: {type(error).__name__}: {error}. Write it as "
            "MODULE.NAME, with MODULE.py in the working folder or on PYTHONPATH."
        ) from error


def _is_factory(found: Any, args: dict[str, Any]) -> bool:
    return inspect.isfunction(found) and all(
        name in args or parameter.default is not parameter.empty
        for name, parameter in inspect.signature(found).parameters.items()
    )


def described(value: Any) -> str:
    """What a user's code was given or gave, for a message."""
    if isinstance(value, torch.Tensor | np.ndarray):
        kind = "tensor" if isinstance(value, torch.Tensor) else "array"
        return f"a {str(value.dtype).removeprefix('torch.')} {kind} of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and put them back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
