"""Check and read CIFAR-10's binary files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cnn_lab.data.cache import cached_array, stamp
from cnn_lab.data.dataset import Dataset
from cnn_lab.data.images import Decoded, Decoding, decode_many
from cnn_lab.data.sources.cifar10.archive import ARCHIVE, OFFICIAL_SHA256
from cnn_lab.settings.size import Size
from cnn_lab.system.console import progress_bar
from cnn_lab.system.errors import UserError
from cnn_lab.task import make_task

CLASSES = [
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
]
RECORD_BYTES = 3073


def load(folder: Path, size: Size) -> Dataset:
    """Every `data_batch` file is in `train`, and `test_batch.bin` is in `test`."""
    files = [folder / name for name in OFFICIAL_SHA256 if (folder / name).exists()]
    batches = [_records(file) for file in files]
    # A sample may be one short training batch; anything more must be the whole set.
    sample = all(
        file.name == "test_batch.bin" or (file.name == "data_batch_1.bin" and len(batch) != 10_000)
        for file, batch in zip(files, batches, strict=True)
    )
    if not sample and (missing := [name for name in OFFICIAL_SHA256 if folder / name not in files]):
        raise UserError(f"{folder} lacks {', '.join(missing)}. Unpack {ARCHIVE} there again.")
    labels = np.concatenate([batch[:, 0] for batch in batches]).astype(np.int64)
    version = " ".join(f"{file.name} {stamp(file)}" for file in files)
    pixels = cached_array(folder, version, len(labels), size, lambda: _pixels(batches, size))
    rows = np.arange(len(labels))
    train = len(rows) - (len(batches[-1]) if files[-1].name == "test_batch.bin" else 0)
    return Dataset(
        task=make_task(CLASSES, multi_label=False),
        pixels=pixels,
        labels=labels,
        splits={"train": rows[:train], "val": rows[:0], "test": rows[train:]},
        origin=f"data.root={folder}",
        source_size="32×32",
    )


def _records(file: Path) -> np.ndarray:
    try:
        length = file.stat().st_size
        if not length or length % RECORD_BYTES:
            raise UserError(
                f"{file} has {length:,} bytes, which is not a whole number of CIFAR-10's "
                f"{RECORD_BYTES:,}-byte records. Unpack or download it again."
            )
        records = np.memmap(file, np.uint8, "r").reshape(-1, RECORD_BYTES)
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    if (highest := records[:, 0].max()) >= len(CLASSES):
        raise UserError(
            f"{file} has the label {highest}, but CIFAR-10's run from 0 to 9. "
            "Unpack or download it again."
        )
    return records


def _pixels(batches: list[np.ndarray], size: Size) -> Iterator[np.ndarray]:
    with progress_bar("Preparing CIFAR-10", len(batches)) as advance:
        for batch in batches:
            images = batch[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            if size == (32, 32):
                yield images
            else:
                resized = decode_many(images, Decoding(size))
                yield from (each.pixels for each in resized if isinstance(each, Decoded))
            advance(1)
