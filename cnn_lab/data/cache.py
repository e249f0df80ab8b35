"""Decoded images, kept in the data home as memory-mapped arrays.

A folder's cache is an index, with files of pixels and thumbnails that only grow, so a job may train
on it while another adds to it. The index is replaced last, so a kill loses only work. It holds each
row's checksum, so damage costs only time.
"""

import hashlib
import json
import mmap
import os
import platform
import secrets
import shutil
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from cnn_lab.data.home import mark_in_use, only_if_idle, remove_unused, writing
from cnn_lab.data.images import THUMBNAIL, Decoded, Decoding, decode_many
from cnn_lab.data.images.pixels import NeedsBands
from cnn_lab.data.images.scale import NeedsRange, Range
from cnn_lab.settings.size import Size
from cnn_lab.system.console import progress_bar
from cnn_lab.system.errors import UserError
from cnn_lab.system.storage import atomic_write, data_home, write_text
from cnn_lab.system.text import in_bytes

VERSION = 2
"""Raise this when the decoder's pixels or the index change."""
_SECONDS_BETWEEN_SAVES = 20
_SAMPLED_ROWS = 64
_UNUSED_SECONDS = 30 * 24 * 3600


class Entry(NamedTuple):
    stamp: str
    row: int = -1
    checksum: int = 0
    digest: int = 0
    width: int = 0
    height: int = 0
    bands: int = 0
    extent: Range | None = None
    problem: str | None = None
    """Why the file has no row."""
    needs_bands: bool = False
    range: str | None = None
    """The range that it was decoded with, where another would give another result."""

    @classmethod
    def of(cls, stamp: str, image: Decoded, decoding: Decoding) -> "Entry":
        pixels, *facts, thumbnail = image
        used = image.extent and repr(decoding.range)
        return cls(stamp, -1, _checksum([pixels, thumbnail]), *facts, range=used)  # type: ignore

    def serves(self, current: str, decoding: Decoding) -> bool:
        measuring = decoding.range == "unknown" and not self.problem
        return self.stamp == current and (measuring or self.range in (None, repr(decoding.range)))


class Cached(NamedTuple):
    """The arrays may hold rows that no entry names."""

    pixels: np.ndarray
    thumbnails: np.ndarray
    entries: list[Entry]


def stamp(path: str | Path) -> str:
    """Changes with the file, even if a tool puts its modification time back."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return "missing"
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def cached_files(root: Path, paths: list[str], decoding: Decoding) -> Cached:
    stamps = {path: stamp(_joined(root, path)) for path in paths}
    # One cache serves every range, since most sets have no image that depends on it.
    how = [decoding.resize, *map(str, decoding.bands or ())]
    how += ["per_image"] * (decoding.range == "per_image")
    with _claimed(root, decoding.size, "-".join(how)) as folder:
        cache = _FileCache(folder, decoding.size)
        known = cache.entries
        changed = {
            p: s for p, s in stamps.items() if not (p in known and known[p].serves(s, decoding))
        }
        if changed:
            cache.drop_stale(root, changed)
            cache.add(root, changed, decoding)
        return Cached(*cache.arrays(), [cache.entries[path] for path in paths])


def cached_array(
    root: Path, version: str, count: int, size: Size, make: Callable[[], Iterable[np.ndarray]]
) -> np.ndarray:
    """The `count` images that `make` yields, made again for another `version` or after damage."""
    with _claimed(root, size, "array") as folder:
        file, record = folder / f"{_short_hash(version)}.pixels", folder / "stamp"
        if not (record.is_file() and record.read_bytes() == _sampled(file).encode()):
            _remove_all_but(file)
            check_room(folder, count, size)
            with atomic_write(file) as output:
                output.writelines(pixels.tobytes() for pixels in make())
            write_text(record, _sampled(file))
        return _mapped(file, count, size)


def _sampled(file: Path) -> str:
    """Its stamp, and a checksum of some of its pages, for damage that leaves the stamp."""
    checksum = 0
    with suppress(OSError), file.open("rb", buffering=0) as opened:
        for place in np.linspace(0, file.stat().st_size, 256, endpoint=False, dtype=np.int64):
            opened.seek(place)
            checksum = zlib.crc32(opened.read(4096), checksum)
    return f"{stamp(file)} {checksum}"


def cached_result(
    root: Path, given: Iterable[np.ndarray], compute: Callable[[], Sequence[np.ndarray]]
) -> list[np.ndarray]:
    """What `compute` gives for a folder. It is kept until the `given` arrays are others."""
    key = " ".join(hashlib.sha256(array.data).hexdigest() for array in given)
    with _claimed(root, THUMBNAIL, "result") as folder:
        # A zip file's checksums, and its reader's many errors, tell of any damage.
        with suppress(Exception), np.load(folder / "result.npz") as stored:
            if stored["key"] == key:
                return [stored[name] for name in stored.files if name != "key"]
        arrays = list(compute())
        with atomic_write(folder / "result.npz") as file:
            np.savez(file, *arrays, key=key)
        return arrays


def one_by_one(pixels: np.ndarray, rows: Iterable[int]) -> Iterator[np.ndarray]:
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
        else:
            self._verify(untouched=stored.get("stamps") == self._stamps())

    def _verify(self, untouched: bool) -> None:
        """Files that nothing has written to since the index are only sampled."""
        rows = {e.row: (path, e.checksum) for path, e in self.entries.items() if not e.problem}
        sample = list(rows)[:: 1 + len(rows) // _SAMPLED_ROWS]
        if untouched and not self._damaged(sample, rows):
            return
        for path in self._damaged(list(rows), rows):
            del self.entries[path]
        self._save()

    def _damaged(self, some: list[int], rows: dict[int, tuple[str, int]]) -> list[str]:
        read = zip(some, *(one_by_one(array, some) for array in self.arrays()), strict=True)
        return [rows[row][0] for row, *arrays in read if _checksum(arrays) != rows[row][1]]

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        pixels, thumbnails = (_mapped(file, self.rows, size) for file, size in self._parts())
        return pixels, thumbnails

    def drop_stale(self, root: Path, changed: Collection[str]) -> None:
        """Forget changed files, and copy the rest afresh once they fill under two thirds."""
        kept = ((path, entry) for path, entry in self.entries.items() if path not in changed)
        self.entries = {p: e for p, e in kept if e.stamp == stamp(_joined(root, p))}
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

    def add(self, root: Path, stamps: dict[str, str], decoding: Decoding) -> None:
        check_room(self.folder, len(stamps), self.size)
        sources = (_joined(root, path) for path in stamps)
        results, saved = decode_many(sources, decoding, thumbnails=True), time.monotonic()
        with self._appending() as files, progress_bar("Decoding images", len(stamps)) as advance:
            for (path, current), result in zip(stamps.items(), results, strict=True):
                if isinstance(result, Decoded):
                    entry = Entry.of(current, result, decoding)
                    self._append(files, path, entry, [result.pixels, result.thumbnail])
                else:
                    self.entries[path] = Entry(
                        "" if result.passing else current,
                        problem=str(result),
                        needs_bands=isinstance(result, NeedsBands),
                        range=repr(decoding.range) if isinstance(result, NeedsRange) else None,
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
        write_text(self.index, json.dumps(stored | {"stamps": self._stamps()}))

    def _stamps(self) -> list[str]:
        return [stamp(file) for file, _ in self._parts()]


def _checksum(arrays: list[Any]) -> int:
    return zlib.crc32(arrays[1].data, zlib.crc32(arrays[0].data))


@contextmanager
def _claimed(root: Path, size: Size, kind: str) -> Iterator[Path]:
    source = os.fsencode(root.resolve())
    sides = "x".join(map(str, dict.fromkeys(size)))  # a square is named by one number
    folder = data_home() / "decoded" / f"{_short_hash(f'{VERSION} {source!r}')}-{sides}-{kind}"
    with writing(folder):
        if not (folder / "source").is_file():
            _remove_orphans(folder.parent)
            folder.mkdir(exist_ok=True)
        with suppress(OSError):  # its time says when the cache was last used
            (folder / "source").write_bytes(platform.node().encode() + b"\0" + source)
        yield folder


def _remove_orphans(caches: Path) -> None:
    """In a shared home, another machine's data cannot be seen from here, so time decides."""
    for record in list(caches.glob("*/source")):
        with suppress(OSError):
            machine, _, source = record.read_bytes().rpartition(b"\0")
            unused = time.time() - record.stat().st_mtime > _UNUSED_SECONDS
            gone = not Path(os.fsdecode(source)).exists()
            if gone if machine == platform.node().encode() else unused:
                with only_if_idle(record.parent):
                    for file in list(record.parent.glob("*.pixels")):
                        remove_unused(file)
                    shutil.rmtree(record.parent)


def _remove_all_but(keep: Path) -> None:
    patterns = ("*.pixels", "*.thumbnails", ".*.partial")
    for file in [file for pattern in patterns for file in keep.parent.glob(pattern)]:
        if file.stem != keep.stem:
            with suppress(OSError):  # a job is still training on it
                remove_unused(file)


def check_room(folder: Path, count: int, size: Size) -> None:
    needed, free = count * size.pixels * 3, shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"{count:,} images of {size} px need {in_bytes(needed)} in {data_home()}, which "
            f"has {in_bytes(free)} free. Lower model.image_size, or set CNN_LAB_HOME elsewhere."
        )


def _mapped(file: Path, count: int, size: Size) -> np.ndarray:
    shape = (count, *size.shape)
    if not count:
        return np.empty(shape, np.uint8)
    with file.open("rb") as opened:
        mark_in_use(opened)
        return np.asarray(np.memmap(opened, np.uint8, "r", shape=shape))


def _joined(root: Path, path: str) -> str:
    return os.path.join(root, path)  # noqa: PTH118 - pathlib would triple the time of a warm start


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
