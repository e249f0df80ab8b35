import itertools
import os
import platform
import shutil
import subprocess
import sys
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from cnn_lab.data.lots import dealt, drawn
from cnn_lab.data.scan import find_images
from cnn_lab.data.sources import load_dataset, load_for_scoring
from cnn_lab.data.sources.demo import Demo
from cnn_lab.data.sources.folder import Folder
from cnn_lab.settings.size import Size
from cnn_lab.system.errors import UserError
from cnn_lab.task import make_task


def noise(name):
    return np.random.default_rng(zlib.crc32(name.encode())).integers(256, size=(8, 8, 3), dtype="B")


def make(root, *folders, count=10):
    """Each folder gets `count` different images."""
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            Image.fromarray(noise(f"{folder}/{number}")).save(root / folder / f"{number}.png")
    return root


def load(root, size=8, **settings):
    return load_dataset(Folder(root=root, **settings), size)


def contents(dataset):
    return dataset.classes, {
        split: (dataset.pixels[rows].tobytes(), dataset.labels[rows].tolist())
        for split, rows in dataset.splits.items()
    }


def paths(dataset, split):
    return [dataset.paths[row] for row in dataset.splits[split]]


def link(path, target):
    try:
        path.symlink_to(target)
    except OSError:
        pytest.skip("this account cannot make symbolic links")


def test_a_messy_copy_gives_the_same_data_in_the_same_order(tmp_path):
    clean = make(tmp_path / "clean", "cat", "crème", "dog")
    messy = tmp_path / "messy (1)" / "unzipped"
    forms = [("PNG", "PNG"), ("jpg", "BMP"), ("tif", "TIFF"), ("", "PNG"), ("dat", "PNG")]
    for index, path in enumerate(sorted(clean.glob("*/*"), reverse=True)):
        suffix, kind = forms[index % len(forms)]
        folder = messy / unicodedata.normalize("NFD", path.parent.name) / ("2024/May" * (index % 2))
        folder.mkdir(parents=True, exist_ok=True)
        Image.open(path).save(folder / f"照片 {index}.{suffix}".rstrip("."), kind)
    make(messy, ".git", "cat/.ipynb_checkpoints", "../__MACOSX/unzipped/cat", count=1)
    for junk in ("cat/._0.jpg", "cat/Thumbs.db", "cat/notes.txt", "LICENSE", "dog/broken.jpg"):
        (messy / junk).write_text("junk")
    (messy / "empty").mkdir()
    (messy / "unreadable").mkdir()
    (messy / "unreadable" / "a.png").touch()

    dataset = load(messy.parent)
    assert contents(dataset) == contents(load(clean))
    assert dataset.counts == {"train": 27, "val": 3, "test": 0}
    assert [(file.path, file.reason) for file in dataset.skipped] == [
        ("unzipped/dog/broken.jpg", "not an image in a known format"),
        ("unzipped/unreadable/a.png", "the file is empty"),
    ]
    assert dataset.source_size == "8×8"
    assert dataset.notes[0] == "No image of unreadable can be read, so it is no class."
    assert all("validation image" in note for note in dataset.notes[1:])


def test_links_are_followed_once(tmp_path):
    root = make(tmp_path / "root", "a", "b", count=2)
    make(tmp_path, "elsewhere", "not_linked", count=2)
    targets = {"c": "../elsewhere", "a/up": "..", "a/out": "../..", "a/b": "../b", "b/a": "../a"}
    for name, target in {**targets, "a/self": "self", "a/gone.jpg": "nowhere"}.items():
        link(root / name, target)
    if not (root / "c").is_symlink():
        pytest.skip("Wine makes no links, and does not say so")
    dataset = load(root, val_fraction=0)
    assert sorted(paths(dataset, "train")) == [f"{c}/{n}.png" for c in "abc" for n in (0, 1)]
    assert [file.path for file in dataset.skipped] == ["a/gone.jpg"]


def test_classes_and_files_sort_as_numbers(tmp_path):
    make(tmp_path, *map(str, range(11)), count=1)
    assert load(tmp_path).classes == [str(number) for number in range(11)]
    assert [path.parent.name for path in find_images(tmp_path)] == load(tmp_path).classes


@pytest.mark.parametrize(
    ("folders", "counts"),
    [
        ("train/a train/b val/a val/b test/a test/b", (20, 20, 20)),
        ("zip/Training/a zip/Training/b zip/VALID/b zip/evaluation/a", (20, 10, 10)),
        ("train/a train/b test/a", (18, 2, 10)),
        ("train/a train/b test", (18, 2, 0)),
        ("train/a train/b test1/unknown", (18, 2, 0)),
        ("seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/a seg_pred", (18, 2, 10)),
        ("train/a train/b validation/b/2024 validation/b/2025", (20, 20, 0)),
    ],
)
def test_layouts(tmp_path, folders, counts):
    dataset = load(make(tmp_path, *folders.split()))
    assert (dataset.classes, tuple(dataset.counts.values())) == (["a", "b"], counts)
    assert all(f"/{row.labels[0]}/" in row.path for row in dataset.split_rows())


@pytest.mark.parametrize(
    "classes",
    [
        ["car", "train"],
        ["steam_train", "toy_train"],
        [".30-06", ".357 Magnum", ".NET", ".py"],
        ["masks", "no_masks"],
        ["day_1", "day_2"],
    ],
)
def test_no_class_vanishes_for_its_name(tmp_path, classes):
    make(tmp_path, ".git", ".ipynb_checkpoints", ".Trash-1000", f"{classes[0]}/.thumbs", count=1)
    dataset = load(make(tmp_path, *classes))
    assert (dataset.classes, len(dataset.rows)) == (classes, 10 * len(classes))
    assert not any("hidden" in note for note in dataset.notes)


def test_an_unknown_hidden_folder_is_named(tmp_path):
    assert "1 hidden folder: .rejected" in load(make(tmp_path, "a", "b", ".rejected")).notes[0]


@pytest.mark.parametrize(
    ("folders", "found", "counts"),
    [
        ("train/ok test/ok test/bent ground_truth/bent", "splits.*ground truth", (10, 0, 20)),
        ("Fold1/ok Fold1/bent Fold2/ok Fold2/bent", "folds", (40, 0, 0)),
        ("site_a/ok site_a/bent site_b/ok site_b/bent", "parts of one set", (40, 0, 0)),
        ("images/ok images/bent masks/ok masks/bent", "ground truth", (20, 0, 0)),
    ],
)
def test_folders_that_are_not_classes_are_refused(tmp_path, folders, found, counts):
    make(tmp_path, *folders.split())
    with pytest.raises(UserError, match=rf"{found}.*bent.*data\.class_depth=2.*data\.root="):
        load(tmp_path)
    dataset = load(tmp_path, class_depth=2, val_fraction=0)
    assert (dataset.classes, tuple(dataset.counts.values())) == (["bent", "ok"], counts)
    assert len(load(tmp_path, class_depth=1).classes) > 1


@pytest.mark.parametrize(
    ("image", "side_file"),
    [
        ("scan ({}).png", "scan ({})_mask.png"),
        ("scan ({}).png", "scan ({})_mask_1.png"),
        ("{}.png", "thumb_{}.jpg"),
        ("IMG{}.png", "IMG{}-Segmentation.png"),
        ("images/{}.png", "masks/{}.png"),
        ("{}.png", "Thumbnails/{}.png"),
    ],
)
def test_masks_and_thumbnails_are_left_out(tmp_path, image, side_file):
    for label, number, name in itertools.product("ab", range(3), (image, side_file)):
        (path := tmp_path / label / name.format(number)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(str(path))).save(path)
    dataset = load(tmp_path, val_fraction=0)
    assert set(paths(dataset, "train")) == {
        f"{c}/{image.format(n)}" for c in "ab" for n in range(3)
    }
    assert len(dataset.skipped) == 6 and "data.side_files=keep" in dataset.notes[0]
    assert len(load(tmp_path, side_files="keep").rows) == 12


def test_files_that_only_look_like_side_files_are_kept_and_named(tmp_path):
    make(tmp_path, "a", "b", count=2)
    for file in list(tmp_path.glob("*/*")):
        Image.fromarray(noise(str(file))).save(file.with_stem(f"{file.stem}_roi"))
    dataset = load(tmp_path)
    assert len(dataset.rows) == 8 and "4 files have another image's name" in dataset.notes[0]


def test_classes_match_across_splits_by_name(tmp_path):
    decomposed = unicodedata.normalize("NFD", "val/crème")
    dataset = load(
        make(tmp_path, "train/apple", "train/crème", decomposed, "test/APPLE", "test/fig")
    )
    assert [name.lower() for name in dataset.classes] == ["apple", "crème", "fig"]
    assert dataset.class_counts("val").tolist() == [0, 10, 0]
    assert "No training image has the label fig." in dataset.notes


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ([], "holds no images"),
        (["."], "not in class folders"),
        (["train", "test"], "not in class folders"),
        (["cats"], "at least two classes.*only cats"),
        (["val/a", "val/b", "test/b"], "no labelled images in a train split"),
    ],
)
def test_unusable_folders_are_refused(tmp_path, folders, message):
    with pytest.raises(UserError, match=message):
        load(make(tmp_path, *folders))


def test_a_missing_root_and_an_archive_are_refused(tmp_path):
    (tmp_path / "photos.zip").touch()
    for name, message in [("photos", "does not exist"), ("photos.zip", "Unpack")]:
        with pytest.raises(UserError, match=message):
            load(tmp_path / name)


def test_copies_stay_on_one_side_and_are_reported(tmp_path):
    make(tmp_path, "train/a", "train/b", "test/a")
    for number in range(10):
        Image.open(tmp_path / f"train/a/{number}.png").save(tmp_path / f"train/a/{number}.bmp")
    shutil.copy(tmp_path / "train/b/0.png", tmp_path / "train/a/wrong.png")
    shutil.copy(tmp_path / "train/b/1.png", tmp_path / "test/a/leak.png")
    for seed in range(10):
        dataset = load(tmp_path, split_seed=seed, val_fraction=0.4)
        train, val = (
            {dataset.pixels[r].tobytes() for r in dataset.splits[s]} for s in ("train", "val")
        )
        assert val and not train & val
    duplicates, conflicts, leaks, *_ = dataset.notes
    assert "12 images" in duplicates
    assert "2 images" in conflicts and "train/a/wrong.png = train/b/0.png" in conflicts
    assert "1 of the 11 test images (test/a/leak.png)" in leaks


def test_the_split_follows_the_split_seed_and_not_the_size(tmp_path):
    make(tmp_path, "a", "b", count=20)
    first = paths(load(tmp_path), "val")
    assert first == paths(load(tmp_path, size=5, resize="stretch"), "val")
    assert set(first) != set(paths(load(tmp_path, split_seed=1), "val"))


@pytest.mark.parametrize("held_out", [dealt, drawn])
@pytest.mark.parametrize("seed", range(10))
def test_splits_are_stratified_and_folds_partition(seed, held_out):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(5, 60, rng.integers(2, 9))
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    digests, share, folds = (
        rng.integers(2**63, size=len(labels)),
        rng.uniform(0.1, 0.6),
        2 + seed % 4,
    )
    data = Demo(val_fraction=share, split_seed=seed)
    held = held_out(labels, digests, data)
    assert held.sum() == round(share * len(labels))
    assert (np.abs(np.bincount(labels, held) - share * sizes) < 1.5).all()
    order = rng.permutation(len(labels))
    assert (held_out(labels[order], digests[order], data) == held[order]).all()
    parts = [held_out(labels, digests, Demo(folds=folds, fold=fold)) for fold in range(folds)]
    assert (sum(parts) == 1).all()
    assert all((np.abs(np.bincount(labels, part) - sizes / folds) < 1.5).all() for part in parts)


def test_every_class_keeps_a_training_image(tmp_path):
    for count, name in enumerate("abc", 1):
        make(tmp_path, name, count=count)
    for share in (0.01, 0.5, 0.99):
        dataset = load(tmp_path, val_fraction=share)
        assert dataset.counts["val"] and dataset.class_counts("train").all()


def test_a_recorded_split_ignores_new_photos_and_names_lost_ones(tmp_path):
    first = load(make(tmp_path, "a", "b"))
    make(tmp_path, "a/new", "c")
    data = Folder(root=tmp_path, split_seed=5)
    assert contents(load_dataset(data, 8, first.split_rows(), first.task)) == contents(first)
    (tmp_path / "b/3.png").unlink()
    with pytest.raises(UserError, match=r"gone, unreadable or replaced \(b/3\.png"):
        load_dataset(data, 8, first.split_rows(), first.task)


def test_other_data_is_scored_whole_by_class_name(tmp_path):
    data = Folder(root=make(tmp_path, "Dog/2024", "Dog/2025"))
    dataset = load_for_scoring(data, Size(8, 8), make_task(["cat", "dog"], False))
    assert dataset.counts == {"train": 0, "val": 0, "test": 20}
    assert dataset.class_counts("test").tolist() == [0, 20]
    assert load_for_scoring(data, Size(8, 8), make_task(["dog", "cat"], True)).class_counts(
        "test"
    ).tolist() == [20, 0]
    make(tmp_path, "cats")
    with pytest.raises(UserError, match=r"class cats\. Did you mean cat"):
        load_for_scoring(data, Size(8, 8), make_task(["cat", "dog"], False))


def assert_true_to_files(dataset, root):
    rows = np.concatenate(list(dataset.splits.values()))
    assert len(rows) == len(list(root.glob("*/*.png")))
    for row in rows:
        np.testing.assert_array_equal(dataset.pixels[row], Image.open(root / dataset.paths[row]))
        assert dataset.paths[row].startswith(dataset.classes[dataset.labels[row]])


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("CNN_LAB_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def test_the_cache_follows_edits_and_stays_bounded(tmp_path, home):
    root = make(tmp_path / "root", "a", "b", count=5)
    training = load(root)
    before = contents(training)
    for edit in range(30):
        files = sorted(root.glob("*/*.png"))
        path, times = files[edit % len(files)], files[edit % len(files)].stat()
        if edit % 3 == 0:  # same name, length and modification time
            Image.fromarray(noise(f"edit {edit}")).save(path)
            os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns + (os.name == "nt") * 100))
        elif edit % 3 == 1:
            path.rename(root / "ab"[edit % 2] / f"moved{edit}.png")
        else:
            path.unlink()
            Image.fromarray(noise(f"new {edit}")).save(root / "ab"[edit % 2] / f"new{edit}.png")
        assert_true_to_files(load(root), root)
    assert contents(training) == before
    del training
    load(make(root, "c", count=1))
    assert sum(file.stat().st_size for file in home.rglob("*.pixels")) <= 17 * 8 * 8 * 3


def test_a_warm_start_writes_nothing_and_a_damaged_cache_is_rebuilt(tmp_path, home):
    root = make(tmp_path / "root", "a", "b")
    load(root)
    (index,) = home.rglob("index.json")
    written = index.stat().st_mtime_ns
    load(root, split_seed=3)
    assert index.stat().st_mtime_ns == written
    for pattern in ("index.json", "*.pixels"):
        next(home.rglob(pattern)).write_bytes(b"{")
        assert_true_to_files(load(root), root)


@pytest.mark.parametrize("pattern", ["*.pixels", "*.thumbnails", "result.npz"])
def test_zeros_in_a_cache_are_noticed(tmp_path, home, pattern):
    root = make(tmp_path / "root", "a", "b", count=100)
    before = contents(load(root))
    with next(home.rglob(pattern)).open("r+b") as file:
        file.seek(200)
        file.write(bytes(50))
    dataset = load(root)
    assert contents(dataset) == before
    assert_true_to_files(dataset, root)


@pytest.mark.parametrize(("machine", "left"), [(platform.node(), 1), ("another node", 2)])
def test_the_cache_of_a_deleted_folder_goes_on_its_own_machine(
    tmp_path, home, monkeypatch, machine, left
):
    load(make(tmp_path / "old", "a", "b"))
    shutil.rmtree(tmp_path / "old")
    monkeypatch.setattr(platform, "node", lambda: machine)
    load(make(tmp_path / "new", "a", "b"))
    assert len(list(home.rglob("*.pixels"))) == left


def test_a_cache_in_use_is_never_removed(tmp_path, home):
    root = make(tmp_path / "old", "a", "b")
    training = load(root)
    (in_use,) = home.rglob("*.pixels")
    shutil.rmtree(root)
    load(make(root, "c", "d"))  # as on a machine that has other data under that path
    shutil.rmtree(root)
    load(make(tmp_path / "new", "a", "b"))  # as on one that has none
    assert in_use.exists()
    del training
    load(make(tmp_path / "newer", "a", "b"))
    assert not in_use.exists()


BUILD = """
import itertools, os, sys
from cnn_lab.data import cache, sources
from cnn_lab.data.sources.folder import Folder

def dying(*arguments, decode=cache.decode_many, **options):
    yield from itertools.islice(decode(*arguments, **options), 50)
    os._exit(9)

if sys.argv[2:]:
    cache.decode_many, cache._SECONDS_BETWEEN_SAVES = dying, float(sys.argv[2])
sources.load_dataset(Folder(root=sys.argv[1]), 8)
"""


@pytest.mark.parametrize("seconds_between_saves", ["-1", "100"])
def test_the_cache_survives_a_kill_and_two_builders(tmp_path, home, seconds_between_saves):
    root = make(tmp_path / "root", "a", "b", count=60)
    command = [sys.executable, "-c", BUILD, str(root)]
    assert subprocess.run([*command, seconds_between_saves]).returncode == 9
    builders = [subprocess.Popen(command) for _ in range(2)]
    assert [builder.wait() for builder in builders] == [0, 0]
    dataset = load(root)
    assert_true_to_files(dataset, root)
    assert len(dataset.pixels) == 120


def test_an_unusable_home_and_a_cache_too_large_are_refused(tmp_path, home):
    root = make(tmp_path / "root", "a", "b")
    home.touch()
    with pytest.raises(UserError, match="CNN_LAB_HOME"):
        load(root)
    home.unlink()
    with pytest.raises(UserError, match=r"B free\. Lower model\.image_size"):
        load(root, size=10**7)


def test_the_demo_is_drawn_once_and_alike_everywhere(tmp_path, home):
    first = load_dataset(Demo(images=44), 16)
    assert len(first.classes) == 11 and all("validation image" in note for note in first.notes)
    assert (first.class_counts("train") + first.class_counts("val") == 4).all()
    drawn = contents(first)
    del first
    shutil.rmtree(home)
    assert contents(load_dataset(Demo(images=44), 16)) == drawn


def test_the_multi_label_demo_has_rare_labels_on_both_sides():
    dataset = load_dataset(Demo(images=300, multi_label=True, val_fraction=0.2), 16)
    counts = dataset.class_counts("train")
    assert dataset.task.multi_label and dataset.labels.sum(1).max() > 1
    assert 4 * counts.min() < counts.max() and dataset.class_counts("val").all()
