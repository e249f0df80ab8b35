"""A user's own loss, augmentation and data, and notebooks."""

import json
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import torch
from photos import FROZEN, TINTS, scene
from running import SMOKE, assert_same_weights, cli
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import cnn_lab
from cnn_lab import UserError
from cnn_lab.data.sources.arrays.items import Items
from cnn_lab.inference.export import export
from cnn_lab.runs.folder import RunFolder

PARTS = """
import random

import torch
import torch.nn.functional as F
from torchvision.transforms import v2


def focal(logits, targets, gamma=2.0):
    each = F.cross_entropy(logits, targets, reduction="none")
    return (1 - torch.exp(-each)) ** gamma * each


def cross_entropy(logits, targets):
    return F.cross_entropy(logits, targets)


dims = lambda image: image // random.randint(1, 2)
turned = v2.Compose([v2.RandomRotation(20), v2.ColorJitter(0.3), dims])
gives_number = lambda logits, targets: 1.0
gives_matrix = lambda logits, targets: logits @ logits.T @ logits[:, :2]
gives_nan = lambda logits, targets: (logits - 1e9).log().mean()
detached = lambda logits, targets: logits.detach().mean()
shrinks = v2.Resize(5)
normalises = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.1] * 3)])
makes_nan = lambda image: image * float("nan")
"""
OWN = [*SMOKE, "loss=custom", "loss.path=parts.focal", "augment.path=parts.turned"]
SMALL = ["model=tiny", "model.image_size=16", "trainer.threads=1", "data.batch_size=16"]


@pytest.fixture
def parts(monkeypatch):
    Path("parts.py").write_text(PARTS)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("parts", None)


@pytest.fixture(scope="module")
def data():
    rng, labels = np.random.default_rng(0), ["red", "blue", "green"] * 30
    return np.stack([scene(rng, TINTS[label]) for label in labels]), labels


def test_own_parts_train_sweep_and_resume_exactly(parts):
    cli("-m", *OWN, "loss.args.gamma=1,2", "trainer.max_steps=12", "hydra.sweep.dir=sweep")
    first, whole = RunFolder("sweep/0"), RunFolder("sweep/1")
    assert first.result.val["loss"] != whole.result.val["loss"]
    half = cnn_lab.train(*OWN, "trainer.max_steps=5")
    with pytest.raises(UserError, match=r"parts\.focal.*--trust-code"):
        cnn_lab.resume(half, "trainer.max_steps=12")
    cnn_lab.resume(half, "trainer.max_steps=12", trust_code=True)
    assert_same_weights(half.last_checkpoint, whole.last_checkpoint)


def test_an_own_loss_trains_as_the_built_in_one_does(parts):
    words = [*SMOKE, "trainer.max_steps=8", "trainer.precision=fp32"]
    own = cnn_lab.train(*words, "loss=custom", "loss.path=parts.cross_entropy")
    assert own.result.val["loss"] == pytest.approx(cnn_lab.train(*words).result.val["loss"], 1e-4)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("loss.path=parts.gives_number", "gives a float for"),
        ("loss.path=parts.gives_matrix", r"shape \(8, 2\)"),
        ("loss.path=parts.gives_nan", "gives NaN"),
        ("loss.path=parts.detached", "no gradient"),
        ("loss.path=parts.absent", "cannot be loaded"),
        ("augment.path=parts.shrinks", r"shape \(3, 5, 5\)"),
        ("augment.path=parts.normalises", "Leave out Normalize"),
        ("augment.path=parts.makes_nan", "gives NaN"),
    ],
)
def test_a_faulty_part_is_named_before_anything_is_written(parts, word, message):
    with pytest.raises(UserError, match=f"{word}.*{message}"):
        cnn_lab.train(*OWN, word)
    assert not Path("outputs").exists()


class Pictures(torch.utils.data.Dataset):
    classes = ("blue", "green", "red")

    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = torch.from_numpy(self.images[index]).permute(2, 0, 1)
        return image, self.classes.index(self.labels[index])


def test_arrays_and_a_dataset_give_the_same_run_which_resumes_only_on_the_same_data(data):
    images, labels = data
    whole = cnn_lab.train(*SMALL, "trainer.max_steps=9", data=data)
    half = cnn_lab.train(*SMALL, "trainer.max_steps=4", data=Subset(Pictures(*data), range(90)))
    more = "trainer.max_steps=9"
    with pytest.raises(UserError, match=r"cnn_lab\.resume"):
        cnn_lab.resume(half, more)
    with pytest.raises(UserError, match=r"another label \(image 0\)"):
        cnn_lab.resume(half, more, data=(images, ["blue", *labels[1:]]))
    changed = images.copy()
    changed[7, 0, 0] += 1
    with pytest.raises(UserError, match=r"other content \(image 7\)"):
        cnn_lab.resume(half, more, data=(changed, labels))
    cnn_lab.resume(half, more, data=data)
    assert_same_weights(half.last_checkpoint, whole.last_checkpoint)


def test_learn_on_float_tensors_predicts_reports_and_exports(data):
    images, labels = data
    tensors = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    numbers = torch.tensor([Pictures.classes.index(label) for label in labels])
    run = cnn_lab.learn(*FROZEN, data=TensorDataset(tensors, numbers))
    assert run.result.val["accuracy"] > 90 and run.result.classes == ["0", "1", "2"]
    model = cnn_lab.load(run)
    assert model.predict(tensors[:5], top=3) == model.predict(images[:5], top=3)
    with pytest.warns(match="the run knows 0–1"):
        assert model.predict(tensors[0].bfloat16() * 255)[0].error
    assert "Wrote" in export(model, Path("model.onnx"))
    page = run.report_file.read_bytes()
    cli("report", run.path)
    assert run.report_file.read_bytes() == page


def test_own_splits_several_labels_and_the_advice_in_python(data):
    images, _ = data
    rows = np.random.default_rng(0).integers(2, size=(90, 3))
    splits = {"train": (images[:60], rows[:60]), "valid": (images[60:], rows[60:])}
    run = cnn_lab.train(*SMALL, "loss=sigmoid", "trainer.max_steps=400", data=splits)
    assert run.result.multi_label and run.result.counts == {"train": 60, "val": 30, "test": 0}
    advice = run.result.health.findings[0].command
    again = eval(advice, {"cnn_lab": cnn_lab, "data": splits})
    assert again.result.status == "finished" and again.path != run.path


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x, y: (x, y[:-1]), "90 images and 89 labels"),
        (lambda x, y: x, r"uint8 array of shape \(90, 32, 32, 3\)"),
        (lambda x, y: DataLoader(Pictures(x, y)), r"\.dataset"),
        (lambda x, y: (x, np.linspace(0, 1, 90)), "image 1 the label .* whole number"),
        (lambda x, y: (x, [None] * 90), "image 0 the label None"),
        (lambda x, y: (x, [[0, 2]] * 90), "row of 0 and 1"),
        (lambda x, y: (np.where(x == x[0, 0, 0, 0], np.nan, x), y), "NaN in image 0"),
        (lambda x, y: (x.reshape(90, -1), y), r"image 0 of data=.*\(3072,\)"),
        (lambda x, y: [{"image": i} for i in x], "gives a dict for image 0"),
        (lambda x, y: {"x": x, "y": y}, "has the keys x, y"),
        (lambda x, y: Pictures(x, ["pink"] * 90), "fails on image 0: ValueError"),
    ],
)
def test_faulty_data_is_named(data, make, message):
    with pytest.raises(UserError, match=message):
        cnn_lab.train(*SMALL, data=make(*data))
    assert not Path("outputs").exists()


def test_a_notebook_shows_one_bar_plain_lines_and_the_page():
    cell = nbformat.v4.new_code_cell(f"import cnn_lab\ncnn_lab.train(*{SMOKE})")
    nbclient.execute(nbformat.v4.new_notebook(cells=[cell]))
    text = "".join(output.get("text", "") for output in cell.outputs)
    assert "Health:" in text and "\r" not in text
    assert all(output.get("name") != "stderr" for output in cell.outputs), cell.outputs
    bars = [output for output in cell.outputs if output.output_type == "display_data"]
    assert 1 <= len(bars) <= 3 and "progress" not in json.dumps(bars)
    assert cell.outputs[-1].data["text/html"].startswith("<iframe")


def test_labels_that_a_transform_has_changed_are_not_given_the_old_names(data):
    pictures = Pictures(*data)
    assert Items(Subset(pictures, [0]), "train").item(0)[2] == (data[1][0],)
    pictures.target_transform = int
    assert Items(Subset(pictures, [0]), "train").item(0)[2][0].isdigit()
    other = Pictures(*data)
    other.classes = Pictures.classes[::-1]
    with pytest.raises(UserError, match="different classes"):
        Items(ConcatDataset([Pictures(*data), other]), "train")
