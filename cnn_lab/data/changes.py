"""How a run's data differs from its `split.csv`."""

from dataclasses import dataclass, field

from cnn_lab.data.listing import class_key
from cnn_lab.runs.split import SplitRow
from cnn_lab.system.text import counted, some


@dataclass
class Changes:
    paths: dict[str, list[str]] = field(default_factory=dict)
    """By what happened to them."""

    def add(self, what: str, path: str) -> None:
        self.paths.setdefault(what, []).append(path)

    def __bool__(self) -> bool:
        return bool(self.paths)

    def __str__(self) -> str:
        return "; ".join(
            f"{counted(len(paths), 'image')} {what} ({some(paths, 5)})"
            for what, paths in self.paths.items()
        )


def compare(
    recorded: list[SplitRow], listed: list[SplitRow], digests: dict[str, int]
) -> tuple[list[SplitRow], Changes]:
    """The recorded rows as they are now. `digests` holds the files that can be read."""
    labels = {file.path: file.labels for file in listed}
    known = {row.path for row in recorded}
    newcomers = {digest: path for path, digest in digests.items() if path not in known}
    current, changes = [], Changes()
    for row in recorded:
        path: str | None = row.path
        if row.path not in digests or row.path not in labels:
            path = newcomers.pop(row.digest or -1, None)
            changes.add("moved" if path else "gone or unreadable", row.path)
        if path is None:
            continue
        if row.digest not in (None, digests[path]):
            changes.add("with other content", path)
        if labels[path] != row.labels and _keys(labels[path]) != _keys(row.labels):
            changes.add("with another label", path)
            row = row._replace(labels=labels[path])
        current.append(row if path == row.path else row._replace(path=path))
    return current, changes


def _keys(labels: tuple[str, ...]) -> set[str]:
    return set(map(class_key, labels))
