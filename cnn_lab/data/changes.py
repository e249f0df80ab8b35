"""How a run's data differs from its `split.csv`."""

from collections import defaultdict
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
    intact = {row.path for row in recorded if row.digest in (None, digests.get(row.path))}
    known, elsewhere = {row.digest for row in recorded}, defaultdict(list)
    for other in sorted(digests.keys() - intact, reverse=True):
        elsewhere[digests[other]].append(other)
    current, changes = [], Changes()
    for row in recorded:
        path, present = row.path, row.path in digests and row.path in labels
        if not (present and path in intact):
            # An image is its content. After files are renumbered, its path holds another.
            if paths := elsewhere.get(row.digest or -1):
                changes.add("moved", path)
                path = paths.pop()
            elif present and digests[path] not in known:
                changes.add("with other content", path)
            else:
                changes.add("gone, unreadable or replaced", path)
                continue
        if labels[path] != row.labels and _keys(labels[path]) != _keys(row.labels):
            changes.add("with another label", path)
            row = row._replace(labels=labels[path])
        current.append(row if path == row.path else row._replace(path=path))
    return current, changes


def newly_scored(
    recorded: list[SplitRow],
    current: list[SplitRow],
    listed: list[SplitRow],
    digests: dict[str, int],
    changes: Changes,
) -> list[SplitRow]:
    """The images that were added to the user's own splits. All additions go into `changes`."""
    taken, group_of = {row.path for row in current}, {row.digest: row.group for row in recorded}
    splits, added = {row.split for row in recorded} - {"train"} | {"test"}, []
    for file in (file for file in listed if file.path in digests and file.path not in taken):
        is_scored = file.split in splits
        changes.add("added and scored" if is_scored else "added and left out", file.path)
        if is_scored:
            added.append(file._replace(group=group_of.get(digests[file.path], file.group)))
    return added


def _keys(labels: tuple[str, ...]) -> set[str]:
    return set(map(class_key, labels))
