"""Find the image files below a folder."""

import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from cnn_lab.system.errors import UserError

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
_TOOL_FOLDER = re.compile(
    r"\.(git|svn|hg|bzr|dvc|[tn]ox|v?env|vs|idea|vscode|npm|ssh|tmp|old|bak|cache|ipynb_checkpoints"
    r"|thumb.*|d?trash.*|apple.*|spotlight.*|temporary.*|document.*|picasa.*|fseventsd|sync|st(folder|versions)"
    r"|[_@].*|.*_cache)",
    re.I,
)
_CLASS_WITH_A_DOT = re.compile(r"\.(\d.*|.* .*|[A-Z]+|\w{1,3})")  # .22, .45 ACP, .NET, .jpg


def find_images(folder: Path) -> Iterator[Path]:
    """Every image below `folder`, in natural order."""
    from natsort import natsorted  # checking settings does not wait for it

    return (folder / path for path in natsorted(scan(folder)))


def scan(root: Path, hidden: list[str] | None = None) -> list[str]:
    """The images' paths, relative to `root` and with forward slashes. Each folder is read once.

    `hidden` is given the folders that were passed over, unless a known tool made them.
    """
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
                if entry.name[0] != "." and _is_image(entry):
                    found.append(prefix + entry.name)
            elif _TOOL_FOLDER.fullmatch(entry.name):
                pass
            elif entry.name[0] == "." and not _CLASS_WITH_A_DOT.fullmatch(entry.name):
                if hidden is not None:
                    hidden.append(prefix + entry.name)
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


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [e for e in entries if e.name.lower() not in _SYSTEM_NAMES]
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
