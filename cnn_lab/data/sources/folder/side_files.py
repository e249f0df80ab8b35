"""Masks, thumbnails and the like, which lie among a class's images and are named after them."""

import re
from collections import Counter
from collections.abc import Iterator

from cnn_lab.data.listing import Listing
from cnn_lab.runs.result import Skipped
from cnn_lab.runs.split import SplitRow
from cnn_lab.system.text import counted, some

_MARK = re.compile(
    r"(?<![a-z])(masks?|seg(ment(s|ed|ations?))?|gt|ground[ _-]?truths?|labels?|anno(tations?)?"
    r"|trimaps?|superpixels|overlays?|depths?|heat[ _-]?maps?|thumb(nail)?s?|tn|previews?)"
    r"(?![a-z])"
)
_NUMBERED_MARK = re.compile(rf"(?<=[^/][ _-]){_MARK.pattern}[ _-]\d$")
_FILLER = re.compile(r"(?<![^/])(images?|imgs?|photos?|originals?)/|[ _-](image|img)$")
_ENDING = re.compile(r"(.+)([ _.-][a-z]+)")
MANY = 0.2  # of the files


def without_side_files(listing: Listing) -> Listing:
    names = {file.path: _within_class(file) for file in listing.files}
    marked = {path for path, name in names.items() if _MARK.search(name)}
    plain = (file for file in listing.files if file.path not in marked) if marked else ()
    originals = {_key(file, names): file.path for file in plain}
    kept, skipped = [], []
    for file in listing.files:
        if file.path in marked and (original := originals.get(_key(file, names))):
            skipped.append(Skipped(path=file.path, reason=f"a mask or thumbnail of {original}"))
        else:
            kept.append(file)
    notes = [*listing.notes, *_doubts(kept, marked, names)]
    if skipped:
        notes.append(
            f"Left out {counted(len(skipped), 'file')} named as another image's mask or thumbnail: "
            f"{some(file.path for file in skipped)}. data.side_files=keep trains on them."
        )
    return Listing(kept, notes, listing.skipped + skipped)


def _within_class(file: SplitRow) -> str:
    """The path below the class's folder, in lower case and without its suffix."""
    below = f"/{file.path}".partition(f"/{file.labels[0]}/")[2].casefold()
    return below.rpartition(".")[0] or below


def _key(file: SplitRow, names: dict[str, str]) -> tuple[object, ...]:
    """The same for an image and its side files, as for `7`, `7_mask` and `7_mask_2`."""
    unmarked = _MARK.sub("", _NUMBERED_MARK.sub("", names[file.path]))
    words = re.findall(r"[^\W_]+", _FILLER.sub("", unmarked))
    return file.split, file.labels, *words


def _doubts(files: list[SplitRow], marked: set[str], names: dict[str, str]) -> Iterator[str]:
    """Name the files that only look like side files."""
    taken = {(file.labels, names[file.path]) for file in files}
    matches = ((file, _ENDING.fullmatch(names[file.path])) for file in files)
    endings = Counter(m[2] for file, m in matches if m and (file.labels, m[1]) in taken)
    for ending, count in endings.most_common(1):
        if count >= MANY * len(files):
            yield (
                f"{count:,} files have another image's name with {ending!r} added. "
                "If they are not samples of their class, move them away."
            )
    rest = [file.path for file in files if file.path in marked]
    # Where the word describes the pictures, as in a class of masks, it is in one class alone.
    if len({file.labels for file in files if file.path in marked}) > 1 and len(rest) < len(files):
        yield (
            f"By their names, {counted(len(rest), 'file')} may be masks or thumbnails: "
            f"{some(rest)}. If so, move them away."
        )
