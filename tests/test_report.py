import html
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics

import cnn_lab
from cnn_lab.cli.arguments import parse_arguments
from cnn_lab.cli.commands import report_command
from cnn_lab.data.dataset import Dataset
from cnn_lab.inference.own_data import load_own
from cnn_lab.report import charts
from cnn_lab.report.classes import Breakdown
from cnn_lab.report.run_page import sections
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.result import Finding, Health
from cnn_lab.runs.sweep import SweepFolder, SweepPlan

NAMES = ["<img src=x onerror=alert(1)>", "猫 & قطة {{ 7 * 7 }}"]
FROM_LOGS = {"health", "curves", "blocks", "repeat"}
EVERYTHING = FROM_LOGS | {"kernels", "feature-maps", "confusion", "classes", "mistakes"}
QUICK = ("trainer.threads=1", "trainer.max_epochs=2", "data.batch_size=8", "data.val_fraction=0.4")


def train(folder, *words):
    return cnn_lab.train(f"hydra.run.dir={folder / 'run'}", "model=tiny", *QUICK, *words)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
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


@pytest.fixture(scope="module")
def multi_run(tmp_path_factory):
    words = ("data=demo", "data.images=60", "data.multi_label=true", "loss=weighted")
    return train(tmp_path_factory.mktemp("multi"), *words)


@pytest.fixture(scope="module")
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


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, run):
    """A hundred jobs, made from one run's files: 50 rates with two seeds each."""
    sweep, jobs = SweepFolder(tmp_path_factory.mktemp("sweep")), []
    settings, result, random = run.read_settings(), run.result, np.random.default_rng(0)
    for number in range(100):
        rate, seed, job = (1 + number // 2) / 1000, number % 2, sweep.job(number)
        optimizer = settings.optimizer.model_copy(update={"lr": rate})
        job.create(settings.model_copy(update={"seed": seed, "optimizer": optimizer}), [])
        jobs.append({"optimizer.lr": rate, "seed": seed})
        if number == 0:  # still waiting
            continue
        steps = np.arange(1, 101)
        accuracy = (40 + number // 2) * (1 - 0.95**steps) + random.normal(0, 1, 100)
        lines = [f"{10 * s},{2 - a / 50},{a}" for s, a in zip(steps, accuracy, strict=True)]
        job.metrics_file.write_text("\n".join(["step,train/loss,val/accuracy", *lines]))
        val = {"loss": 1.0, "accuracy": 40.0 + number // 2 + seed}
        job.write_result(result.model_copy(update={"val": val}))
    shutil.copy(run.report_file, sweep.job(99).report_file)
    sweep.write_plan(SweepPlan(jobs=jobs, launcher={}))
    assert report(sweep.path) == 0
    return sweep


def report(*words):
    return report_command(parse_arguments(["report", *map(str, words)])[1])


def read(folder):
    return folder.report_file.read_text(encoding="utf-8")


def copy_without_data(run):
    copy = RunFolder(shutil.copytree(run.path, "copy"))
    settings = copy.read_settings()
    data = settings.data.model_copy(update={"table": Path("gone/labels.csv").absolute()})
    copy.write_settings(settings.model_copy(update={"data": data}))
    return copy


def test_a_run_writes_a_whole_page_in_which_names_stay_text(run):
    page = read(run)
    assert sections(page) == EVERYTHING
    assert all(html.escape(name) in page for name in NAMES)
    assert "é&amp;lt;" in page and NAMES[0] not in page
    assert f"{run.result.val['accuracy']:.2f}%" in page
    assert all(source.startswith("data:") for source in re.findall(r' src="(.*?)"', page))
    assert "<script" not in page and "://" not in page


def test_a_multi_label_page_has_average_precision(multi_run):
    page = read(multi_run)
    assert sections(page) == EVERYTHING - {"confusion"}
    assert "Average precision" in page and f"{multi_run.result.val['map']:.2f}%" in page


def test_a_backbone_shows_feature_maps_from_inside(tmp_path):
    backbone = (f"model.blocks.backbone.{word}" for word in ("download=false", "model=test_resnet"))
    words = ("data=demo", "data.images=44", "model=pretrained", "model.image_size=64", *backbone)
    page = read(train(tmp_path, *words))
    assert sections(page) == EVERYTHING and "backbone.conv1" in page


def test_a_page_of_1000_classes_and_100_blocks_stays_small(large_run):
    page = read(large_run)
    assert sections(page) == EVERYTHING
    assert len(set(re.findall(r"species_\d+", page))) == 1000 and "conv1.99" in page
    assert len(page) < 800_000


@pytest.mark.parametrize("name", ["run", "multi_run"])
def test_scores_per_class_agree_with_scikit_learn(request, name):
    run = request.getfixturevalue(name)
    model = cnn_lab.load(run)
    dataset = load_own(run, model.settings, model.settings.data)
    logits = model.evaluate(dataset)["val"].logits
    breakdown = Breakdown(model, dataset, "val", logits)
    truth = dataset.labels[dataset.splits["val"]]
    said = (logits > 0 if model.task.multi_label else logits.argmax(1)).numpy()
    *expected, support = metrics.precision_recall_fscore_support(
        truth, said, average=None, zero_division=0
    )
    rows = breakdown.class_rows()
    found = [[score or 0 for score in row.scores] for row in rows]
    np.testing.assert_allclose(found, 100 * np.array(expected).T)
    assert [row.images for row in rows] == support.tolist()
    if model.task.multi_label:
        areas = [row.average_precision for row in rows if row.images]
        assert np.mean(areas) == pytest.approx(run.result.val["map"], abs=1e-3)
    else:
        np.testing.assert_array_equal(breakdown.matrix, metrics.confusion_matrix(truth, said))


def test_mistakes_are_the_wrong_answers_most_confident_first(run):
    model = cnn_lab.load(run)
    rows, pixels = np.array([3, 2, 1, 0]), np.zeros((4, 32, 32, 3), np.uint8)
    dataset = Dataset(model.task, pixels, np.array([0, 0, 1, 1]), {"val": rows}, list("abcd"))
    logits = torch.tensor([[1.0, 0], [0, 9], [0, 3], [9, 0]])
    mistakes = Breakdown(model, dataset, "val", logits).mistakes()
    assert [(m.source, m.label, m.truth) for m in mistakes] == [
        ("b", NAMES[1], (NAMES[0],)),
        ("d", NAMES[0], (NAMES[1],)),
    ]


def test_a_diverged_run_has_a_page(tmp_path):
    run = train(tmp_path, "data=demo", "data.images=44", "optimizer=sgd", "optimizer.lr=1e30")
    assert run.result.status == "diverged"
    assert "Status: diverged" in read(run) and "blocks" in sections(read(run))


def test_a_page_that_cannot_be_drawn_costs_no_run(tmp_path, monkeypatch):
    monkeypatch.setattr(Breakdown, "mistakes", lambda self: 1 / 0)
    run = train(tmp_path, "data=demo", "data.images=44")
    assert run.result.status == "finished" and not run.report_file.exists()
    assert cnn_lab.load(run).classes == run.result.classes


def test_report_draws_an_interrupted_run_and_its_findings(run):
    copy = RunFolder(shutil.copytree(run.path, "copy"))
    finding = Finding(kind="dead_units", block="conv2", evidence="99%.", fix="a=b", serious=True)
    health = Health(verdict="broken", findings=[finding])
    changes = {"status": "interrupted", "val": None, "health": health}
    copy.write_result(run.result.model_copy(update=changes))
    copy.best_checkpoint.unlink()
    assert report("copy") == 0
    page = read(copy)
    assert sections(page) == EVERYTHING
    assert all(text in page for text in ("cnn-lab resume copy", "dead_units", "<code>a=b</code>"))


def test_report_without_the_data_keeps_a_fuller_page(run, capsys):
    copy = copy_without_data(run)
    assert report("copy") == 0
    assert read(copy) == read(run) and "Kept" in capsys.readouterr().out
    copy.report_file.unlink()
    assert report("copy") == 0
    assert sections(read(copy)) == FROM_LOGS | {"kernels"}
    shutil.rmtree(copy.best_checkpoint.parent)
    assert report("copy", "-o", "bare.html") == 0
    assert sections(Path("bare.html").read_text(encoding="utf-8")) == FROM_LOGS


def test_a_sweep_of_100_jobs_ranks_and_colours_its_leaders(sweep):
    page = read(sweep)
    assert page.index(">89.50<") < page.index(">88.50<") < page.index(">41.00<")
    assert '<a href="99/report.html">' in page and "1 waiting" in page
    assert page.count("<polygon") == 2 * len(charts.COLOURS)  # the spread, on two charts
    assert page.count("<polyline") == 2 * 50
    assert len(page) < 400_000 and sweep.leaderboard_file.is_file()


def test_runs_are_compared_without_torch(run, multi_run):
    words = ["-X", "importtime", "-m", "cnn_lab", "report", run.path, multi_run.path]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
    assert " torch\n" not in done.stderr and "comparison.html" in done.stdout
    page = Path("comparison.html").read_text(encoding="utf-8")
    differing = page[page.index('id="differences"') :]
    assert "loss.type" in differing and "optimizer.lr" not in differing
    assert f"{run.path.parent.name}/run" in page and "not ranked" in page


@pytest.mark.filterwarnings("error")
def test_charts_keep_any_values_inside_their_frame():
    random = np.random.default_rng(0)
    for _ in range(100):
        runs, scale = [], 10.0 ** random.integers(-12, 38)
        for _ in range(random.integers(1, 4)):
            values = scale * (1 + random.choice([0, 1e-9, 0.05, 9]) * random.random(400))
            values[random.integers(1, 400, 5)] = random.choice([np.nan, np.inf, 0, 1e38], 5)
            count, stride = random.choice([1, 2, 30, 400]), random.choice([1, 20, 50_000])
            runs.append([{"step": stride * (i + 1), "x": v} for i, v in enumerate(values[:count])])
        svg = charts.chart("x", [charts.curve("x", "red", runs, "x")], clip=True).svg
        shapes = " ".join(re.findall(r'points="(.*?)"', svg))
        points = np.array([pair.split(",") for pair in shapes.split()], float)
        assert ((points >= 0) & (points <= (charts.WIDTH, charts.HEIGHT))).all()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--no-first-run", *(f"--disable-{name}" for name in quiet)],
        )


@pytest.mark.server
@pytest.mark.parametrize("width", [360, 1280])
@pytest.mark.parametrize("name", ["run", "multi_run", "large_run", "sweep"])
def test_a_page_fits_the_window_and_loads_nothing(browser, request, name, width):
    address = request.getfixturevalue(name).report_file.as_uri()
    page, requests, messages = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.goto(address)
    assert (requests, messages) == ([address], [])
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("svg.chart").first.bounding_box()["width"] > 280
    if name == "run":
        assert page.locator("#classes tbody th").all_inner_texts() == NAMES
    page.close()
