import html
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import FROZEN, draw_photos
from reported import NAMES, report, train
from sklearn import metrics

import cnn_lab
from cnn_lab.data.dataset import Dataset
from cnn_lab.inference.model import Scored
from cnn_lab.inference.own_data import load_own
from cnn_lab.report import blocks, charts
from cnn_lab.report.answer import CAUSES
from cnn_lab.report.classes import Breakdown
from cnn_lab.report.run_page import sections
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.result import Finding, Health

FROM_RECORDS = {"answer", "data", "health", "classes", "curves", "blocks", "repeat"}
EVERYTHING = FROM_RECORDS | {"kernels", "feature-maps", "confusion", "mistakes"}


@pytest.fixture
def run(noise_run):
    return noise_run


def read(folder):
    return folder.report_file.read_text(encoding="utf-8")


def copy_without_data(run):
    copy = RunFolder(shutil.copytree(run.path, "copy"))
    settings = copy.read_settings()
    data = settings.data.model_copy(update={"table": Path("gone/labels.csv").absolute()})
    copy.write_settings(settings.model_copy(update={"data": data}))
    return copy


def test_a_run_writes_a_whole_page_that_leads_with_the_answer(run):
    page = read(run)
    assert re.findall(r'<section id="(.*?)"', page)[:5] == [
        *("answer", "data", "health", "classes", "mistakes")
    ]
    assert sections(page) == EVERYTHING
    assert html.escape(NAMES[0]) in page and "é&amp;lt;" in page
    assert not any(name in page for name in NAMES)
    assert all(source.startswith("data:") for source in re.findall(r' src="(.*?)"', page))
    assert page.count("<script") == 1 and "://" not in page


def test_a_multi_label_page_has_average_precision(multi_run):
    page = read(multi_run)
    assert sections(page) == EVERYTHING - {"confusion"}
    assert "Average precision" in page and f"{multi_run.result.val['map']:.2f}%" in page


def test_a_backbone_shows_feature_maps_that_are_not_blank(tmp_path):
    words = ("download=false", "model=test_efficientnet")  # it has convolutions on 1×1 maps
    backbone = (f"model.blocks.backbone.{word}" for word in words)
    words = ("data=demo", "data.images=44", "model=pretrained", "model.image_size=64", *backbone)
    run = train(tmp_path, *words)
    assert sections(read(run)) == EVERYTHING and "test_efficientnet</span>" in read(run)
    maps = blocks.feature_maps(cnn_lab.load(run).network, torch.rand(64, 64, 3) * 255)
    assert len(maps) == 6
    for sheet in map(np.asarray, maps.values()):
        assert ((sheet > 0) & (sheet < 255)).mean() > 0.3


def test_a_page_of_1000_classes_and_100_blocks_stays_small(large_run):
    page = read(large_run)
    assert sections(page) == EVERYTHING - {"confusion"}
    assert len(set(re.findall(r"species_\d+", page))) == 1000 and "conv1.99" in page
    assert len(page) < 800_000


@pytest.mark.parametrize("name", ["run", "multi_run"])
def test_scores_per_class_agree_with_scikit_learn(request, name):
    run = request.getfixturevalue(name)
    model = cnn_lab.load(run)
    dataset = load_own(run, model.settings, model.settings.data)
    scored = model.evaluate(dataset)["val"]
    truth, said = dataset.labels[dataset.splits["val"]], model.task.decide(scored.leads.numpy())
    expected = metrics.precision_recall_fscore_support(truth, said, average=None, zero_division=0)
    keys, rows = ("precision", "recall", "f1", "images"), run.result.val["classes"].values()
    found = [[row[key] or 0 for key in keys] for row in rows]
    np.testing.assert_allclose(found, np.array(expected).T * [100, 100, 100, 1], atol=0.01)
    if not model.task.multi_label:
        matrix = Breakdown(model, dataset, "val", scored).matrix()
        np.testing.assert_array_equal(matrix, metrics.confusion_matrix(truth, said))


def test_mistakes_are_the_wrong_answers_most_confident_first(run):
    model = cnn_lab.load(run)
    rows, pixels = np.array([3, 2, 1, 0]), np.zeros((4, 32, 32, 3), np.uint8)
    dataset = Dataset(model.task, pixels, np.array([0, 0, 1, 1]), {"val": rows}, list("abcd"))
    logits = torch.tensor([[1.0, 0], [0, 9], [0, 3], [9, 0]])
    mistakes = Breakdown(model, dataset, "val", Scored({}, logits, logits)).mistakes()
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


def test_findings_with_one_remedy_share_one_whole_command(run):
    copy = RunFolder(shutil.copytree(run.path, "copy"))
    dead = {"kind": "dead_units", "evidence": "99%.", "fix": "optimizer.lr=0.001", "serious": True}
    health = Health.of([Finding(block=name, **dead) for name in ("conv1", "conv2")])
    copy.write_result(run.result.model_copy(update={"status": "interrupted", "health": health}))
    assert report("copy") == 0
    page = html.unescape(read(copy))
    assert sections(page) == EVERYTHING and "Do not use this model" in page
    assert page.count(CAUSES["dead_units"]) == page.count("optimizer.lr=0.001") == 1
    assert copy.command("repeat", None, "optimizer.lr=0.001", anywhere=True) in page
    assert copy.command("resume", anywhere=True) in page


def test_every_kind_of_finding_has_its_cause_in_words():
    assert set(CAUSES) == set(Finding.model_fields["kind"].annotation.__args__)


def test_report_without_the_data_keeps_a_fuller_page(run, capsys):
    copy = copy_without_data(run)
    assert report("copy") == 0
    assert read(copy) == read(run) and "Kept" in capsys.readouterr().out
    copy.report_file.unlink()
    assert report("copy") == 0
    assert sections(read(copy)) == FROM_RECORDS | {"kernels"}
    shutil.rmtree(copy.best_checkpoint.parent)
    assert report("copy", "-o", "bare.html") == 0
    assert sections(Path("bare.html").read_text(encoding="utf-8")) == FROM_RECORDS


def test_a_sweep_of_200_jobs_stays_small_and_shares_ranks(large_sweep):
    page = read(large_sweep)
    assert re.findall(r"<tr><td>(\d+)<th", page)[:5] == ["1", "1", "3", "3", "5"]
    assert '<a href="199/report.html">' in page and "1 waiting" in page
    assert len(page) < 700_000 and large_sweep.leaderboard_file.is_file()


def test_a_folder_is_an_index_of_the_runs_at_any_depth(run, multi_run, audited_run):
    for name, each in {"a/b/c/one": run, "two": multi_run, "a/three": audited_run}.items():
        shutil.copytree(each.path, Path("work", name))
    shutil.copytree(run.path, "work/damaged")
    Path("work/damaged/result.json").write_text("{")
    Path("work/a/config.yaml").write_text("of: another program")
    words = ["-X", "importtime", "-m", "cnn_lab", "report", "work"]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
    assert " torch\n" not in done.stderr and "result.json is damaged" in done.stderr
    page = Path("work/report.html").read_text(encoding="utf-8")
    links = re.findall(r'<a href="(.*?)/report.html"', page)
    assert sorted(links) == ["a/b/c/one", "a/three", "two"]
    assert "<th>mAP, %" in page and "<th>accuracy, %" in page and "not ranked" in page
    assert report("work") == 0

    Path("work/report.html").write_text("mine")
    with pytest.raises(cnn_lab.UserError, match="not a page of cnn-lab"):
        report("work")


def test_losses_of_different_kinds_share_no_chart(run):
    for name in ("softmax", "sigmoid"):
        copy = RunFolder(shutil.copytree(run.path, name))
        copy.write_settings(
            run.read_settings().model_copy(update={"loss": cnn_lab.configure(f"loss={name}").loss})
        )
    assert report("softmax", "sigmoid") == 0
    page = Path("comparison.html").read_text(encoding="utf-8")
    drawn = re.findall(r"aria-label=\"(.*?)\. Arrow.*?data-curves='(.*?)'", page)
    counts = {title: len(json.loads(curves)) for title, curves in drawn}
    assert counts["validation accuracy, %"] == 2
    assert counts["training loss (softmax)"] == counts["training loss (sigmoid)"] == 1


def loss_chart(*runs):
    logs = [[{"step": step + 1, "x": value} for step, value in enumerate(run)] for run in runs]
    curves = [charts.curve("x", charts.STYLES[0], [log], "x") for log in logs]
    return charts.chart("loss", curves, may_be_logarithmic=True)


def test_a_stuck_loss_shows_beside_a_spike_and_millions_lie_far_above():
    drawn = loss_chart([5e4, *[2.4] * 50], np.linspace(2.4, 0.5, 51), [9e6, 2e8])
    stuck, falling, huge = (curve["points"][-1][3] for curve in drawn.points)
    assert drawn.logarithmic and falling - stuck > 10 and stuck - huge > 100


@pytest.mark.filterwarnings("error")
def test_every_point_of_a_chart_was_measured_and_lies_in_order_inside_the_frame():
    random = np.random.default_rng(0)
    for _ in range(15):
        scale = 10.0 ** random.integers(-12, 36)
        values = scale * (1 + random.choice([0, 1e-9, 0.05, 9]) * random.random(400))
        values[random.integers(1, 400, 5)] = random.choice([np.nan, np.inf, 0, -1, 1e38], 5)
        values = values[: random.choice([1, 2, 30, 400])]
        steps, shown, x, y = np.array(loss_chart(values).points[0]["points"]).T
        measured = values[steps.astype(int) - 1]
        np.testing.assert_allclose(shown, measured, rtol=1e-3)
        assert measured.max() == values[np.isfinite(values)].max()
        assert (np.diff(y[measured.argsort()]) <= 0).all()
        assert ((x > 0) & (x < charts.WIDTH) & (y > 0) & (y < charts.HEIGHT)).all()


def test_an_index_keeps_runs_on_other_images_apart_and_overwrites_nothing():
    words = [*FROZEN, "data=folder", "data.root=photos", "trainer.max_steps=1"]
    for seed in (0, 1):
        draw_photos("photos", {"red": 10, "green": 10}, seed)
        cnn_lab.train(*words, f"hydra.run.dir=work/{seed}")
    Path("work/result.json").write_text("of another program")
    assert report("work") == 0
    assert "not ranked against each other" in Path("work/report.html").read_text("utf-8")
    Path("comparison.html").write_text("mine")
    with pytest.raises(cnn_lab.UserError, match="not a page of cnn-lab"):
        report("work/0", "work/1")


def test_a_score_whose_images_all_leak_promises_nothing():
    shutil.copytree(draw_photos("photos/train", {"red": 10, "green": 10}), "photos/val")
    Path("first.csv").write_text("path,correction\n")
    words = [*FROZEN, "data.corrections=first.csv"]
    page = read(cnn_lab.learn("photos", *words))
    assert "says nothing about new pictures" in page and "of the same kind, expect" not in page
    assert "corrections.csv" not in page
    assert "They include 20 that leak from training" in page
