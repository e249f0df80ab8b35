"""Find the image that a table's cell names."""

import os
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from cnn_lab.data.listing import folded
from cnn_lab.data.scan import SUFFIXES, scan
from cnn_lab.data.spreadsheet import whole_number
from cnn_lab.system.storage import from_cell

MAX_PATH = 4096
_ADDRESS = re.compile(r"[a-z][a-z\d+]+://|/data/(upload|local-files)/")
_UPLOAD_PREFIX = re.compile(r"^[\da-f]{8}-")


class ImageFinder:
    """Finds the files that a cell may mean: by path, or else by its end, with or without suffix."""

    def __init__(self, root: Path) -> None:
        self.root, self.paths = root, set(scan(root))

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in sorted(self.paths):
            parts = folded(path).split("/")
            stem = parts[-1].rpartition(".")[0]
            for ending in {parts[-1], stem} - {""}:
                index["/" + "/".join([*parts[:-1], ending])].append(path)
                for start in range(len(parts)):
                    index["/".join([*parts[start:-1], ending])].append(path)
        return index

    def find(self, cell: str) -> list[str]:
        if cell in self.paths:
            return [cell]
        if len(cell) > MAX_PATH:
            return []
        name = from_cell(cell).replace("\\", "/").removeprefix("./")
        name = name.removeprefix(f"{self.root.as_posix()}/")
        if name in self.paths or ("/" in name and _is_image_file(self.root / name)):
            return [name]
        if _ADDRESS.match(name):
            return self._served(name)
        if re.match(r"/|[A-Za-z]:/", name):  # from another machine: its end may lie in the root
            return [end for end in _ends(name) if end in self.paths][:1]
        key = folded(whole_number(name)).removeprefix(f"{folded(self.root.name)}/")
        return self._by_ending.get(f"/{key}") or self._by_ending.get(key, [])

    def _served(self, address: str) -> list[str]:
        """A labelling tool's address for a file. Nothing is fetched."""
        try:
            parts = urlsplit(address)
        except ValueError:
            return []
        path = parse_qs(parts.query).get("d", [unquote(parts.path)])[0].replace("\\", "/")
        ends = _ends(f"/{path}")
        if "/upload/" in path:  # the server has put the file in a folder of its own, and renamed it
            uploaded = _UPLOAD_PREFIX.sub("", ends[-1])
            keys = [ends[-1], uploaded, uploaded.replace("_", " ")]
        else:  # by its name alone, only a file in the root itself: cats/1.jpg is not dogs/1.jpg
            keys = [*(f"/{end}" for end in ends), ends[0]]
        return next(filter(None, (self._by_ending.get(folded(key)) for key in keys)), [])


def _ends(path: str) -> list[str]:
    """What follows each slash, the longest first."""
    return [path[slash.end() :] for slash in re.finditer("/+", path)]


def _is_image_file(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and os.path.isfile(path)  # noqa: PTH113 - never raises
