"""`data=folder`: the classes and the splits follow from the folders' names."""

import re
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Literal

from cnn_lab.data.listing import SPLIT_WORDS, Files, Listing, class_key
from cnn_lab.data.scan import require_folder, scan
from cnn_lab.runs.split import SplitName, SplitRow
from cnn_lab.settings.base import AbsolutePath
from cnn_lab.settings.data import DataSettings
from cnn_lab.settings.size import Size
from cnn_lab.system.errors import UserError
from cnn_lab.system.text import counted, some

_SPLIT_FOLDER = re.compile(rf"(?:.*[ _-])?({'|'.join(SPLIT_WORDS)})[ _-]?(?:set|data|images|\d)?")


class Folder(DataSettings):
    type: Literal["folder"] = "folder"
    root: AbsolutePath
    """A folder that holds one folder of images per class."""


def read(data: Folder, size: Size) -> Files:
    return Files(data.root, f"data.root={data.root}", partial(_list, data.root))


def _list(root: Path, known: Collection[str]) -> Listing:
    """`known` are a trained model's classes, whose folders are never taken for wrappers."""
    require_folder(root)
    tree = _Tree("", scan(root))
    if not tree.paths:
        hint = " For CIFAR-10's .bin files, use data=cifar10." if any(root.glob("*.bin")) else ""
        raise UserError(f"data.root={root} holds no images.{hint}")
    listing = Listing([])
    keys = {class_key(name) for name in known}
    top = tree.unwrapped(keys)
    for split, branch in _splits(top, keys) or [("train", top)]:
        for name, folder in branch.folders.items():
            listing.files += [SplitRow(path, (name,), split) for path in folder.paths]
    if not listing.files:
        raise UserError(
            f"The images in data.root={root} are not in class folders. Put them in one folder per "
            "class, name the folder above this one, or label them with data=csv data.table=FILE."
        )
    if len(listing.files) < len(tree.paths):
        unused = sorted(set(tree.paths) - {file.path for file in listing.files})
        listing.notes.append(
            f"Left out {counted(len(unused), 'image')} outside the class folders: {some(unused)}."
        )
    return listing


class _Tree:
    """The images below one folder."""

    def __init__(self, prefix: str, paths: list[str]) -> None:
        self.prefix, self.paths = prefix, paths

    @property
    def folders(self) -> dict[str, "_Tree"]:
        groups = defaultdict(list)
        for path in self.paths:
            name, slash, _ = path[len(self.prefix) :].partition("/")
            if slash:
                groups[name].append(path)
        return {name: _Tree(f"{self.prefix}{name}/", paths) for name, paths in groups.items()}

    @property
    def labelled(self) -> bool:
        """Whether most of the images are in subfolders."""
        return 2 * sum(len(folder.paths) for folder in self.folders.values()) > len(self.paths)

    def unwrapped(self, classes: Collection[str]) -> "_Tree":
        """Step into the lone folders that unzipping leaves."""
        folders = self.folders
        if len(folders) == 1:
            ((name, inner),) = folders.items()
            if inner.labelled and class_key(name) not in classes:
                return inner.unwrapped(classes)
        return self


def _splits(top: _Tree, known: set[str]) -> list[tuple[SplitName, _Tree]] | None:
    """The labelled splits, or None if the folders in `top` are classes; one may be `train`."""
    folders = top.folders
    named = [
        (SPLIT_WORDS[match[1]], folder)
        for name, folder in folders.items()
        if (match := _SPLIT_FOLDER.fullmatch(name.casefold())) and class_key(name) not in known
    ]
    training = [folder.unwrapped(known) for split, folder in named if split == "train"]
    classes = known | {class_key(n) for f in training if f.labelled for n in f.folders}
    beside_classes = len(named) < len(folders) and (len(classes) < 2 or not training)
    # `steam_train/` and `toy_train/` are classes; a flat `train/` and `test/` are not.
    alike = len({split for split, _ in named}) < 2 and not any(f.labelled for _, f in named)
    if beside_classes or alike:
        return None
    branches = [(split, folder.unwrapped(classes)) for split, folder in named]
    return [
        (split, branch)
        for split, branch in branches
        # `test/unknown/` and `test/test/` hold unlabelled images, as a flat `test/` does.
        if branch.labelled
        and (len(names := branch.folders) > 1 or class_key(next(iter(names))) in classes)
    ] or [("train", _Tree("", []))]
