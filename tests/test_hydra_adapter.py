"""What the adapter assumes of Hydra. These fail when a release of Hydra moves something."""

import re
from pathlib import Path

import pytest

import cnn_lab
from cnn_lab.settings import hydra_adapter
from cnn_lab.settings.hydra_adapter import LAUNCHERS, Axis, Loader, parse_value

SLIPS = {
    "+hydra.launcher.": ("seed: 1", ["hydra.launcher.n_jobs=2"]),
    "Could not find 'experiment/": ("defaults: [model: tiny]", []),
    "Could not override 'experiment/": ("defaults: [override model: tiny]", []),
    "Cannot merge DictConfig with ListConfig": (
        "defaults: [override /model: tiny]\nmodel: {blocks: {conv1: {}}}",
        [],
    ),
}


def test_only_the_adapter_imports_hydra():
    files = Path(cnn_lab.__file__).parent.rglob("*.py")
    pattern = re.compile(r"^\s*(from|import) hydra\b", re.M)
    importers = [file.name for file in files if pattern.search(file.read_text("utf-8"))]
    assert importers == ["hydra_adapter.py"]


@pytest.mark.parametrize("phrase", hydra_adapter._REMEDIES)
def test_each_phrase_is_still_in_hydras_message(phrase):
    text, words = SLIPS[phrase]
    Path("experiment").mkdir()
    Path("experiment/x.yaml").write_text(text)
    with pytest.raises(cnn_lab.UserError) as caught:
        Loader(Path.cwd()).compose("config", ["experiment=x", *words])
    assert str(caught.value).endswith(hydra_adapter._REMEDIES[phrase])


@pytest.mark.parametrize(("target", "name"), LAUNCHERS.items())
def test_each_launcher_is_where_it_was(target, name):
    assert Loader().compose("config", [f"hydra/launcher={name}"]).hydra.launcher._target_ == target


def test_a_launcher_gives_each_task_its_number_and_writes_nothing():
    numbers = []
    Loader().launcher("basic", {}, lambda config: numbers.append(config.job))([3, 5])
    assert (numbers, list(Path().iterdir())) == ([3, 5], [])


def test_swept_text_loses_its_quotes():
    assert parse_value("a='1','b'", "'1','b'") == Axis(["1", "b"])
