"""Find the images in a folder, and read their classes and splits from its layout."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from pathlib import Path

from natsort import natsorted

from cnn_lab.console import counted, some
from cnn_lab.data.listing import SPLIT_WORDS, Listing, class_key
from cnn_lab.errors import UserError
from cnn_lab.runs import SplitName, SplitRow

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp"),
    *(".avif", ".heic", ".heif", ".hif", ".ppm", ".pgm", ".pbm", ".jp2"),
)
MAX_FILES = 10_000_000
# Not TIFF's: a camera's raw files start like one, and would open as their thumbnails.
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM.{4}\0{4}|RIFF.{4}WEBP|.{4}ftyp(avif|hei[cx]|mif1)", re.S
)
_SYSTEM_NAMES = {
    *("__macosx", "__pycache__", "thumbs.db", "@eadir", "$recycle.bin", "lost+found"),
    "system volume information",
}
_SPLIT_FOLDER = re.compile(rf"(?:.*[ _-])?({'|'.join(SPLIT_WORDS)})[ _-]?(?:set|data|images|\d)?")


def find_images(folder: Path) -> Iterator[Path]:
    """Every image below `folder`, in natural order."""
    return (folder / path for path in natsorted(scan(folder)))


def scan(root: Path) -> list[str]:
    """The images' paths, relative to `root` and with forward slashes. Each folder is read once."""
    found: list[str] = []
    real_root = root.resolve()
    seen = set(real_root.parents)
    waiting = deque([("", real_root)])
    while waiting:
        prefix, folder = waiting.popleft()
        if folder in seen:
            continue
        seen.add(folder)
        for entry in _entries(folder):
            if not _is_folder(entry):
                if _is_image(entry):
                    found.append(prefix + entry.name)
            elif entry.is_symlink():  # last, so that a folder is found under its own name
                waiting.append((f"{prefix}{entry.name}/", Path(entry).resolve()))
            else:
                waiting.appendleft((f"{prefix}{entry.name}/", Path(entry)))
        if len(found) > MAX_FILES:
            raise UserError(f"{root} holds more than the limit of {MAX_FILES:,} images.")
    return sorted(found)


def require_folder(root: Path) -> None:
    if root.is_file():
        raise UserError(
            f"data.root={root} is a file, not a folder of images. "
            "Unpack an archive first; for a table of labels, use data=csv data.table=FILE."
        )
    if not root.is_dir():
        raise UserError(f"data.root={root} does not exist. Name the folder that holds the images.")


def list_folder(root: Path, known: Collection[str] = ()) -> Listing:
    """`known` are a trained model's classes, whose folders are never taken for wrappers."""
    require_folder(root)
    tree = _Tree("", scan(root))
    if not tree.paths:
        hint = " For CIFAR-10's .bin files, use data=cifar10." if any(root.glob("*.bin")) else ""
        raise UserError(f"data.root={root} holds no images.{hint}")
    listing = Listing(root, [])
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


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [
                e for e in entries if e.name[0] != "." and e.name.lower() not in _SYSTEM_NAMES
            ]
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    return sorted(visible, key=lambda entry: entry.name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _is_image(entry: os.DirEntry[str]) -> bool:
    by_name = entry.name.lower().endswith(SUFFIXES)
    try:
        if not entry.is_file():  # a broken link is listed, to be reported; a pipe would block
            return by_name and not Path(entry).exists()
        if by_name:
            return True
        with Path(entry).open("rb", buffering=0) as file:
            return bool(_SIGNATURE.match(file.read(12)))
    except OSError:
        return by_name
