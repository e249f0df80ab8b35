"""Calibration, doubt, sorting, embeddings and the int8 export."""

import csv
import io
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from photos import FROZEN, TRANSFORMER, draw_photos, scene
from PIL import Image
from running import COMMAND, cli, not_on_windows

import cnn_lab
from cnn_lab.inference import int8
from cnn_lab.inference.doubt import least_sureness
from cnn_lab.inference.export import ExportError, converted
from cnn_lab.inference.export import run as run_onnx
from cnn_lab.inference.own_data import load_own
from cnn_lab.inference.sorting import Sorter, folder_names
from cnn_lab.settings.training import SoftmaxLoss
from cnn_lab.task import make_task
from cnn_lab.task.calibration import fit_temperature, fit_thresholds, out_of_fold_thresholds
from cnn_lab.task.losses import Loss

FAINT = {"red": (22, 0, 0), "green": (0, 22, 0), "blue": (0, 0, 22)}


@pytest.fixture(scope="module")
def new_photos(tmp_path_factory):
    return draw_photos(tmp_path_factory.mktemp("new"), dict.fromkeys(FAINT, 150), 1, FAINT)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its classes overlap, and its training images are gone."""
    folder = tmp_path_factory.mktemp("at-work")
    photos = draw_photos(folder / "photos", dict.fromkeys(FAINT, 200), tints=FAINT)
    run = cnn_lab.learn(photos, *FROZEN, f"hydra.run.dir={folder / 'run'}")
    shutil.rmtree(photos)
    return run


def rows(done):
    return list(csv.DictReader(io.StringIO(done.stdout)))


def stripes(count):
    rng = np.random.default_rng(0)
    lines = rng.integers(2, size=(count, 16, 1, 3), dtype=np.uint8) * 255
    return np.broadcast_to(lines, (count, 16, 16, 3))


@pytest.mark.parametrize("scale", [0.3, 1, 4])
def test_the_temperature_undoes_a_scale(scale):
    torch.manual_seed(0)
    honest = 2 * torch.randn(5000, 4)
    labels = torch.multinomial(honest.softmax(1), 1)[:, 0]
    loss = Loss(SoftmaxLoss(type="softmax"), make_task(list("abcd"), False))
    assert fit_temperature(loss, scale * honest, labels) == pytest.approx(scale, rel=0.06)


def test_thresholds_find_a_rare_label_and_cannot_flatter_noise():
    rng = np.random.default_rng(0)
    labels = (rng.random((200, 40)) < 0.05).astype(np.uint8)
    timid = (4.0 * labels - 6 + rng.normal(size=labels.shape) / 2).astype(np.float32)
    task = make_task(list(map(str, range(40))), True)
    assert task.score(timid, labels)["f1"] < 1
    assert task.score(timid, labels, timid - fit_thresholds(timid, labels))["f1"] > 90

    noise, groups = rng.normal(size=labels.shape).astype(np.float32), list(map(str, range(200)))
    own = task.score(noise, labels, noise - fit_thresholds(noise, labels))["f1"]
    fair = task.score(noise, labels, noise - out_of_fold_thresholds(noise, labels, groups).numpy())
    assert fair["f1"] < 10 < own - 4


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 999), st.integers(1, 400), st.sampled_from([0.8, 0.95, 0.99]))
def test_the_answers_that_are_kept_have_the_precision(seed, count, precision):
    rng = np.random.default_rng(seed)
    sureness = rng.uniform(0.5, 1, count).round(2)
    right = rng.random(count) < np.sqrt(sureness)
    kept = sureness >= least_sureness(sureness, right, precision)
    assert not kept.any() or right[kept].mean() >= precision


def test_probabilities_and_the_stated_share_hold_on_new_photos(run, new_photos):
    predictions = cnn_lab.load(run).predict(new_photos, doubt=True)
    right = np.array([each.label == each.path.parent.name for each in predictions])
    assert 0.6 < right.mean() < 0.95
    assert np.mean([p.probability for p in predictions]) == pytest.approx(right.mean(), abs=0.04)
    answered = np.array([each.doubt is None for each in predictions])
    assert right[answered].mean() > 0.91
    assert 100 * answered.mean() == pytest.approx(run.result.calibration.answered[95], abs=10)
    assert np.mean([each.doubt == "unfamiliar" for each in predictions]) < 0.08
    assert "at 95% precision" in run.log_file.read_text("utf-8")


def test_pictures_of_another_kind_are_unfamiliar(run):
    marks = [each.doubt for each in cnn_lab.load(run).predict(stripes(40), doubt=True)]
    assert marks.count("unfamiliar") >= 36


def test_one_command_doubts_sorts_and_embeds_and_a_second_adds_nothing(run, new_photos):
    Image.fromarray(stripes(1)[0]).save("odd.png")
    words = ["predict", run.path, new_photos, "odd.png", "--sort", "sorted"]
    found = rows(cli(*words, "--doubt", "--embeddings", "out/features.npz"))
    assert {row["doubt"] for row in found} == {"", "unsure", "unfamiliar"}
    copies = {file: file.read_bytes() for file in Path("sorted").rglob("*") if file.is_file()}
    folders = {content: file.parent.as_posix() for file, content in copies.items()}
    assert len(copies) == len(found) == 451  # though every name occurs three times
    for row in found:
        places = {"": row["label"], "unsure": f"_unsure/{row['label']}"}
        place = places.get(row["doubt"], "_unfamiliar")
        assert folders[Path(row["path"]).read_bytes()] == f"sorted/{place}"

    stored, embedded = np.load("out/features.npz"), cnn_lab.load(run).embed([new_photos, "odd.png"])
    assert stored["paths"].tolist() == [row["path"] for row in found]
    assert list(map(str, embedded.paths)) == stored["paths"].tolist()
    np.testing.assert_allclose(stored["features"], embedded, atol=1e-5)
    assert stored["features"].shape == (451, 48)

    again = cli(*words, "--top", "2")
    assert list(rows(again)[0]) == ["path", "label", "probability"]
    assert {f: f.read_bytes() for f in Path("sorted").rglob("*") if f.is_file()} == copies
    assert "Copied 0 pictures" in again.stderr


ODD_NAMES = ["a/b", "a%2Fb", "..", ".", "_unsure", "con", "NUL.x", "A", "a", "x.", "é" * 300]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(ODD_NAMES) | st.text(min_size=1), unique=True, max_size=12))
def test_every_label_gets_a_plain_folder_of_its_own(classes):
    names = list(folder_names(classes).values())
    assert len({name.casefold() for name in names}) == len(classes)
    for name in names:
        assert not set(name) & set('/\\:*?"<>|\0') and len(os.fsencode(name)) < 255
        assert name[0] not in "._" and name[-1] not in ". "
        assert name.partition(".")[0].lower() not in ("con", "nul")


def test_sorting_leaves_a_file_of_the_same_name_alone(run):
    scene(np.random.default_rng(0)).save("one.png")
    (prediction,) = cnn_lab.load(run).predict("one.png")
    taken = Path("sorted", prediction.label, "one.png")
    taken.parent.mkdir(parents=True)
    taken.write_text("mine")
    Sorter(Path("sorted"), list(FAINT)).add(prediction)
    contents = sorted(file.read_bytes() for file in taken.parent.iterdir())
    assert contents == [b"mine", Path("one.png").read_bytes()]


def test_a_run_without_calibration_predicts_as_before_and_says_how_to_get_doubt(run, new_photos):
    shutil.copytree(run.path, "older")
    result = json.loads(run.result_file.read_text("utf-8"))
    del result["calibration"]
    Path("older/result.json").write_text(json.dumps(result))
    model, photo = cnn_lab.load("older"), new_photos / "red/1-0.png"
    ((prediction, pixels),) = model.stream(photo)
    assert prediction.probability == pytest.approx(model.logits(pixels[None]).softmax(1).max())
    with pytest.raises(cnn_lab.UserError, match="cnn-lab repeat older"):
        model.predict(photo, doubt=True)


def test_multi_label_thresholds_serve_predict_and_the_export_alike():
    words = ["data.multi_label=true", "data.images=400", "loss=sigmoid", "trainer.max_steps=60"]
    run = cnn_lab.train("experiment=smoke", "trainer.threads=1", *words)
    model = cnn_lab.load(run)
    images = load_own(run, model.settings, model.settings.data).pixels[:60]
    content, _ = converted(model)
    about = onnxruntime.InferenceSession(content).get_modelmeta().custom_metadata_map
    given = run_onnx(content, [images]) > json.loads(about["thresholds"])
    assert any(run.result.calibration.thresholds) and given.any()
    assert [set(p.labels) for p in model.predict(images)] == [
        set(model.task.names(row)) for row in given
    ]


def test_int8_is_small_and_scored_on_images_that_its_head_never_saw():
    run = cnn_lab.learn(draw_photos("photos", {"red": 30, "blue": 30}), *TRANSFORMER)
    printed = cli("export", run.path, "small.onnx", "--int8").stdout
    assert "On 12 images" in printed and "for int8" in printed
    model = cnn_lab.load(run)
    content = Path("small.onnx").read_bytes()
    assert len(content) < 2 * model.network.size
    predictions, images = zip(*model.stream("photos", top=2), strict=True)
    expected = [[each.labels[name] for name in model.classes] for each in predictions]
    assert np.abs(run_onnx(content, [np.stack(images)]) - expected).mean() < 0.03


def test_int8_that_loses_much_is_not_written():
    """A value that is large and never used leaves no levels for the others."""
    blocks = "[{type:global_pool},{type:dense,units:8,activation:none},{name:logits,type:dense}]"
    photos = draw_photos("photos", {"red": 100, "blue": 100})
    words = [f"model.blocks={blocks}", "model.image_size=8", "model.normalize=dataset"]
    run = cnn_lab.train(
        *["data=folder", f"data.root={photos}", "data.val_fraction=0.3", "optimizer.lr=0.03"],
        *["trainer.max_epochs=10", "trainer.threads=1", *words],
    )
    model = cnn_lab.load(run)
    dataset = load_own(run, model.settings, model.settings.data)
    assert "for int8" in int8.export_int8(model, dataset, Path("good.onnx"))
    _, hidden, last = model.network.leaves().values()
    hidden.bias.data[0], last.weight.data[:, 0] = 1e5, 0
    with pytest.raises(ExportError, match="loses too much"):
        int8.export_int8(model, dataset, Path("bad.onnx"))
    assert not Path("bad.onnx").exists()


def test_a_rare_class_is_as_often_right_as_its_probability_says():
    tints = {"red": (10, 0, 0), "green": (0, 10, 0)}
    known = draw_photos("known", {"red": 460, "green": 60}, tints=tints)
    new = draw_photos("new", {"red": 920, "green": 120}, 1, tints)
    model = cnn_lab.load(cnn_lab.learn(known, *FROZEN))
    predictions = model.predict(new)
    rare = [each for each in predictions if each.label == "green"]
    right = np.mean([each.path.parent.name == "green" for each in rare])
    assert right < 0.8
    assert np.mean([each.probability for each in rare]) == pytest.approx(right, abs=0.1)

    content, _ = converted(model)
    about = onnxruntime.InferenceSession(content).get_modelmeta().custom_metadata_map
    pixels = np.stack([each for _, each in model.stream(new)])
    answers = (run_onnx(content, [pixels]) * json.loads(about["class_weights"])).argmax(1)
    agree = [model.classes[i] == p.label for i, p in zip(answers, predictions, strict=True)]
    assert np.mean(agree) > 0.98


def test_predict_does_not_read_what_it_wrote_below_the_pictures(run):
    draw_photos("new", {"red": 2})
    words = ["predict", run.path, "new", "--sort", "new/sorted", "--explain", "new/why"]
    assert len(rows(cli(*words))) == len(rows(cli(*words))) == 2


def test_a_precision_out_of_reach_is_explained(run, capsys):
    assert all(each.doubt for each in cnn_lab.load(run).predict(stripes(2), doubt=0.9999))
    assert "too few, or too often wrong, to show a precision of 0.9999" in capsys.readouterr().err


@not_on_windows("a file's name cannot hold one")
def test_a_carriage_return_in_a_name_stays_within_its_row(run):
    scene(np.random.default_rng(0)).save("a\r=1.png")
    printed = subprocess.check_output([*COMMAND, "predict", run.path, "a\r=1.png"]).decode()
    assert [row["path"] for row in csv.DictReader(io.StringIO(printed, ""))] == ["a\r=1.png"]
