"""Find CIFAR-10's binary files, or download and unpack their archive."""

import hashlib
import re
import shutil
import tarfile
import zlib
from pathlib import Path

from cnn_lab.data.cache import stamp
from cnn_lab.data.home import whole_folder, writing
from cnn_lab.data.scan import scan
from cnn_lab.data.sources.cifar10.settings import Cifar10
from cnn_lab.system.errors import UserError
from cnn_lab.system.storage import data_home

FOLDER = "cifar-10-batches-bin"
ARCHIVE = "cifar-10-binary.tar.gz"
MAX_BYTES = 2 * 10**9
"""For a download and for what an archive holds; the official files are 184 MB."""
OFFICIAL_SHA256 = {
    "data_batch_1.bin": "cee916563c9f80d84e3cc88e17fdc0941787f1244f00a67874d45b261883ada5",
    "data_batch_2.bin": "a591ca11fa1708a91ee40f54b3da4784ccd871ecf2137de63f51ada8b3fa57ed",
    "data_batch_3.bin": "bbe8596564c0f86427f876058170b84dac6670ddf06d79402899d93ceea26f67",
    "data_batch_4.bin": "014e562d6e23c72197cc727519169a60359f5eccd8945ad5a09d710285ff4e48",
    "data_batch_5.bin": "755304fc0b379caeae8c14f0dac912fbc7d6cd469eb67a1029a08a39453a9add",
    "test_batch.bin": "8e2eb146ae340b09e24670f29cabc6326dba54da8789dab6768acf480273f65b",
}
_OTHER_EDITIONS = {
    r"data_batch_\d|test_batch": "the Python (pickle) edition of CIFAR-10",
    r"(data_batch_\d|test_batch)\.mat": "the Matlab edition of CIFAR-10",
    r"(train|test)\.bin|fine_label_names\.txt|meta|cifar-100.*": "CIFAR-100",
}


def locate(data: Cifar10) -> Path:
    """The folder that holds the `.bin` files."""
    root = data.root
    if root is None:
        folder = data_home() / FOLDER
        if not _has_batches(folder):
            with writing(folder):
                if not _has_batches(folder):  # another job may have fetched it meanwhile
                    _fetch(data, folder)
        return folder
    if not root.exists():
        raise UserError(
            f"data.root={root} does not exist. Leave data.root out to download CIFAR-10; "
            "for your own images, use data=folder."
        )
    for folder in (root, root / FOLDER):
        if _has_batches(folder):
            return folder
    archive = root if root.is_file() else root / ARCHIVE
    if archive.is_file():
        name = hashlib.sha256(f"{archive!r} {stamp(archive)}".encode()).hexdigest()[:16]
        with writing(folder := data_home() / "unpacked" / name):
            if not _has_batches(folder):
                _unpack(archive, folder, str(archive), official=False)
        return folder
    _refuse_other_editions(str(root), [p.name for p in (*root.glob("*"), *root.glob("cifar*/*"))])
    if scan(root):
        raise UserError(f"data.root={root} holds images, not CIFAR-10's files. Add data=folder.")
    raise UserError(f"data.root={root} holds neither data_batch_1.bin, {FOLDER} nor {ARCHIVE}.")


def _has_batches(folder: Path) -> bool:
    return any((folder / name).exists() for name in OFFICIAL_SHA256)


def _refuse_other_editions(source: str, names: list[str]) -> None:
    for pattern, edition in _OTHER_EDITIONS.items():
        if any(re.fullmatch(pattern, name) for name in names):
            raise UserError(
                f"{source} holds {edition}, but data=cifar10 reads the binary edition of "
                f"CIFAR-10, {ARCHIVE}. Leave data.root out to download that."
            )


def _fetch(data: Cifar10, folder: Path) -> None:
    """Fill `folder` from an archive that the user put beside it, or else from `data.url`."""
    if (placed := folder.with_name(ARCHIVE)).is_file():
        return _check_and_unpack(data, placed, folder, str(placed))
    # Named by its address, so that only the same download goes on from it.
    address = hashlib.sha256(ascii(data.url).encode()).hexdigest()[:16]
    partial = folder.with_name(f".{ARCHIVE}.{address}.partial")
    _download(data.url, partial, placed)
    try:
        _check_and_unpack(data, partial, folder, data.url)
    except UserError:
        partial.unlink()
        raise
    for leftover in folder.parent.glob(f".{ARCHIVE}*.partial"):
        leftover.unlink()


def _check_and_unpack(data: Cifar10, archive: Path, folder: Path, source: str) -> None:
    if data.sha256 and (found := _sha256(archive)) != data.sha256.lower():
        raise UserError(f"The checksum of {source} is {found}, not data.sha256={data.sha256}.")
    _unpack(archive, folder, source, official=not data.sha256)


def _download(url: str, target: Path, by_hand: Path) -> None:
    from cnn_lab.system.download import DownloadError, download

    try:
        download(url, target, "Downloading CIFAR-10", MAX_BYTES)
    except DownloadError as error:
        if target.exists() and not target.stat().st_size:
            target.unlink()
        raise UserError(
            f"CIFAR-10 could not be downloaded from {url}: {error}. Try again, or fetch it "
            f"elsewhere and save it as {by_hand}. data=demo needs no download."
        ) from error


def _unpack(archive: Path, folder: Path, source: str, official: bool) -> None:
    """Only the six known names are written."""
    with whole_folder(folder) as partial:
        names = _extract(archive, partial, source)
        if not _has_batches(partial):
            _refuse_other_editions(source, names)
            raise UserError(f"{source} holds no data_batch_1.bin. For images, use data=folder.")
        for name, digest in OFFICIAL_SHA256.items() if official else ():
            if not (partial / name).exists() or _sha256(partial / name) != digest:
                raise UserError(
                    f"{name} from {source} is missing or fails CIFAR-10's checksum. Fetch it "
                    "again or, if it is another archive on purpose, give its data.sha256."
                )


def _extract(archive: Path, folder: Path, source: str) -> list[str]:
    names, total = [], 0
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                names.append(name := member.name.rpartition("/")[2])
                if (total := total + member.size) > MAX_BYTES:
                    raise UserError(f"{source} unpacks to more than {MAX_BYTES / 1e9:g} GB.")
                if (
                    name in OFFICIAL_SHA256
                    and member.isfile()
                    and (content := tar.extractfile(member))
                ):
                    with (folder / name).open("wb") as file:
                        shutil.copyfileobj(content, file)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise UserError(
            f"{source} is damaged, or is not {ARCHIVE}, so it has no checksum to pass. "
            "Fetch it again. For your own images, unpack them and use data=folder."
        ) from error
    return names


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
