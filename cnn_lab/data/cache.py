"""Decoded images, kept in the data home as memory-mapped arrays.

A folder's cache is an index, with files of pixels and thumbnails that only grow, so a job may train
on it while another adds to it. The index is replaced last, so a kill loses only work.
"""

import hashlib
import json
import mmap
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from cnn_lab.data.home import writing
from cnn_lab.data.images import THUMBNAIL, Decoded, decode_many
from cnn_lab.settings.data import Resize
from cnn_lab.settings.size import Size
from cnn_lab.system.console import progress_bar
from cnn_lab.system.errors import UserError
from cnn_lab.system.storage import atomic_write, data_home, write_text

VERSION = 1
"""Raise this when the decoder's pixels or the index change."""
_SECONDS_BETWEEN_SAVES = 20


class Entry(NamedTuple):
    stamp: str
    row: int = -1
    digest: int = 0
    width: int = 0
    height: int = 0
    problem: str | None = None
    """Why the file has no row."""


def stamp(path: str | Path) -> str:
    """Changes with the file, even if a tool puts its modification time back."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return "missing"
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def cached_files(
    root: Path, paths: list[str], size: Size, resize: Resize
) -> tuple[np.ndarray, np.ndarray, list[Entry]]:
    """The pixels, the thumbnails, and each path's entry. The arrays may hold unnamed rows."""
    stamps = {path: stamp(_joined(root, path)) for path in paths}
    with _claimed(root, size, resize) as folder:
        cache = _FileCache(folder, size)
        known = cache.entries
        changed = {p: s for p, s in stamps.items() if p not in known or known[p].stamp != s}
        if changed:
            cache.drop_stale(root)
            cache.add(root, changed, resize)
        return *cache.arrays(), [cache.entries[path] for path in paths]


def cached_array(
    root: Path, version: str, count: int, size: Size, make: Callable[[], Iterable[np.ndarray]]
) -> np.ndarray:
    """The `count` images that `make` yields, made again only when `version` changes."""
    with _claimed(root, size, "array") as folder:
        file = folder / f"{_short_hash(version)}.pixels"
        if not file.is_file() or file.stat().st_size != count * size.pixels * 3:
            _remove_all_but(file)
            _check_room(folder, count, size)
            with atomic_write(file) as output:
                output.writelines(pixels.tobytes() for pixels in make())
        return _mapped(file, count, size)


def one_by_one(pixels: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """A copy of each row. Mapped pages are given back on the way, so one pass takes no memory."""
    mapping = getattr(pixels.base, "base", None)
    for number, row in enumerate(rows):
        yield pixels[row].copy()
        if number % 256 == 0 and isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)


class _FileCache:
    def __init__(self, folder: Path, size: Size) -> None:
        self.folder, self.size, self.index = folder, size, folder / "index.json"
        try:
            stored = json.loads(self.index.read_bytes())
            self.file, self.rows = folder / stored["file"], stored["rows"]
            self.entries = {path: Entry._make(entry) for path, entry in stored["entries"].items()}
            whole = all(f.stat().st_size >= self.rows * s.pixels * 3 for f, s in self._parts())
        except (OSError, ValueError, KeyError, TypeError):
            whole = False
        if not whole:
            self.entries = {}
            self._start_files()

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        pixels, thumbnails = (_mapped(file, self.rows, size) for file, size in self._parts())
        return pixels, thumbnails

    def drop_stale(self, root: Path) -> None:
        """Forget changed files, and copy the rest afresh once they fill under two thirds."""
        self.entries = {p: e for p, e in self.entries.items() if e.stamp == stamp(_joined(root, p))}
        live = {path: entry for path, entry in self.entries.items() if entry.problem is None}
        if 3 * len(live) < 2 * self.rows:
            old = self.arrays()
            self._start_files()
            with self._appending() as files:
                for path, entry in live.items():
                    self._append(files, path, entry, [array[entry.row] for array in old])
            del old
            self._save()
        _remove_all_but(self.file)

    def add(self, root: Path, stamps: dict[str, str], resize: Resize) -> None:
        _check_room(self.folder, len(stamps), self.size)
        sources = (_joined(root, path) for path in stamps)
        results, saved = decode_many(sources, self.size, resize, thumbnails=True), time.monotonic()
        with self._appending() as files, progress_bar("Decoding images", len(stamps)) as advance:
            for (path, current), result in zip(stamps.items(), results, strict=True):
                if isinstance(result, Decoded):
                    entry = Entry(current, -1, result.digest, result.width, result.height)
                    self._append(files, path, entry, [result.pixels, result.thumbnail])
                else:
                    self.entries[path] = Entry(
                        "" if result.passing else current, problem=str(result)
                    )
                advance(1)
                if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                    for file in files:
                        file.flush()
                    self._save()
                    saved = time.monotonic()
        self._save()

    def _parts(self) -> list[tuple[Path, Size]]:
        return [(self.file, self.size), (self.file.with_suffix(".thumbnails"), THUMBNAIL)]

    @contextmanager
    def _appending(self) -> Iterator[list[BinaryIO]]:
        with ExitStack() as opened:
            files: list[BinaryIO] = []
            for path, size in self._parts():
                files.append(opened.enter_context(path.open("r+b")))
                files[-1].seek(self.rows * size.pixels * 3)
            yield files

    def _append(self, files: list[BinaryIO], path: str, entry: Entry, arrays: list[Any]) -> None:
        for file, array in zip(files, arrays, strict=True):
            file.write(array.data)
        self.entries[path] = entry._replace(row=self.rows)
        self.rows += 1

    def _start_files(self) -> None:
        self.file, self.rows = self.folder / f"{secrets.token_hex(8)}.pixels", 0
        for file, _ in self._parts():
            file.touch()

    def _save(self) -> None:
        with self._appending() as files:
            for file in files:
                os.fsync(file.fileno())
        stored = {"file": self.file.name, "rows": self.rows, "entries": self.entries}
        write_text(self.index, json.dumps(stored))


@contextmanager
def _claimed(root: Path, size: Size, kind: str) -> Iterator[Path]:
    source = os.fsencode(root.resolve())
    sides = "x".join(map(str, dict.fromkeys(size)))  # a square is named by one number
    folder = data_home() / "decoded" / f"{_short_hash(f'{VERSION} {source!r}')}-{sides}-{kind}"
    with writing(folder):
        if not (folder / "source").is_file():
            _remove_orphans(folder.parent)
            folder.mkdir(exist_ok=True)
            with atomic_write(folder / "source") as file:
                file.write(source)
        yield folder


def _remove_orphans(caches: Path) -> None:
    for record in list(caches.glob("*/source")):
        with suppress(OSError):
            if not Path(os.fsdecode(record.read_bytes())).exists():
                shutil.rmtree(record.parent)


def _remove_all_but(keep: Path) -> None:
    patterns = ("*.pixels", "*.thumbnails", ".*.partial")
    for file in [file for pattern in patterns for file in keep.parent.glob(pattern)]:
        if file.stem != keep.stem:
            with suppress(OSError):  # Windows keeps a file that another job has mapped
                file.unlink()


def _check_room(folder: Path, count: int, size: Size) -> None:
    needed, free = count * size.pixels * 3, shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"{count:,} images of {size} px need {needed / 1e9:.1f} GB in {folder.parent}, which "
            f"has {free / 1e9:.1f} GB free. Lower model.image_size, or set CNN_LAB_HOME elsewhere."
        )


def _mapped(file: Path, count: int, size: Size) -> np.ndarray:
    shape = (count, *size.shape)
    return (
        np.asarray(np.memmap(file, np.uint8, "r", shape=shape)) if count else np.empty(shape, "B")
    )


def _joined(root: Path, path: str) -> str:
    return os.path.join(root, path)  # noqa: PTH118 - pathlib would triple the time of a warm start


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
