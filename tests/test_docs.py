"""The manual is run, and the package is held to what the manual says of it."""

import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from photos import scene
from PIL import Image

import cnn_lab
from cnn_lab.cli.arguments import parse_arguments
from cnn_lab.cli.commands import COMMANDS
from cnn_lab.inference import int8

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TINY = ["experiment=smoke", "data.images=44", "trainer.max_steps=1"]
# These start other processes, and have tests of their own.
ELSEWHERE = ("hydra/launcher", "trainer.devices")
ON_A_CLUSTER = ROOT / "docs/guides/cluster.md"


def examples(page):
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
        if language in ("sh", "console"):
            found = re.findall(r"^(?:\$ )?(?:cnn-lab|python -m cnn_lab) (.*)", text, re.M)
            yield from (("command", line) for line in found)
        elif language in ("yaml", "python"):
            yield language, text


def run_command(words):
    try:
        name, arguments = parse_arguments(words)
        return COMMANDS[name](arguments)
    except SystemExit as exit:  # of --help
        return exit.code


def shortened(words):
    if words[0] in ("eval", "predict", "export", "report", "describe", "resume", "--help"):
        return words
    words = [re.sub(r"search.trials=\d+", "search.trials=2", word) for word in words]
    if any("finetune" in word or word in ("learn", "experiment=photos") for word in words):
        words += ["model.blocks.backbone.download=false", "model.image_size=28"]
    if {"data=demo", "experiment=smoke", "experiment=demo", "experiment=wide"} & set(words):
        words += ["data.images=44"]
    return [*words, "trainer.max_steps=1", "trainer.threads=1"]


def draw_scans(folder):
    folder.mkdir()
    rng, lines = np.random.default_rng(len(folder.name)), ["file,label,patient_id"]
    for number in range(40):
        values = 8 * np.asarray(scene(rng).convert("L").resize((64, 16)), np.uint16)
        Image.fromarray(values).save(folder / f"{number}.tif")
        lines.append(f"{number}.tif,{'normal' if number % 5 else 'fracture'},P{number // 2}")
    (folder / "labels.csv").write_text("\n".join(lines))


@pytest.fixture
def users_files(monkeypatch):
    """Everything that the examples name."""
    photos = cnn_lab.configure(*TINY).data.root
    for name in ("photos", "new_photos", "more_photos"):
        shutil.copytree(photos, name)
    images = sorted(Path("photos").glob("*/*.*"))
    shutil.copy(images[0], "photo.jpg")
    Path("test.csv").write_text("".join(f"{file},{file.parent.name}\n" for file in images))
    Path("corrections.csv").write_text(f"path,correction\n{images[0].relative_to('photos')},skip")
    for name in ("scans", "other_site"):
        draw_scans(Path(name))
    monkeypatch.setattr(int8, "MOST_LOST", 100)  # a backbone of random weights has no margin
    monkeypatch.setattr(sys, "path", list(sys.path))
    cifar = Path("home/cifar-10-batches-bin")
    cifar.mkdir(parents=True)
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        (cifar / f"{name}.bin").write_bytes(b"".join(bytes([n]) * 3073 for n in range(10)))
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(Path.cwd()))
    monkeypatch.setenv("CNN_LAB_HOME", str(cifar.parent.absolute()))
    cnn_lab.train(*TINY, "hydra.run.dir=RUN")
    run_command(["-m", *TINY, "hydra.sweep.dir=SWEEP"])


def follow(page, skipped=ELSEWHERE):
    for language, text in examples(page):
        if name := re.match(r"# (\S+\.(py|yaml))\n", text):
            Path(name[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(name[1]).write_text(text)
        elif language == "python":
            exec(text, {})
        elif not any(word in text for word in skipped):
            assert run_command(shortened(shlex.split(text, comments=True))) == 0, text


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(examples(p)) and p != ON_A_CLUSTER], ids=lambda p: p.name
)
def test_the_examples_run(page, users_files):
    follow(page)
    sys.modules.pop("parts", None)


@pytest.mark.server
@pytest.mark.skipif("SLURM_CONF" not in os.environ, reason="start Slurm with .ci/slurm")
def test_the_cluster_guide_runs(users_files):
    follow(ON_A_CLUSTER, skipped=())
    assert Path("two/report.html").is_file() and Path("seeds/leaderboard.csv").is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_is_in_step_with_the_settings():
    made = runpy.run_path(str(ROOT / "docs/make_reference.py"))["reference"]()
    assert (ROOT / "docs/reference.md").read_text("utf-8") == made, "python docs/make_reference.py"
