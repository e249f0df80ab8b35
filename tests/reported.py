"""Runs and a sweep whose pages the tests read, and use in a browser."""

import shutil

import numpy as np
import pytest
from photos import FROZEN, draw_photos
from PIL import Image

import cnn_lab
from cnn_lab.cli.arguments import parse_arguments
from cnn_lab.cli.commands import report_command
from cnn_lab.runs.sweep import SweepFolder, SweepPlan

NAMES = ["<img src=x onerror=alert(1)>", "猫 & قطة {{ 7 * 7 }} </script>'"]
QUICK = ("trainer.threads=1", "trainer.max_epochs=2", "data.batch_size=8", "data.val_fraction=0.4")


def train(folder, *words):
    return cnn_lab.train(f"hydra.run.dir={folder / 'run'}", "model=tiny", *QUICK, *words)


@pytest.fixture(scope="session")
def noise_run(tmp_path_factory):
    """Two classes of noise, so that there are mistakes."""
    folder, random = tmp_path_factory.mktemp("two"), np.random.default_rng(0)
    lines = ["file,label"]
    for number in range(40):
        pixels = random.integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"é&lt;{number}.png")
        lines.append(f"é&lt;{number}.png,{NAMES[number % 2]}")
    (folder / "labels.csv").write_text("\n".join(lines), encoding="utf-8")
    table = f"data.table={folder / 'labels.csv'}"
    return train(folder, "data=csv", table, "data.label_separator=none")


@pytest.fixture(scope="session")
def multi_run(tmp_path_factory):
    words = ("data=demo", "data.images=60", "data.multi_label=true", "loss=weighted")
    return train(tmp_path_factory.mktemp("multi"), *words)


@pytest.fixture(scope="session")
def large_run(tmp_path_factory):
    """1,000 classes and 100 blocks."""
    folder, random = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    lines = ["file,label"]
    for number in range(2000):
        Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).save(folder / f"{number}.bmp")
        lines.append(f"{number}.bmp,species_{number % 1000}")
    (folder / "labels.csv").write_text("\n".join(lines))
    inner = "[{type:conv,channels:4,init:{type:identity}}]"
    return train(
        folder,
        *("data=csv", f"data.table={folder / 'labels.csv'}", "data.val_fraction=0.5"),
        *("model.image_size=4", "trainer.max_steps=2", "trainer.fast_kernels=false"),
        f"model.blocks=[{{type:repeat,times:99,blocks:{inner}}},{{type:dense}}]",
    )


@pytest.fixture(scope="session")
def large_sweep(tmp_path_factory, noise_run):
    """200 jobs, made from one run's files: 100 rates with two seeds each."""
    run = noise_run
    sweep, jobs = SweepFolder(tmp_path_factory.mktemp("sweep")), []
    settings, result, random = run.read_settings(), run.result, np.random.default_rng(0)
    for number in range(200):
        rate, seed, job = (1 + number // 2) / 1000, number % 2, sweep.job(number)
        optimizer = settings.optimizer.model_copy(update={"lr": rate})
        job.create(settings.model_copy(update={"seed": seed, "optimizer": optimizer}), [])
        jobs.append({"optimizer.lr": rate, "seed": seed})
        if number == 0:  # still waiting
            continue
        steps = np.arange(1, 101)
        accuracy = (20 + number // 4) * (1 - 0.95**steps) + random.normal(0, 1, 100)
        lines = [f"{10 * s},{2 - a / 50},{a}" for s, a in zip(steps, accuracy, strict=True)]
        job.metrics_file.write_text("\n".join(["step,train/loss,val/accuracy", *lines]))
        val = {"loss": 1.0, "accuracy": 20.0 + number // 4 + seed}
        job.write_result(result.model_copy(update={"val": val}))
    shutil.copy(run.report_file, sweep.job(199).report_file)
    sweep.write_plan(SweepPlan(jobs=jobs, launcher={}))
    assert report(sweep.path) == 0
    return sweep


@pytest.fixture(scope="session")
def audited_run(tmp_path_factory):
    """Three red photos lie among the blue ones."""
    folder = tmp_path_factory.mktemp("audited")
    tints = {"=red": (60, 0, 0), "blue": (0, 0, 60), "green": (0, 60, 0)}
    photos = draw_photos(folder / "photos", dict.fromkeys(tints, 30), tints=tints)
    for number in range(3):
        (photos / f"=red/0-{number}.png").rename(photos / f"blue/odd, '{number}'.png")
    return cnn_lab.learn(photos, *FROZEN, f"hydra.run.dir={folder / 'run'}")


def report(*words):
    return report_command(parse_arguments(["report", *map(str, words)])[1])
