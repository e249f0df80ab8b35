"""Decode the given images once, into a temporary file, so that they train as files do."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cnn_lab.data.cache import Cached, Entry, check_room
from cnn_lab.data.images import THUMBNAIL, Decoded, Decoding, Source, decode_many
from cnn_lab.data.listing import Files, Listing
from cnn_lab.data.sources.arrays.items import splits_of
from cnn_lab.runs.split import SplitRow
from cnn_lab.settings.data import DataSettings
from cnn_lab.settings.size import Size
from cnn_lab.system.console import progress_bar
from cnn_lab.system.errors import UserError
from cnn_lab.system.own_code import seeded
from cnn_lab.system.storage import data_home

RANDOM = (
    "The Dataset draws at random, and is read only once. "
    "To draw anew at each step, give the random transforms as augment.path."
)


class Reader:
    def __init__(self, data: Any) -> None:
        self._parts = splits_of(data)
        self._rows: list[SplitRow] = []
        self._last: tuple[Decoding, Cached] | None = None

    def files(self, data: DataSettings, size: Size) -> Files:
        def listing(_known: object) -> Listing:
            if not self._rows:  # a Dataset gives a label only with its image
                self._decoded(Decoding.of(data, size)._replace(range=data.range or "unknown"))
            return Listing(list(self._rows), [RANDOM] * any(p.is_random() for p in self._parts))

        training = sum(len(part) for part in self._parts if part.split == "train")
        return Files(Path.cwd(), "data=", listing, training_images=training, decode=self._decode)

    def _decode(self, names: list[str], decoding: Decoding) -> Cached:
        pixels, thumbnails, entries = self._decoded(decoding)
        by_name = {row.path: entry for row, entry in zip(self._rows, entries, strict=True)}
        gone = Entry("", problem="it is not in data=")
        return Cached(pixels, thumbnails, [by_name.get(name, gone) for name in names])

    def _decoded(self, decoding: Decoding) -> Cached:
        if self._last:
            earlier, cached = self._last
            alike = earlier._replace(range=decoding.range) == decoding
            if alike and all(entry.serves("", decoding) for entry in cached.entries):
                return cached
        count = sum(map(len, self._parts))
        (home := data_home()).mkdir(parents=True, exist_ok=True)
        check_room(home, count, decoding.size)
        with tempfile.TemporaryFile(dir=home) as file:  # the mapping outlives it
            pixels = np.asarray(
                np.memmap(file, np.uint8, "w+", shape=(count, *decoding.size.shape))
            )
        cached = Cached(pixels, np.empty((count, *THUMBNAIL.shape), np.uint8), [])
        with seeded(0), progress_bar("Reading images", count) as advance:
            for row, image in enumerate(decode_many(self._images(), decoding, thumbnails=True)):
                if not isinstance(image, Decoded):
                    raise UserError(f"Cannot read {self._rows[row].path} of data=: {image}.")
                pixels[row], cached.thumbnails[row].flat = image.pixels, image.thumbnail  # type: ignore[assignment]
                cached.entries.append(Entry.of("", image, decoding)._replace(row=row))
                advance(1)
        self._last = decoding, cached
        return cached

    def _images(self) -> Iterator[Source]:
        self._rows = []
        for part in self._parts:
            for name, image, labels in part:
                self._rows.append(SplitRow(name, labels, part.split))
                yield image
