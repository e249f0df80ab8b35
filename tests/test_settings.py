import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from running import cli

from cnn_lab import UserError, configure
from cnn_lab.settings.validation import validate

EXPERIMENT = """\
# @package _global_
defaults:
  - override /model: mine
optimizer:
  lr: 3e-4
model:
  edits: {conv1: {kernel: 5}}
"""
MODEL = "image_size: 16\nblocks:\n  - {type: conv, channels: 4}\n  - {type: dense}\n"


def write(name, text, encoding="utf-8"):
    path = Path("mine", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("optimzer.lr=1", "Unknown key optimzer. Did you mean optimizer"),
        ("trainer.max_epoch=1", "Did you mean trainer.max_epochs"),
        ("loss.pos_weight=2", "belongs to loss=weighted"),
        ("optimizer.lr=fast", "optimizer.lr='fast': it should be a valid number"),
        ("optimizer.lr=-1", "optimizer.lr=-1: it should be greater than 0"),
        ("optimizer.lr=nan", "optimizer.lr"),
        ("trainer.max_epochs=true", "not true or false"),
        ("trainer=3", "trainer holds several settings"),
        ("seed.x=3", "seed"),
        ("model=cifar", "Did you mean cifar10"),
        ("model.blocks.conv3.channels=1", "conv3: no such block"),
        ("model.blocks.conv1.chanels=1", "Did you mean model.blocks.conv1.channels"),
        ("model.blocks.conv1.init.std=x", "model.blocks.conv1.init.std='x'"),
        ("model.blocks.conv1.type=cnv", "model.blocks.conv1: unknown type cnv. Did you mean conv"),
        ("model.blocks.logits.units=3", "one output per class"),
        ("model=resnet9 model.blocks.conv3.kernel=0", "model.blocks.conv3.kernel=0"),
        ("data=folder", "data.root is missing"),
        ("seed=1,2", "cnn-lab -m"),
        ("seed", "KEY=VALUE"),
        ("seed=${nothing}", "nothing"),
    ],
)
def test_bad_settings_are_named(words, message):
    with pytest.raises(UserError) as caught:
        configure(*words.split())
    assert message in str(caught.value)


def test_the_model_follows_the_data_unless_named():
    assert configure().model.image_size == 32
    assert configure("data=demo").model.image_size == 128
    assert configure("data=demo", "model=cifar10").model.image_size == 32


def test_any_setting_of_a_block_can_be_overridden():
    conv = configure("model.blocks.conv1.stride=2", "model.blocks.conv1.init.bias=0").model.blocks[
        0
    ]
    assert (conv.stride, conv.init.bias, conv.init.std) == (2, 0, 0.05)


def test_choosing_an_option_starts_from_its_own_defaults():
    preset = "experiment=cifar10_tutorial"
    assert configure(preset, "optimizer=adam").optimizer == configure().optimizer
    assert configure(preset, "optimizer=sgd").optimizer.lr == 0.1
    data = configure("experiment=smoke", "data=folder", "data.root=x").data
    assert (data.type, data.batch_size) == ("folder", 16)


def test_a_limit_on_the_command_line_replaces_a_presets():
    trainer = configure("experiment=smoke", "trainer.max_steps=500").trainer
    assert (trainer.max_epochs, trainer.max_steps) == (None, 500)
    assert configure().trainer.max_epochs == 10


@pytest.mark.parametrize(
    "name",
    [
        "a b",
        "照片",
        "a=b",
        "(1)",
        "[x]",
        "#1",
        "it's",
        "2024_01_05",
        "1.10",
        "7",
        "a,b",
        "http",
        "~x",
    ],
)
def test_a_path_works_as_typed(name):
    assert configure("data=folder", f"data.root={name}").data.root == Path.cwd() / name


def test_a_tilde_is_the_home_folder():
    assert configure("data=folder", "data.root=~/p").data.root == Path.home() / "p"


@pytest.mark.parametrize(
    ("save", "encoding"),
    [
        (lambda text: text, "utf-8-sig"),
        (lambda text: text, "utf-16"),
        (lambda text: text.replace("\n", "\r\n"), "utf-8"),
        (lambda text: "# Größe\n\n" + text, "utf-8"),
        (lambda text: text.replace("# @package _global_\n", ""), "utf-8"),
    ],
)
def test_files_work_as_editors_save_them(save, encoding):
    write("experiment/trial.yml", save(EXPERIMENT), encoding)
    write("model/mine.yaml", save(MODEL), encoding)
    settings = configure("experiment=trial", config_dir="mine")
    assert (settings.optimizer.lr, settings.model.blocks[0].kernel) == (3e-4, 5)


@pytest.mark.parametrize("suffix", ["yaml", "yml", "YAML"])
def test_a_users_file_wins_over_a_built_in(suffix):
    write(f"model/cifar10.{suffix}", MODEL)
    assert configure(config_dir="mine").model.image_size == 16


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MODEL + "image_sise: 3\n", "Did you mean model.image_size"),
        (MODEL.replace("  - ", "\t- "), "mine.yaml is not valid YAML"),
        (MODEL + "image_size: 8\n", "duplicate key"),
        ("- {type: dense}\n", "is a list"),
        ("blocks: [conv]\n", "has no type"),
    ],
)
def test_bad_files_are_named(text, message):
    write("model/mine.yaml", text)
    with pytest.raises(UserError, match=message):
        configure("model=mine", config_dir="mine")


def test_the_printed_config_is_complete_and_overrides_may_surround_a_flag():
    printed = cli("model=resnet9", "--cfg", "job", "seed=3").stdout
    assert validate(yaml.safe_load(printed)) == configure("model=resnet9", "seed=3")


@pytest.mark.parametrize(
    "words", [["--help"], ["--cfg", "job"], ["optimizer.rl=1"], ["-m", "seed=1,x"], ["resume", "."]]
)
def test_quick_answers_do_not_import_torch(words):
    command = [sys.executable, "-X", "importtime", "-m", "cnn_lab", *words]
    imported = subprocess.run(command, capture_output=True, text=True).stderr
    assert "cnn_lab.cli" in imported
    assert " torch\n" not in imported


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["optimizer.rl=1"], "optimizer.lr"),
        (["descibe"], "Did you mean describe"),
        (["data=folder", "data.root=absent"], "absent"),
        (["experiment=smoke", "model.blocks.conv2.groups=3"], "conv2"),
        (["-m", "experiment=smoke", "model.blocks.conv2.groups=1,2,3"], "groups=3"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_nothing(words, message):
    assert message in cli(*words, status=2).stderr
    assert not list(Path.cwd().iterdir())
