"""The split: near copies and groups stay together, it is stable, and it follows earlier runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from photos import draw_photos, scene, table
from PIL import Image, ImageEnhance
from running import cli

import cnn_lab
from cnn_lab.data import copies, neighbours
from cnn_lab.data.groups import joined
from cnn_lab.data.lots import drawn
from cnn_lab.data.prepare import prepare
from cnn_lab.data.sources.folder import Folder

QUICK = ["model=tiny", "model.image_size=8", "trainer.max_steps=2", "trainer.threads=1"]
PHOTOS = ["data=folder", "data.root=photos", *QUICK]


def sides(*words):
    _, dataset = prepare(cnn_lab.configure(*(words or PHOTOS)))
    return {row.path: row.split for row in dataset.split_rows()}, dataset


def validated(run):
    return {row.path for row in run.read_split() if row.split == "val"}


def altered(image, rng):
    margins = rng.uniform(0, 0.04, 4) * (1, 1, -1, -1) + (0, 0, 1, 1)
    side = int(rng.integers(40, 100))
    image = image.resize((side, side), box=tuple(margins * image.width))
    return ImageEnhance.Brightness(image).enhance(rng.uniform(0.8, 1.2))


def test_altered_copies_stay_on_one_side():
    rng = np.random.default_rng(0)
    for number in range(100):
        folder, image = Path("photos", "ab"[number % 2]), scene(rng, side=64)
        folder.mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{number}-0.png")
        for copy in (1, 2):
            altered(image, rng).save(folder / f"{number}-{copy}.jpg", quality=60)
    _, dataset = sides()
    scenes = {(row.path.split("-")[0], row.group) for row in dataset.split_rows()}
    assert len(scenes) == len({group for _, group in scenes}) == 100
    assert dataset.counts["val"] == 30
    assert any(note.startswith("Near copies") for note in dataset.notes)


def test_a_set_of_look_alikes_is_not_one_group():
    rng, belt = np.random.default_rng(0), scene(np.random.default_rng(1), side=80)
    for number in range(200):
        left, top = rng.uniform(0, 3, 2)
        view = np.asarray(belt.resize((64, 64), box=(left, top, left + 77, top + 77)))
        Path("photos", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        noisy = (view + rng.normal(0, 4, view.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(f"photos/{'ab'[number % 2]}/{number}.png")
    _, dataset = sides()
    assert len(set(dataset.group_names(dataset.rows))) > 100
    assert 15 <= dataset.counts["val"] <= 40


@pytest.mark.parametrize(("similarity", "size"), [(0.95, 1), (0.999, 40)])
def test_a_long_chain_is_cut_and_a_burst_is_not(similarity, size):
    pairs = np.delete(np.stack([np.arange(829), np.arange(1, 830)], 1), 799, 0)[:, ::-1]
    names = joined([f"{n:03}" for n in range(830)], pairs, np.full(828, similarity))
    sizes = np.unique(names, return_counts=True)[1]
    assert sizes[-1] == 30 and sizes[:-1].max() in (size, size + 1) and sizes[0] >= size


def test_a_large_set_is_searched_by_cells(monkeypatch):
    monkeypatch.setattr(neighbours, "MOST_COMPARED_WHOLE", 100)
    rng = np.random.default_rng(0)
    originals = rng.normal(size=(1000, 40))
    vectors = np.float32([*originals, *(originals + 0.1 * rng.normal(size=originals.shape))])
    pairs = copies.by_features(neighbours.nearest(vectors, 12)).pairs
    assert (pairs[:, 1] - pairs[:, 0] == 1000).all() and len(pairs) > 990


@pytest.mark.parametrize("seed", range(10))
def test_a_few_images_more_or_less_keep_the_split(seed):
    rng, data = np.random.default_rng(seed), Folder(root="x", split_seed=seed)
    strata, names = rng.integers(2 + seed, size=303), np.array([f"{n}" for n in range(303)])
    before = set(names[:300][drawn(strata[:300], names[:300], data)])
    for kept in (np.arange(1, 300), np.arange(301), np.arange(1, 301)):
        held = drawn(strata[kept], names[kept], data)
        assert len(before & set(names[kept][held])) >= 27
        shares = (
            np.bincount(strata[kept][held], minlength=2 + seed) - np.bincount(strata[kept]) / 10
        )
        assert np.abs(shares).max() < 1


@pytest.fixture
def patients():
    """Four unrelated photos of each patient, whose folder, name and row all say whose they are."""
    rng, lines = np.random.default_rng(0), ["Patient ID,file,label,site,split"]
    for number in range(120):
        patient, label = number // 4, "ab"[number // 4 % 2]
        path = Path("photos", label, f"p{patient}", f"scan_{patient}_{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        scene(rng).save(path)
        lines.append(
            f"{patient},{path.name},{label},{number % 3},{'val' if patient > 23 else 'train'}"
        )
    Path("labels.csv").write_text("\n".join(lines))
    Path("plain.csv").write_text("\n".join(line.rpartition(",")[0] for line in lines))


def patients_on_both_sides(split):
    pairs = {(path.split("/")[-2], side) for path, side in split.items()}
    return len(pairs) - len({patient for patient, _ in pairs})


@pytest.mark.parametrize(
    "words",
    [
        [*PHOTOS, "data.group=folder"],
        [*PHOTOS, r"data.group=scan_(\d{1,3})_"],
        ["data=csv", "data.table=plain.csv"],
        ["data=csv", "data.table=plain.csv", "data.group=patient id"],
        ["data=csv", "data.table=labels.csv", "data.folds=4", "data.fold=1"],
    ],
)
def test_a_group_stays_on_one_side(patients, words):
    split, dataset = sides(*words)
    assert patients_on_both_sides(split) == 0 and dataset.counts["val"] >= 12
    assert any(note.startswith("Groups") for note in dataset.notes)
    assert any("pools your train and val" in note for note in dataset.notes) == (
        "data.folds=4" in words
    )


def test_groups_can_be_turned_off_and_a_wrong_one_is_refused(patients):
    assert patients_on_both_sides(sides("data=csv", "data.table=plain.csv", "data.group=none")[0])
    for word, message in (("patient", "puts no image in a group"), ("(", "no regular expression")):
        with pytest.raises(cnn_lab.UserError, match=message):
            sides("data=csv", "data.table=plain.csv", f"data.group={word}")


@pytest.mark.parametrize("fold", range(3))
def test_a_near_copy_in_another_of_a_few_groups_is_left_out(fold):
    rng = np.random.default_rng(0)
    for site in ("north", "south", "west"):
        for name in "ab":
            Path("photos", name, site).mkdir(parents=True)
            for number in range(20):
                scene(rng, side=64).save(f"photos/{name}/{site}/{number}.png")
    pair = {"a/north/0.png", "a/south/copy.jpg"}
    altered(Image.open("photos/a/north/0.png"), rng).save("photos/a/south/copy.jpg")
    split, dataset = sides(*PHOTOS, "data.group=folder", "data.folds=3", f"data.fold={fold}")
    assert len(split) == 120 and len(pair & split.keys()) == 1
    assert patients_on_both_sides(split) == 0
    assert [file.path for file in dataset.skipped] == list(pair - split.keys())

    (trained,) = pair - split.keys()
    (kept,) = pair & split.keys()
    site = Path(kept).parent.name
    shutil.copytree("photos", "before", ignore=shutil.ignore_patterns(site))
    first = cnn_lab.train(*PHOTOS, "data.root=before", "data.group=folder", "data.val_fraction=0")
    split, _ = sides(*PHOTOS, "data.group=folder", f"model.init_from={first.path}")
    assert pair & split.keys() == {trained}


@pytest.mark.parametrize(
    ("copy", "words", "training"),
    [("train/a/north", [], 6), ("val/a/west", ["data.folds=2"], 6)],
    ids=["kept split", "pooled split"],
)
def test_a_copy_across_groups_is_never_both_trained_on_and_scored(copy, words, training):
    rng = np.random.default_rng(0)
    for folder in ("train/a/north", "train/b/north", "val/a/south", "val/b/south"):
        Path("photos", folder).mkdir(parents=True)
        for number in range(3):
            scene(rng).save(f"photos/{folder}/{number}.png")
    Path("photos", copy).mkdir(exist_ok=True)
    for number in range(3):
        shutil.copy(f"photos/val/a/south/{number}.png", f"photos/{copy}/copy{number}.png")
    run = cnn_lab.train(*PHOTOS, "data.group=folder", *words)
    assert len(run.result.skipped) == 3 and run.result.counts["train"] == training
    assert "without_leaks" not in run.result.val
    scored = cli("eval", run.path, "--json")
    assert json.loads(scored.stdout)["counts"] == run.result.counts
    assert "changed" not in scored.stderr


@pytest.mark.parametrize("key", ["model.init_from", "data.split_from"])
def test_an_earlier_runs_training_images_never_validate(key):
    draw_photos("photos", {"red": 40, "blue": 40})
    first = cnn_lab.train(*PHOTOS, "data.val_fraction=0.2")
    trained = {row.path for row in first.read_split() if row.split == "train"}
    Path("photos", trained.pop()).unlink()
    draw_photos("photos", {"red": 20}, seed=1)
    second = cnn_lab.train(*PHOTOS, f"{key}={first.path}", "data.split_seed=5")
    assert validated(second) >= validated(first) and not validated(second) & trained
    folded = cnn_lab.train(*PHOTOS, f"{key}={first.path}", "data.folds=2")
    assert validated(folded) and not validated(folded) & trained


def test_eval_leaves_out_test_images_that_an_earlier_run_trained_on():
    draw_photos("old", {"red": 10, "blue": 10})
    first = cnn_lab.train(*PHOTOS, "data.root=old", "data.val_fraction=0")
    draw_photos("photos/train", {"red": 10, "blue": 10}, seed=1)
    draw_photos("photos/test", {"red": 3, "blue": 3}, seed=2)
    shutil.copytree("old", "photos/test", dirs_exist_ok=True)
    second = cnn_lab.train(*PHOTOS, f"model.init_from={first.path}")
    scored = json.loads(cli("eval", second.path, "--json").stdout)
    assert scored["counts"]["test"] == second.result.counts["test"] == 6


def test_data_that_is_not_files_follows_an_earlier_run_too():
    Path("cifar").mkdir()
    records = np.random.default_rng(0).integers(256, size=(100, 3073), dtype=np.uint8)
    records[:, 0] = np.arange(100) % 10
    records.tofile("cifar/data_batch_1.bin")
    first = cnn_lab.train("data.root=cifar", *QUICK)
    second = cnn_lab.train(
        "data.root=cifar", *QUICK, f"model.init_from={first.path}", "data.split_seed=1"
    )
    scored = [{row["path"] for row in table(run.predictions_file)} for run in (first, second)]
    assert scored[0] == scored[1]
    third = cnn_lab.train("data.root=cifar", *QUICK, f"model.init_from={first.path}")
    assert "not ranked" not in cli("report", first.path, third.path).stdout
    shutil.rmtree(first.path)
    assert json.loads(cli("eval", second.path, "--json").stdout)["val"] == second.result.val


def test_changed_labels_are_scored_by_eval_and_refused_by_resume(patients):
    run = cnn_lab.train("data=csv", "data.table=labels.csv", *QUICK)
    text = Path("labels.csv").read_text()
    Path("labels.csv").write_text(text.replace("scan_29_119.png,b", "scan_29_119.png,a"))
    scored = cli("eval", run.path, "--json")
    assert "1 image with another label (photos/b/p29/scan_29_119.png)" in scored.stderr
    assert json.loads(scored.stdout)["val"]["classes"]["a"]["images"] == 13
    assert "scan_29_119.png" in cli("resume", run.path, "trainer.max_steps=4", status=2).stderr


def test_replaced_deleted_and_moved_images_are_named():
    draw_photos("photos", {"red": 20, "blue": 20})
    run = cnn_lab.train(*PHOTOS, "data.val_fraction=0.2")
    edited, gone, moved = sorted(validated(run))[:3]
    scene(np.random.default_rng(9)).save(Path("photos", edited))
    assert edited in cli("resume", run.path, "trainer.max_steps=4", status=2).stderr
    Path("photos", gone).unlink()
    Path("photos", moved).rename("photos/red/moved.png")
    scored = cli("eval", run.path, "--json")
    assert all(path in scored.stderr for path in (edited, gone, moved))
    classes = json.loads(scored.stdout)["val"]["classes"]
    assert (classes["blue"]["images"], classes["red"]["images"]) == (2, 5)


def test_photos_that_were_resized_in_place_keep_their_side():
    draw_photos("photos", {"red": 30, "blue": 30})
    first = cnn_lab.train(*PHOTOS)
    for file in Path("photos").glob("*/*"):
        Image.open(file).resize((24, 24)).save(file)
    assert validated(cnn_lab.train(*PHOTOS, f"model.init_from={first.path}")) >= validated(first)
    shutil.move("photos", "train")
    Path("photos").mkdir()
    shutil.move("train", "photos/train")
    second = cnn_lab.train(*PHOTOS, "data.val_fraction=0")
    shutil.copytree("photos/train", "photos/test")
    draw_photos("photos/test", {"red": 2, "blue": 2}, seed=1)
    assert cnn_lab.train(*PHOTOS, f"model.init_from={second.path}").result.counts["test"] == 4


def test_eval_follows_renumbered_files_and_scores_added_test_images():
    draw_photos("photos/train", {"red": 20, "blue": 20})
    draw_photos("photos/test", {"red": 2, "blue": 2}, seed=1)
    run = cnn_lab.train(*PHOTOS, "data.val_fraction=0.3")
    files = sorted(Path("photos/train/red").iterdir())
    contents = [file.read_bytes() for file in files]
    for file, content in zip(files, contents[1:] + contents[:1], strict=True):
        file.write_bytes(content)
    draw_photos("photos/test", {"red": 3}, seed=2)
    scored = cli("eval", run.path, "--json")
    assert "20 images moved" in scored.stderr and "3 images added and scored" in scored.stderr
    found = json.loads(scored.stdout)
    assert (
        found["val"]["loss"] == pytest.approx(run.result.val["loss"])
        and found["counts"]["test"] == 7
    )
