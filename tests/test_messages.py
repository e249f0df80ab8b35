"""A newcomer's slips, and what small or odd data makes a run say."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from photos import draw_photos
from PIL import Image
from running import SMOKE, cli, not_on_windows, start

import cnn_lab
from cnn_lab import UserError
from cnn_lab.cli.arguments import parse_arguments
from cnn_lab.cli.commands import COMMANDS
from cnn_lab.runs.folder import RunFolder
from cnn_lab.system.errors import missing_extra


def command(words):
    name, arguments = parse_arguments(words.split())
    return COMMANDS[name](arguments)


def train_on(counts, *words):
    random = np.random.default_rng(0)
    for name, count in counts.items():
        Path("photos", name).mkdir(parents=True)
        for number in range(count):
            pixels = random.integers(0, 256, (32, 32, 3), np.uint8)
            Image.fromarray(pixels).save(f"photos/{name}/{number}.png")
    return cnn_lab.train(*SMOKE, "data=folder", "data.root=photos", "hydra.run.dir=run", *words)


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("learning_rate=0.1", "Did you mean optimizer.lr?"),
        ("epochs=5", "Did you mean trainer.max_epochs?"),
        ("trainer.batch_size=8", "Did you mean data.batch_size?"),
        ("data.image_size=8", "Did you mean model.image_size?"),
        ("model.blocks.conv1.filters=8", "channels, kernel"),
        ("--lr 0.1", "optimizer.lr=3e-4"),
        ("train data=folder", "give only KEY=VALUE"),
        ("data=photos", "data=folder data.root=DIR"),
        ("-m seed=0,1 hydra.launcher=joblib", "hydra/launcher=joblib"),
        ("-m seed=0,1 hydra.launcher.n_jobs=2", "hydra/launcher=joblib"),
        ("model.blocks=[{type:flatten},{type:dense}]", "implied"),
        ("model.blocks.logits.activation=softmax", "leave it out"),
        ("repeat absent", "does not exist"),
    ],
)
def test_a_slip_on_the_command_line_gets_its_remedy(words, remedy):
    with pytest.raises(UserError) as caught:
        command(words)
    assert remedy in str(caught.value)


@pytest.mark.parametrize(
    ("group", "text", "remedy"),
    [
        ("experiment", "optimizer.lr: 0.1", "optimizer: {lr"),
        ("experiment", "defaults: [model: tiny]", "- override /model"),
        ("experiment", "defaults: [override model: tiny]", "- override /model"),
        ("experiment", "defaults: [override /model: tiny]\nmodel: {blocks: {conv1: {}}}", "edits"),
        ("experiment", "optimizer:\n  lr:0.1", "an ordinary space"),
        ("experiment", "optimizer:\n  lr=0.1", "an ordinary space"),
        ("model", "model: {blocks: [{type: dense}]}", "Remove that line"),
        ("model", "blocks: {out: {type: dense}}", "Write each block as `- "),
        ("model", "blocks: [{name: last one, type: dense}]", "only letters, digits"),
        ("model", "blocks: []", "it should have at least 1 item"),
    ],
)
def test_a_slip_in_a_file_gets_its_remedy(group, text, remedy):
    Path("mine", group).mkdir(parents=True)
    Path("mine", group, "x.yaml").write_text(text)
    with pytest.raises(UserError) as caught:
        cnn_lab.configure(f"{group}=x", config_dir="mine")
    assert remedy in str(caught.value)


def test_a_path_near_a_run_points_to_the_run():
    train_on({"a": 3, "b": 3})
    best = "run/checkpoints/best.ckpt"
    for words in (f"eval {best}", "eval .", f"{' '.join(SMOKE)} model.init_from={best}"):
        with pytest.raises(UserError, match=r"not a run folder.* such as run\."):
            command(words)


def test_python_refuses_what_is_not_a_word_or_an_image():
    with pytest.raises(UserError, match="KEY=VALUE"):
        cnn_lab.train(["experiment=smoke"])
    with pytest.raises(UserError, match="Cannot predict from bytes"):
        cnn_lab.load(train_on({"a": 3, "b": 3})).predict(Path("photos/a/0.png").read_bytes())


def test_a_missing_extra_names_its_packages():
    assert 'pip install "optuna>=' in missing_extra("optuna", "search")
    assert "timm" not in missing_extra("onnx", "export")


def test_a_run_names_its_classes_and_says_when_validation_means_little():
    log = train_on({"soup": 30, "rice": 2}).log_file.read_text("utf-8")
    assert "rice 2, soup 24" in log
    assert "No validation image has the label rice." in log
    assert "With 6 validation images, scores say little." in log


def test_a_small_validation_set_scores_the_same_in_its_epoch_and_at_the_end():
    run = train_on({"a": 20, "b": 20}, "trainer.precision=bf16", "trainer.max_epochs=1")
    assert run.read_metrics()[-1]["val/loss"] == pytest.approx(run.result.val["loss"], rel=1e-5)


def test_eval_says_when_other_data_holds_training_images(capsys):
    run = train_on({"a": 5, "b": 5})
    Path("copies/a").mkdir(parents=True)
    for number, row in enumerate(run.read_split()):
        shutil.copy(Path("photos", row.path), f"copies/a/copy{number}.png")
    assert command("eval run data.root=copies") == 0
    assert "trained on 8 of these images" in capsys.readouterr().err
    draw_photos("later", {"a": 5, "b": 5})
    words = ["data=folder", "data.root=later", "model.init_from=run", "hydra.run.dir=next"]
    assert command(" ".join(["repeat run", *words])) == 0
    assert command("repeat next model.init_from=next hydra.run.dir=last") == 0
    for name in ("next", "last"):
        assert command(f"eval {name} data.root=copies") == 0
        assert "trained on 8 of these images" in capsys.readouterr().err


def test_forced_colour_puts_no_progress_bar_into_json():
    train_on({"a": 3, "b": 3})
    words = ["eval", "run", f"data.root={shutil.copytree('photos', 'moved')}", "--json"]
    assert json.loads(cli(*words, env=os.environ | {"FORCE_COLOR": "1"}).stdout)["val"]


def test_the_help_fits_80_columns():
    assert max(map(len, cli("--help").stdout.splitlines())) <= 80


@not_on_windows("it reports a closed pipe as an invalid argument")
def test_a_run_goes_on_when_its_reader_has_gone():
    with start("experiment=smoke", "trainer.max_steps=2", "hydra.run.dir=run") as process:
        process.stdout.close()
    assert process.returncode == 0 and RunFolder("run").result.status == "finished"
