"""Which folders are classes, and which are splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from cnn_lab.data.listing import SPLIT_WORDS, Listing, class_key
from cnn_lab.data.scan import require_folder, scan
from cnn_lab.data.sources.folder.settings import Folder
from cnn_lab.data.sources.folder.side_files import without_side_files
from cnn_lab.runs.split import SplitName, SplitRow
from cnn_lab.system.errors import UserError
from cnn_lab.system.text import command, counted, some

_SPLIT_FOLDER = re.compile(rf"(?:.*[ _-])?({'|'.join(SPLIT_WORDS)})[ _-]?(?:set|data|images|\d)?")
_FOLD_FOLDER = re.compile(
    r"(k?fold|split|cv|partition|subset|shard)[ _-]?(\d+|[a-z])|\d+[ _-]?fold"
)
_PART_FOLDER = re.compile(
    r"(part|batch|set|chunk|site|hospital|cent(er|re)|patient|subject|session|day|run|cam(era)?)"
    r"[ _-]?(\d+|[a-z])|(19|20)\d\d([ _-]?\d\d){0,2}"
)
_TRUTH_FOLDER = re.compile(r"ground[ _-]?truths?|annotations?|segmentations?")
_MASK_FOLDER = re.compile(r"masks?|labels?|gt|thumb(nail)?s")
_IMAGE_FOLDER = re.compile(r"(jpeg)?images?|imgs?")


def list_folders(data: Folder, known: Collection[str]) -> Listing:
    """`known` are a trained model's classes, whose folders are never taken for anything else."""
    require_folder(root := data.root)
    hidden: list[str] = []
    tree = _Tree("", scan(root, hidden))
    listing = Listing([], list(_on_hidden(root, hidden)))
    if not tree.paths:
        hint = " For CIFAR-10's .bin files, use data=cifar10." if any(root.glob("*.bin")) else ""
        raise UserError(" ".join([f"data.root={root} holds no images.{hint}", *listing.notes]))
    if data.class_depth:
        listing.files = list(_at_depth(tree.paths, data.class_depth))
    else:
        keys = {class_key(name) for name in known}
        top = tree.unwrapped(keys)
        for split, branch in _splits(top, keys) or [("train", top)]:
            if not keys.issuperset(map(class_key, branch.folders)):
                _require_classes(branch, root)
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
    return without_side_files(listing) if data.side_files == "skip" else listing


def _on_hidden(root: Path, hidden: list[str]) -> Iterator[str]:
    if filled := [folder for folder in hidden if scan(root / folder)]:
        yield (
            f"Left out the images in {counted(len(filled), 'hidden folder')}: {some(filled)}. "
            "To use one, rename it without its dot."
        )


def _at_depth(paths: list[str], depth: int) -> Iterator[SplitRow]:
    """Folders above the classes may name a split, and their ground truth is left out."""
    for path in paths:
        if len(folders := path.split("/")[:-1]) >= depth:
            above = [name.casefold() for name in folders[: depth - 1]]
            if not any(_TRUTH_FOLDER.fullmatch(n) or _MASK_FOLDER.fullmatch(n) for n in above):
                sides = filter(None, map(_split_of, reversed(above)))
                yield SplitRow(path, (folders[depth - 1],), next(sides, "train"))


def _split_of(name: str) -> SplitName | None:
    match = _SPLIT_FOLDER.fullmatch(name.casefold())
    return SPLIT_WORDS[match[1]] if match else None


def _require_classes(branch: "_Tree", root: Path) -> None:
    folders = branch.folders
    inner = Counter(name for folder in folders.values() for name in folder.folders)

    def named(pattern: re.Pattern[str]) -> list[str]:
        return [name for name in folders if pattern.fullmatch(name.casefold())]

    splits = [name for name in folders if name.casefold() in SPLIT_WORDS]
    shared = sum(count > 1 for count in inner.values()) > 1
    beside_images = splits or named(_IMAGE_FOLDER)
    found = {
        "splits": splits if len(splits) > 1 else [],
        "folds": named(_FOLD_FOLDER) if len(named(_FOLD_FOLDER)) > 1 else [],
        "parts of one set": named(_PART_FOLDER) if shared else [],
        "ground truth": named(_TRUTH_FOLDER) + (named(_MASK_FOLDER) if beside_images else []),
    }
    if not any(found.values()):
        return
    depth = branch.prefix.count("/") + 1
    what = " and ".join(f"{kind} ({some(names)})" for kind, names in found.items() if names)
    remedy = "Label the images with a table, as in data=csv data.table=FILE."
    if inner:
        fullest = max(
            folders, key=lambda name: (not _TRUTH_FOLDER.match(name), len(folders[name].folders))
        )
        remedy = (
            f"Inside them are {some(inner, 6)}. If those are the classes, take them from all these "
            f"folders with data.class_depth={depth + 1}, or from one with "
            f"{command(f'data.root={root / branch.prefix / fullest}')}."
        )
    raise UserError(
        f"The folders in {root / branch.prefix} are not classes: they name {what}. {remedy} "
        f"If they are classes after all, set data.class_depth={depth}."
    )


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
        (split, folder)
        for name, folder in folders.items()
        if (split := _split_of(name)) and class_key(name) not in known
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
