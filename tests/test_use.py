import csv
import io
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import running
import torch
from PIL import Image

import cnn_lab
from cnn_lab.cli.arguments import parse_arguments
from cnn_lab.cli.commands import COMMANDS
from cnn_lab.data.images import decode
from cnn_lab.inference import export
from cnn_lab.inference.explain import grad_cam
from cnn_lab.runs.folder import RunFolder
from cnn_lab.system.errors import UserError

CLASSES = ["=red", "green, lime", "青"]  # in the order of the channels
QUICK = ("data.batch_size=8", "data.val_fraction=0.25", "trainer.threads=1", "trainer.max_epochs=4")
NESTED = """
image_size: 15
normalize: dataset
blocks:
  - {type: conv, channels: 8, kernel: 4, batch_norm: true}
  - {type: max_pool, kernel: 3, stride: 2}
  - {type: lrn}
  - type: repeat
    times: 2
    blocks: [{type: residual, blocks: [{type: conv, channels: 16}, {type: group_norm}]}]
  - {type: avg_pool, kernel: 3, stride: 2}
  - {type: global_pool, mode: max}
  - {type: dense}
"""


def draw(root, seed, each=12):
    """Noise with a patch in its class's colour. Every seed gives the same file names."""
    random = np.random.default_rng(seed)
    for channel, name in enumerate(CLASSES):
        (root / name).mkdir(parents=True)
        for number in range(each):
            pixels = random.integers(0, 100, (40, 56, 3), np.uint8)
            pixels[8:32, 16:40, channel] += random.integers(0, 60, dtype=np.uint8)
            Image.fromarray(pixels).save(root / name / f"{number}.png")
    return root


def train(folder, *words, **options):
    run = cnn_lab.train(f"hydra.run.dir={folder / 'run'}", *QUICK, *words, **options)
    assert run.result.status == "finished"
    return run


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return draw(tmp_path_factory.mktemp("photos"), seed=0)


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    return draw(tmp_path_factory.mktemp("others"), seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory, photos):
    words = ("model=tiny", "data=folder", f"data.root={photos}", "data.resize=stretch")
    return train(tmp_path_factory.mktemp("single"), *words)


@pytest.fixture(scope="module")
def nested_run(tmp_path_factory):
    """Multi-label, with nested blocks, averaged weights and test-time augmentation."""
    folder = tmp_path_factory.mktemp("nested")
    (folder / "model").mkdir()
    (folder / "model/nested.yaml").write_text(NESTED)
    data = ("data=demo", "data.images=60", "data.multi_label=true", "loss=weighted")
    trainer = ("trainer.tta=flip_shift", "trainer.ema=0.9")
    return train(folder, "model=nested", *data, *trainer, config_dir=folder)


@pytest.fixture(scope="module")
def frozen_run(tmp_path_factory, photos):
    backbone = ("download=false", "lr_scale=0", "model=test_resnet")
    return train(
        tmp_path_factory.mktemp("frozen"),
        *("model=pretrained", "model.image_size=64", "data=folder", f"data.root={photos}"),
        *(f"model.blocks.backbone.{word}" for word in backbone),
        "trainer.max_epochs=1",
    )


@pytest.fixture
def cli(capsys):
    """A command in this process: its status, standard output and standard error."""

    def call(*words):
        capsys.readouterr()
        name, arguments = parse_arguments([str(getattr(word, "path", word)) for word in words])
        return COMMANDS[name](arguments), *capsys.readouterr()

    return call


def scores(cli, *words):
    status, output, _ = cli("eval", *words, "--json")
    assert status == 0
    return json.loads(output)


def rows(output):
    return list(csv.DictReader(io.StringIO(output)))


def about(scores):
    return scores | {"loss": pytest.approx(scores["loss"], rel=1e-5)}


@pytest.mark.parametrize("name", ["run", "nested_run", "frozen_run"])
def test_eval_gives_the_scores_of_training(cli, request, name):
    run = request.getfixturevalue(name)
    found = scores(cli, run)
    assert found["counts"] == run.result.counts
    assert found["val"] == about(run.result.val)
    assert found["test"] is None


def test_eval_follows_the_split_when_the_data_has_moved_and_grown(cli, run, photos, others):
    moved = shutil.copytree(photos, "moved")
    shutil.copy(others / "青/0.png", Path(moved, "青/new.png"))
    found = scores(cli, run, "data=folder", f"data.root={moved}")
    assert found["counts"] == run.result.counts
    assert found["val"] == about(run.result.val)


@pytest.mark.parametrize("digests", [True, False])
def test_an_unfinished_run_tells_its_moved_data_from_other_data(cli, run, photos, others, digests):
    unfinished = RunFolder(shutil.copytree(run, "unfinished"))
    if not digests:  # as older runs were stored
        unfinished.write_split([row._replace(digest=None, group=None) for row in run.read_split()])
    unfinished.write_result(run.result.model_copy(update={"status": "interrupted", "val": None}))
    found = scores(cli, unfinished, f"data.root={shutil.copytree(photos, 'moved')}")
    assert (found["val"], found["test"]) == (about(run.result.val), None)
    assert scores(cli, unfinished, f"data.root={others}")["counts"]["test"] == 36


@pytest.mark.parametrize("words", ["predict RUN PHOTOS", "eval RUN", "report RUN -o page.html"])
def test_using_a_model_does_not_wait_for_lightning(run, photos, words):
    words = [{"RUN": run.path, "PHOTOS": photos}.get(word, word) for word in words.split()]
    imports = running.cli(*words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "torch.nn" in imports
    assert "lightning" not in imports and "torchmetrics" not in imports


def test_other_images_under_the_same_names_are_scored_whole(cli, run, others):
    found = scores(cli, run, f"data.root={others}")
    assert (found["counts"], found["val"]) == ({"train": 0, "val": 0, "test": 36}, None)


def test_another_table_over_the_same_images_is_other_data(cli, run, photos):
    Path("few.csv").write_text("file,label\n青/0.png,青\n青/1.png,青\n", encoding="utf-8")
    assert scores(cli, run, "data.table=few.csv", f"data.root={photos}")["counts"]["test"] == 2


def test_eval_matches_classes_by_name(cli, run, others):
    shutil.copytree(others / "青", "one/青")
    Path("one/青/broken.jpg").write_text("no")
    found = scores(cli, run, "data.root=one")
    labels = [p.label for p in cnn_lab.load(run).predict(others / "青")]
    assert found["test"]["accuracy"] == pytest.approx(100 * labels.count("青") / 12)
    assert [file["path"] for file in found["skipped"]] == ["青/broken.jpg"]
    shutil.copytree(others / "青", "one/purple")
    with pytest.raises(UserError, match="not trained on the class purple"):
        cli("eval", run, "data.root=one")


def test_eval_of_a_multi_label_run_scores_images_without_a_label(cli, nested_run, others):
    Path("new.csv").write_text("path,label\n青/0.png,star\n青/1.png,\n青/2.png,moon\n", "utf-8")
    found = scores(cli, nested_run, "data.table=new.csv", f"data.root={others}")
    assert found["counts"]["test"] == 3


def test_eval_can_change_the_views(cli, nested_run):
    plain = scores(cli, nested_run, "trainer.tta=none")
    assert plain["counts"] == nested_run.result.counts
    assert plain["val"]["loss"] != pytest.approx(nested_run.result.val["loss"], rel=1e-5)


@pytest.mark.parametrize(
    "word",
    [
        "model=cifar10",
        "optimizer.lr=1",
        "data.val_fraction=0.5",
        "trainer.precision=bf16",
        "seed=1",
    ],
)
def test_eval_refuses_overrides_that_cannot_apply(cli, run, word):
    with pytest.raises(UserError, match=f"^{word.partition('=')[0]} "):
        cli("eval", run, word)


def test_predict_reproduces_eval(cli, run, others):
    status, output, _ = cli("predict", run, others)
    table = rows(output)
    assert (status, len(table), list(table[0])) == (0, 36, ["path", "label", "probability"])
    assert {row["label"] for row in table} <= {"'=red", "green, lime", "青"}
    right = [Path(row["path"]).parent.name == row["label"].lstrip("'") for row in table]
    expected = scores(cli, run, f"data.root={others}")["test"]["accuracy"]
    assert 100 * np.mean(right) == pytest.approx(expected)


def test_predict_names_bad_input_and_goes_on(run, photos):
    shutil.copytree(run.path, "moved")
    shutil.copy(photos / "青/0.png", "=1+1.png")
    Path("cut.png").write_bytes((photos / "青/0.png").read_bytes()[:200])
    Path("empty").mkdir()
    words = ["predict", "moved", "cut.png", "=1+1.png", "gone.jpg", "empty", "--top", "9"]
    done = subprocess.run(
        [sys.executable, "-m", "cnn_lab", *words], capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 1
    assert [line.split()[2] for line in done.stderr.splitlines()] == [
        "cut.png:",
        "gone.jpg:",
        "empty:",
    ]
    table = rows(done.stdout)
    assert all(row["path"].startswith(".") and Path(row["path"]).is_file() for row in table)
    chances = [float(row["probability"]) for row in table]
    assert len(chances) == 3 and chances == sorted(chances, reverse=True)
    assert sum(chances) == pytest.approx(1, abs=1e-4)


def test_predict_gives_each_label_that_applies(cli, nested_run, photos):
    every = rows(cli("predict", nested_run, photos, "--top", 99)[1])
    applying = rows(cli("predict", nested_run, photos)[1])
    model = cnn_lab.load(nested_run)
    limits = dict(zip(model.classes, export.thresholds(model), strict=True))
    assert applying == [row for row in every if float(row["probability"]) > limits[row["label"]]]
    assert 0 < len(applying) < len(every) == 36 * len(nested_run.result.classes)


@pytest.mark.parametrize("name", ["run", "nested_run", "frozen_run"])
def test_explain_writes_a_picture_for_each_row(cli, request, name, photos):
    files = [photos / name / "0.png" for name in CLASSES]
    cli("predict", request.getfixturevalue(name), *files, "--top", 2, "--explain", "why")
    pictures = list(Path("why").iterdir())
    assert len(pictures) == 6
    assert Image.open(pictures[0]).size == (512, 256)


def test_grad_cam_equals_the_class_activation_map_of_a_backbone(frozen_run, photos):
    model = cnn_lab.load(frozen_run)
    image = torch.tensor(decode(photos / "青/0.png", 64, "crop")[None])
    network = model.network
    backbone, head = network.leaves().values()
    with torch.no_grad():
        inputs = (network.normalize(image) - backbone.mean) / backbone.std
        features = backbone.module.forward_features(inputs)[0]
        maps = torch.einsum("kc,chw->khw", head.weight, features).relu()
    index = int(maps.amax((1, 2)).argmax())
    expected = (maps[index] / maps[index].max()).numpy()
    np.testing.assert_allclose(grad_cam(model, image.numpy(), [index])[0], expected, atol=1e-4)


def test_python_predicts_from_every_kind_of_input(run, photos):
    model, file = cnn_lab.load(run), photos / "青/3.png"
    array = np.array(Image.open(file))
    (expected,) = model.predict(file, top=3)
    assert model.classes == CLASSES and expected.path == file
    assert expected.probability == max(expected.labels.values()) == expected.labels[expected.label]
    singles = [str(file), Image.open(file), array, array / 255, torch.from_numpy(array)]
    for given in (*singles, singles, iter(singles), np.stack([array] * 2), np.array([str(file)])):
        predictions = model.predict(given, top=3)
        assert predictions
        assert all(p.labels == pytest.approx(expected.labels, abs=1e-5) for p in predictions)
    assert model.predict([]) == []
    with pytest.warns(UserWarning, match="image 0: .*move the bands last"):
        bad, good = model.predict([array.transpose(2, 0, 1), array])
    assert (bad.label, good.label) == (None, expected.label) and bad.error
    with pytest.raises(UserError, match="Cannot predict from int"):
        model.predict([1])


def test_predict_streams(run):
    def images():
        yield from (np.zeros((4, 4, 3), np.uint8) for _ in range(50_000))
        pytest.fail("everything was read before the first answer")

    assert next(cnn_lab.load(run).stream(images()))[0].label in CLASSES


@pytest.mark.parametrize("name", ["run", "nested_run", "frozen_run"])
def test_onnx_gives_the_same_answers(cli, request, name, others):
    run = request.getfixturevalue(name)
    status, output, errors = cli("export", run, "out/model.onnx")
    assert (status, errors, len(output.splitlines())) == (0, "", 2), errors
    assert [file.name for file in Path("out").iterdir()] == ["model.onnx"]
    assert b"cnn_lab" not in Path("out/model.onnx").read_bytes()
    assert logging.root.manager.disable == logging.NOTSET

    import onnxruntime

    session = onnxruntime.InferenceSession("out/model.onnx")
    about = session.get_modelmeta().custom_metadata_map
    classes = json.loads(about["classes"])
    predictions = cnn_lab.load(run).predict(others, top=len(classes))
    pixels = [decode(p.path, int(about["image_size"]), about["resize"]) for p in predictions]
    (found,) = session.run(None, {"images": np.stack(pixels)})
    expected = [[p.labels[name] for name in classes] for p in predictions]
    np.testing.assert_allclose(found, expected, atol=export.TOLERANCE)


def test_an_export_that_fails_its_check_leaves_the_old_file(cli, run, monkeypatch):
    monkeypatch.setattr(export, "TOLERANCE", -1)
    Path("model.onnx").write_text("old")
    status, _, errors = cli("export", run, "model.onnx")
    assert (status, Path("model.onnx").read_text()) == (1, "old")
    assert "differ" in errors


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["predict", "nothing.jpg"], "nothing.jpg does not exist"),
        (["predict", ".", "--top", "0"], "--top must be"),
        (["predict", ".", "--explain", __file__], "is a file"),
        (["export", "best.ckpt"], "ends in .onnx"),
        (["report", "-o", "config.yaml"], "ends in .html"),
    ],
)
def test_bad_arguments_are_refused(cli, run, words, message):
    with pytest.raises(UserError, match=message):
        cli(words[0], run, *words[1:])


@pytest.mark.parametrize("words", [["eval"], ["predict", "."], ["export", "m.onnx"], ["report"]])
def test_a_run_that_names_code_needs_trust(cli, run, words):
    config = Path(shutil.copytree(run.path, "theirs"), "config.yaml")
    config.write_text(config.read_text().replace("loggers: {}", "loggers: {a: {_target_: b.C}}"))
    with pytest.raises(UserError, match="--trust-code"):
        cli(words[0], "theirs", *words[1:])
    assert cli("eval", "theirs", "--trust-code")[0] == 0
