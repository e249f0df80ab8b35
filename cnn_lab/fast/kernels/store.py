"""Compiled kernels on disk. They are machine code, so only the user's own files are believed."""

import contextlib
import hashlib
import os
from pathlib import Path

from cnn_lab.system.storage import atomic_write, data_home

MAX_FILES = 1000  # a network needs a few dozen
_OTHERS_MAY_WRITE = 0o022


def read(name: str) -> bytes | None:
    """None if the file is absent, damaged, renamed, or may be another user's work."""
    # A link could lead to any file of the user's, and opening a pipe would wait for ever.
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.suppress(OSError), os.fdopen(os.open(_path(name), flags), "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid == os.geteuid() and not status.st_mode & _OTHERS_MAY_WRITE:
            checksum, code = file.read(32), file.read()
            return code if code and checksum == _checksum(name, code) else None
    return None


def write(name: str, code: bytes) -> None:
    path = _path(name)
    with contextlib.suppress(OSError):  # without a cache, each run compiles
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(path) as file:
            os.fchmod(file.fileno(), 0o600)
            file.write(_checksum(name, code) + code)
        if len(files := list(path.parent.iterdir())) > MAX_FILES:
            for oldest in sorted(files, key=lambda each: each.lstat().st_mtime_ns)[:-MAX_FILES]:
                oldest.unlink()


def _path(name: str) -> Path:
    # Users who share a data home get a folder each.
    return data_home() / f"kernels-{os.geteuid()}" / f"{name}.o"


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + b"\0" + code).digest()
