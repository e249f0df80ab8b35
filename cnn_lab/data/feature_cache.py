"""The output of a network's frozen blocks for each image, kept in the data home.

One set of weights has one file of records, which only grows. A record is found by the pixels that
went in, so it serves any data set, and it ends in a checksum, so damage costs only time.
"""

import hashlib
import os
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from cnn_lab.data.home import only_if_idle, writing
from cnn_lab.system.console import progress_bar
from cnn_lab.system.storage import data_home

MAX_BYTES = 2 * 10**9
_KEY_BYTES, _CHECKSUM_BYTES = 16, 4


def fill_from_cache(
    name: str,
    images: Iterable[tuple[np.ndarray, np.ndarray]],
    count: int,
    output_bytes: int,
    compute: Callable[[np.ndarray], np.ndarray],
    batch_size: int,
    whole_set: bool = True,
) -> int:
    """Fill the output beside each of `count` images, and give how many had to be computed.

    `name` must change with anything that changes `compute`, which takes a batch of images.
    Only a `whole_set` tells how much room its data needs, so only that makes room.
    """
    path, computed = data_home() / "features" / f"{name}.features", 0
    waiting: list[tuple[bytes, np.ndarray, np.ndarray]] = []

    def compute_waiting() -> int:
        keys, pixels, outputs = zip(*waiting, strict=True)
        for key, output, values in zip(keys, outputs, compute(np.stack(pixels)), strict=True):
            output[:] = values
            records.add(key, output)
        waiting.clear()
        return len(keys)

    with writing(path), progress_bar("Computing features", count) as advance:
        if whole_set:
            _make_room(path, count * output_bytes)
        with path.open("a+b", buffering=0) as file:
            records = _Records(file, output_bytes)
            for pixels, output in images:
                key = hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:_KEY_BYTES]
                if not records.read(key, output):
                    waiting.append((key, pixels, output))
                if len(waiting) == batch_size:
                    computed += compute_waiting()
                advance(1)
            return computed + (compute_waiting() if waiting else 0)


class _Records:
    def __init__(self, file: BinaryIO, output_bytes: int) -> None:
        self.file, self.size = file, _KEY_BYTES + output_bytes + _CHECKSUM_BYTES
        end = file.seek(0, os.SEEK_END) // self.size * self.size
        file.truncate(end)  # a kill may have left part of a record
        self.places = {self._bytes(at, _KEY_BYTES): at for at in range(0, end, self.size)}

    def read(self, key: bytes, output: np.ndarray) -> bool:
        if key not in self.places:
            return False
        record = self._bytes(self.places[key], self.size)
        values = record[_KEY_BYTES:-_CHECKSUM_BYTES]
        if record != _record(key, values):
            return False
        output[:] = np.frombuffer(values, output.dtype).reshape(output.shape)
        return True

    def add(self, key: bytes, output: np.ndarray) -> None:
        self.places[key] = self.file.seek(0, os.SEEK_END)
        self.file.write(_record(key, output.tobytes()))

    def _bytes(self, place: int, count: int) -> bytes:
        self.file.seek(place)
        return self.file.read(count)


def _record(key: bytes, values: bytes) -> bytes:
    return key + values + zlib.crc32(key + values).to_bytes(_CHECKSUM_BYTES)


def _make_room(own: Path, needed: int) -> None:
    """Keep the files that were used last. One data set may exceed the limit by itself."""
    own.touch()
    if own.stat().st_size > max(MAX_BYTES, 2 * needed):
        own.write_bytes(b"")
    others = []
    for file in set(own.parent.glob("*.features")) - {own}:
        with suppress(OSError):  # another job may be removing it
            others.append((file.stat(), file))
    total = own.stat().st_size + needed
    for status, file in sorted(others, key=lambda other: -other[0].st_mtime):
        total += status.st_size
        if total > MAX_BYTES:
            with suppress(OSError), only_if_idle(file):
                file.unlink()
