"""Compiled kernels on disk. They are machine code, so only the user's own files are believed."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import BinaryIO

import platformdirs

from cnn_lab.system.storage import atomic_write, data_home

MAX_FILES = 1000  # a network needs a few dozen
_OTHERS_MAY_WRITE = 0o022


def read(name: str) -> bytes | None:
    """None if the file is absent, damaged, renamed, or may be another user's work."""
    with contextlib.suppress(OSError), _open_own(_path(name)) as file:
        checksum, code = file.read(32), file.read()
        return code if code and checksum == _checksum(name, code) else None
    return None


def write(name: str, code: bytes) -> None:
    path = _path(name)
    with contextlib.suppress(OSError):  # without a cache, each run compiles
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(path) as file:
            if os.name == "posix":
                os.fchmod(file.fileno(), 0o600)
            file.write(_checksum(name, code) + code)
        if len(files := list(path.parent.glob("*.o"))) > MAX_FILES:
            for oldest in sorted(files, key=lambda each: each.lstat().st_mtime_ns)[:-MAX_FILES]:
                oldest.unlink()


def folder() -> Path:
    if os.name == "nt":  # where a file's owner is hard to ask for, only the user's profile is safe
        return platformdirs.user_cache_path("cnn_lab", appauthor=False) / "kernels"
    return data_home() / f"kernels-{os.geteuid()}"  # users who share a data home get one each


def _path(name: str) -> Path:
    return folder() / f"{name}.o"


def _open_own(path: Path) -> BinaryIO:
    if os.name == "nt":
        return path.open("rb")
    # A link could lead to any file of the user's, and opening a pipe would wait for ever.
    file = os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")
    status = os.fstat(file.fileno())
    if status.st_uid != os.geteuid() or status.st_mode & _OTHERS_MAY_WRITE:
        file.close()
        raise PermissionError(path)
    return file


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + b"\0" + code).digest()
