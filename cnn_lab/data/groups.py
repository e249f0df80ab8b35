"""Groups: images that must stay on one side of a split, as the user names them or as copies."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from cnn_lab.data.listing import Listing, class_key
from cnn_lab.runs.split import SplitRow
from cnn_lab.system.errors import UserError
from cnn_lab.system.text import counted

LEAST_GROUPS = 20  # that copies may shrink a large set to
LARGEST_BURST = 32
CLOSEST = 0.997


def named(listing: Listing, setting: str | None) -> Listing:
    """Apply `data.group`, unless the source has found its column."""
    if setting is None or setting == "none" or any(file.group for file in listing.files):
        return listing
    classes = {class_key(name) for file in listing.files for name in file.labels}
    name_of = partial(_subfolder, classes) if setting == "folder" else _matcher(setting)
    files = [file._replace(group=name_of(file)) for file in listing.files]
    names = [file.group for file in files if file.group]
    if not names:
        raise UserError(
            f"data.group={setting} puts no image in a group; a path reads {files[0].path}. Give a "
            "column of the table, `folder` for subfolders of the classes, or a regular expression."
        )
    note = f"Groups: {len(set(names)):,} by data.group={setting}, such as {names[0]}."
    if alone := len(files) - len(names):
        note += f" It gives no group to {counted(alone, 'image')}."
    return replace(listing, files=files, notes=[*listing.notes, note])


def _subfolder(classes: set[str], file: SplitRow) -> str | None:
    """The folder below the class's or, where no folder is named after the class, the last."""
    folders = file.path.split("/")[:-1]
    for depth, name in enumerate(folders):
        if class_key(name) in classes:
            return next(iter(folders[depth + 1 :]), None)
    return folders[-1] if folders else None


def _matcher(pattern: str) -> Callable[[SplitRow], str | None]:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(f"data.group={pattern} is no regular expression: {error}.") from error

    def match(file: SplitRow) -> str | None:
        found = expression.search(file.path)
        return found and ("/".join(filter(None, found.groups())) or found[0])

    return match


def joined(groups: Sequence[str], pairs: np.ndarray, similarities: np.ndarray) -> list[str]:
    """Each image's group, once the groups of each pair are one. The first by name stands for all.

    A long chain of pairs is a set of look-alikes and not a burst, so only its closest are joined.
    """
    names = sorted(set(groups))
    number_of = {name: number for number, name in enumerate(names)}
    numbers = np.array([number_of[name] for name in groups])
    most = max(len(names) // LEAST_GROUPS, min(len(names) // 5, LARGEST_BURST))
    roots = _roots(len(names), numbers[pairs], most=len(names))
    in_chain = np.bincount(roots)[roots[numbers[pairs[:, 0]]]] > most
    roots = _roots(len(names), numbers[pairs[~in_chain | (similarities >= CLOSEST)]], most)
    return [names[root] for root in roots[numbers].tolist()]


def _roots(count: int, pairs: np.ndarray, most: int) -> np.ndarray:
    """For each number, the lowest that the pairs join it to, in sets of at most `most`."""
    parents, sizes = list(range(count)), [1] * count

    def root(number: int) -> int:
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    for pair in pairs.tolist():
        low, high = sorted(map(root, pair))
        if low != high and sizes[low] + sizes[high] <= most:
            parents[high] = low
            sizes[low] += sizes[high]
    return np.array([root(number) for number in range(count)])
