import hashlib
import http.server
import shutil
import tarfile
import threading
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cnn_lab.data import cache, sources
from cnn_lab.data.sources import load_dataset, load_for_scoring
from cnn_lab.data.sources.cifar10 import Cifar10
from cnn_lab.data.sources.cifar10 import archive as cifar
from cnn_lab.data.sources.cifar10.records import CLASSES, RECORD_BYTES
from cnn_lab.settings.size import Size
from cnn_lab.system import download
from cnn_lab.system.errors import UserError
from cnn_lab.task import make_task

COUNTS = {"train": 90, "val": 10, "test": 20}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("CNN_LAB_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(download, "PAUSES", (0, 0))
    return tmp_path / "home"


@pytest.fixture
def batches(tmp_path):
    folder = tmp_path / "data" / cifar.FOLDER
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for name in cifar.OFFICIAL_SHA256:
        records = rng.integers(256, size=(20, RECORD_BYTES), dtype=np.uint8)
        records[:, 0] = np.arange(20) % 10
        records.tofile(folder / name)
    return folder


@pytest.fixture
def archive(batches, tmp_path):
    return Path(shutil.make_archive(tmp_path / "cifar-10-binary", "gztar", batches.parent))


@pytest.fixture
def server(archive):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = b"<html>Sign in</html>" if self.path == "/portal" else archive.read_bytes()
            asked = self.headers["Range"] if self.path != "/no_ranges" else None
            start = int(asked[len("bytes=") : -1]) if asked else 0
            served.starts.append(start)
            fault = served.faults.pop(0) if served.faults else None
            if self.path == "/gone" or fault == "busy" or start >= len(body):
                return self.send_error(404 if self.path == "/gone" else 503 if fault else 416)
            self.send_response(206 if asked else 200)
            self.send_header("Content-Length", str(len(body) - start))
            self.send_header("Content-Encoding", "gzip")  # as some servers say of any .gz file
            self.end_headers()
            self.wfile.write(body[start:][: 1000 if fault else None])
            if fault == "stall":
                self.rfile.read()  # until the client gives up

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.starts, served.faults = [], []
        served.url = f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def left_in(home):
    return [path.name for path in home.iterdir() if path.suffix != ".lock"]


def test_records_are_planes_of_red_green_and_blue(batches):
    dataset = load_dataset(Cifar10(root=batches), 32)
    assert dataset.counts == COUNTS and dataset.class_counts("val").tolist() == [1] * 10
    record, row = (batches / "test_batch.bin").read_bytes()[3073:], dataset.splits["test"][1]
    assert dataset.labels[row] == record[0] == 1
    assert dataset.pixels[row, 2, 5].tolist() == [record[1 + 1024 * c + 69] for c in range(3)]
    shrunk = load_dataset(Cifar10(root=batches), 1)
    np.testing.assert_allclose(shrunk.pixels.mean(), dataset.pixels.mean(), atol=1)


def test_root_is_the_folder_its_parent_or_the_archive(batches, archive):
    expected = load_dataset(Cifar10(root=batches), 32).pixels
    for root in (batches.parent, archive, archive.parent):
        np.testing.assert_array_equal(load_dataset(Cifar10(root=root), 32).pixels, expected)


def test_changed_files_are_read_again(batches):
    load_dataset(Cifar10(root=batches), 32)
    (batches / "test_batch.bin").write_bytes(bytes(20 * 3073))
    assert not load_dataset(Cifar10(root=batches), 32).pixels[100:].any()


def test_zeros_in_the_cache_are_noticed_whatever_its_stamp_says(batches, home, monkeypatch):
    monkeypatch.setattr(cache, "stamp", lambda file: "unchanged")
    pixels = load_dataset(Cifar10(root=batches), 32).pixels.copy()
    (file,) = home.rglob("*.pixels")
    with file.open("r+b") as opened:
        opened.write(bytes(pixels.nbytes // 2))
    sources._load_last.cache_clear()  # as in a new process
    assert np.array_equal(load_dataset(Cifar10(root=batches), 32).pixels, pixels)


def test_scoring_matches_classes_by_name(batches):
    dataset = load_for_scoring(Cifar10(root=batches), Size(32, 32), make_task(CLASSES[::-1], False))
    assert dataset.counts["test"] == 120 and dataset.labels[:2].tolist() == [9, 8]


@pytest.mark.parametrize(
    ("content", "message"),
    [(bytes(5000), "5,000 bytes"), (b"", "0 bytes"), (b"\x0a" * 3073, "label 10"), (None, "lacks")],
    ids=["cut", "empty", "label", "missing"],
)
def test_a_bad_file_is_refused_by_name(batches, content, message):
    file = batches / "data_batch_3.bin"
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises(UserError, match=message) as refusal:
        load_dataset(Cifar10(root=batches), 32)
    assert file.name in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cifar-10-batches-py/data_batch_1", "pickle"),
        ("cifar-100-binary/train.bin", "CIFAR-100"),
        ("cats/1.png", "data=folder"),
    ],
)
def test_other_data_is_recognised(tmp_path, name, message):
    file = tmp_path / "other" / name
    file.parent.mkdir(parents=True)
    Image.new("L", (1, 1)).save(file, "PNG")
    with tarfile.open(tmp_path / "other.tar.gz", "w:gz") as tar:
        tar.add(file, name)
    for root in (tmp_path / "other", file.parent, tmp_path / "other.tar.gz"):
        with pytest.raises(UserError, match=message):
            load_dataset(Cifar10(root=root), 32)


def test_it_downloads_once(server, archive):
    data = Cifar10(url=server.url, sha256=sha256(archive))
    assert load_dataset(data, 32).counts == load_dataset(data, 32).counts == COUNTS
    assert server.starts == [0]


def test_any_archive_of_the_official_files_passes(server, batches, monkeypatch):
    monkeypatch.setattr(
        cifar, "OFFICIAL_SHA256", {f.name: sha256(f) for f in sorted(batches.iterdir())}
    )
    assert load_dataset(Cifar10(url=server.url), 32).counts == COUNTS


@pytest.mark.parametrize(
    ("path", "checksum", "message"),
    [
        ("/", None, "checksum"),
        ("/", "a" * 64, "not data.sha256"),
        ("/gone", None, "Not Found"),
        ("/portal", None, "damaged"),
    ],
)
def test_a_bad_download_leaves_nothing(server, home, path, checksum, message):
    with pytest.raises(UserError, match=message):
        load_dataset(Cifar10(url=server.url + path, sha256=checksum), 32)
    assert left_in(home) == []


@pytest.mark.parametrize(
    ("path", "faults", "starts"),
    [
        ("/", ["cut", "stall", "busy", "cut", "cut"], [0, 1000, 2000, 2000, 3000, 4000]),
        ("/no_ranges", ["cut", "cut"], [0, 0, 0]),
    ],
)
def test_a_download_is_tried_again(server, archive, home, monkeypatch, path, faults, starts):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 1)
    server.faults = faults
    assert load_dataset(Cifar10(url=server.url + path, sha256=sha256(archive)), 32).counts == COUNTS
    assert server.starts == starts
    assert not list(home.glob(".*.partial"))


def test_a_download_that_failed_goes_on_the_next_time(server, archive):
    data, server.faults = Cifar10(url=server.url, sha256=sha256(archive)), ["cut", "busy", "busy"]
    with pytest.raises(UserError, match=r"stopped after 1,000 bytes, which are kept.*503"):
        load_dataset(data, 32)
    assert load_dataset(data, 32).counts == COUNTS
    assert server.starts == [0, 1000, 1000, 1000]


@pytest.mark.parametrize("moment", ["downloading", "unpacking"])
def test_a_download_goes_on_after_ctrl_c(server, archive, monkeypatch, moment):
    def press_ctrl_c(*_, **__):
        raise KeyboardInterrupt

    data = Cifar10(url=server.url, sha256=sha256(archive))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if moment == "downloading":
            server.faults = ["cut"]
            patch.setattr(download, "progress_bar", lambda *_: nullcontext(press_ctrl_c))
        else:
            patch.setattr(cifar, "_extract", press_ctrl_c)
        load_dataset(data, 32)
    assert load_dataset(data, 32).counts == COUNTS
    assert server.starts == [0, 1000 if moment == "downloading" else archive.stat().st_size]


def test_a_file_address_works_and_a_download_has_a_limit(archive, home, monkeypatch):
    data = Cifar10(url=archive.as_uri(), sha256=sha256(archive))
    with monkeypatch.context() as patch, pytest.raises(UserError, match="larger than"):
        patch.setattr(cifar, "MAX_BYTES", 1000)
        load_dataset(data, 32)
    assert left_in(home) == []
    assert load_dataset(data, 32).counts == COUNTS


def test_offline_it_says_where_to_put_the_archive(home, archive, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.1)
    with http.server.HTTPServer(("127.0.0.1", 0), None) as silent:
        data = Cifar10(url=f"http://127.0.0.1:{silent.server_port}", sha256=sha256(archive))
        with pytest.raises(UserError, match="data=demo") as refusal:
            load_dataset(data, 32)
        assert str(home / cifar.ARCHIVE) in str(refusal.value)
        shutil.copy(archive, home / cifar.ARCHIVE)
        assert load_dataset(data, 32).counts == COUNTS
