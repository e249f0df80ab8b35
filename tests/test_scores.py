"""A score comes with its margin and baseline, and the findings that read data and predictions."""

import re
from pathlib import Path

import numpy as np
import pytest
from photos import TRANSFORMER, draw_photos, scene, table
from PIL import Image, ImageDraw
from running import cli, pasted
from sklearn import metrics

import cnn_lab
from cnn_lab.cli.arguments import parse_arguments
from cnn_lab.cli.commands import COMMANDS
from cnn_lab.runs.folder import RunFolder
from cnn_lab.task import make_task
from cnn_lab.task.summary import summarise

TINY = ["model=tiny", "model.image_size=16", "trainer.threads=1"]
PHOTOS = ["data=folder", "data.root=photos", *TINY]


def finding(run, kind):
    (found,) = (each for each in run.result.health.findings if each.kind == kind)
    return found


def follow(finding, folder="mended"):
    """Run a finding's command as it is printed."""
    program, *words = pasted(finding.command)
    name, arguments = parse_arguments([*words, f"hydra.run.dir={folder}"])
    assert (program, COMMANDS[name](arguments)) == ("cnn-lab", 0)
    result = RunFolder(folder).result
    assert finding.kind not in [each.kind for each in result.health.findings]
    return result


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy", "f1"])
@pytest.mark.parametrize("copies", [1, 3])
def test_the_margin_covers_the_true_score(metric, copies):
    rng, task = np.random.default_rng(0), make_task(["a", "b", "c"], False, metric)

    def sample(count):
        labels = rng.choice(3, count, p=[0.7, 0.2, 0.1])
        return rng.normal(size=(count, 3)) + np.eye(3)[labels] * (3, 2, 1), labels

    truth, covered, margins = task.score(*sample(100_000))[metric], 0, []
    for _ in range(200):
        logits, labels = (each.repeat(copies, 0) for each in sample(80))
        score = task.score(logits, labels)[metric]
        margins.append(
            summarise(task, logits, labels, np.arange(80).repeat(copies), score)["margin"]
        )
        covered += abs(score - truth) <= margins[-1]
    assert covered >= 184 and np.median(margins) < 17


def test_metrics_and_baselines_agree_with_scikit_learn():
    rng, task = np.random.default_rng(0), make_task("abcd", False)
    logits, labels = rng.normal(size=(90, 4)), rng.choice(4, 90, p=[0.1, 0.6, 0.2, 0.1])
    for ours, given in (
        (task.score(logits, labels), logits.argmax(1)),
        (task.baselines(labels), [1] * 90),
    ):
        assert ours == pytest.approx(
            {
                "accuracy": 100 * metrics.accuracy_score(labels, given),
                "balanced_accuracy": 100 * metrics.balanced_accuracy_score(labels, given),
                "f1": 100 * metrics.f1_score(labels, given, average="macro"),
            }
        )


def test_a_perfect_score_on_few_images_has_a_margin_everywhere():
    draw_photos(
        "photos", {"red": 150, "blue": 150}, tints={"red": (150, 0, 0), "blue": (0, 0, 150)}
    )
    words = [*PHOTOS, "model.normalize=none", "trainer.max_epochs=15", "data.batch_size=16"]
    printed = cli("-m", *words, "optimizer.lr=0.003,1e-9", "hydra.sweep.dir=sweep").stdout
    assert "accuracy 100.00% ± 7.8 (baseline 50.0%)" in printed
    assert "also chose the best epoch" in printed and "also chose the best setting" in printed
    assert "more than the scores' own margins explain" in printed
    assert float(table("sweep/leaderboard.csv")[0]["val_margin"]) == pytest.approx(7.8, abs=0.1)
    for page in ("sweep/report.html", "sweep/0/report.html"):
        assert re.search(r"100.00%?</b> ± 7.8", Path(page).read_text("utf-8"))


def test_after_cross_validation_the_best_setting_trains_on_all_images():
    draw_photos("photos", {"red": 10, "blue": 10})
    printed = cli("-m", *PHOTOS, "data.folds=2", "trainer.max_steps=1").stdout
    words = pasted(printed.split("again with: cnn-lab ")[1].splitlines()[0])
    cli(*words, "hydra.run.dir=all")
    assert RunFolder("all").result.counts == {"train": 20, "val": 0, "test": 0}


def test_ignored_classes_are_found_and_uneven_classes_are_ranked_fairly():
    draw_photos(
        "photos",
        {"grey": 400, "red": 20, "blue": 20},
        tints={"red": (25, 0, 0), "blue": (0, 0, 25)},
    )
    run = cnn_lab.train(
        *PHOTOS,
        "data.val_fraction=0.4",
        "model.normalize=none",
        "trainer.max_epochs=2",
        "data.batch_size=16",
    )
    assert run.result.metric == "balanced_accuracy" and run.result.val["accuracy"] > 90
    assert "blue, red" in (found := finding(run, "class_ignored")).evidence
    assert follow(found).val["balanced_accuracy"] > run.result.val["balanced_accuracy"] + 8
    with pytest.raises(cnn_lab.UserError, match="does not suit single-label"):
        cnn_lab.train(*PHOTOS, "trainer.metric=map")


def test_labels_that_are_never_found_are_named():
    rng, lines = np.random.default_rng(0), ["file,tags"]
    for number in range(400):
        red, blue = rng.random(2) < (0.5, 0.06)
        scene(rng, (70 * red, 0, 50 * blue)).save(f"{number}.png")
        lines.append(f"{number}.png,{'|'.join(['red'] * int(red) + ['blue'] * int(blue))}")
    Path("labels.csv").write_text("\n".join(lines))
    words = ["data=csv", "data.table=labels.csv", "loss=sigmoid", "data.val_fraction=0.4", *TINY]
    run = cnn_lab.train(
        *words, "model.normalize=none", "data.batch_size=16", "trainer.max_epochs=3"
    )
    mended = follow(finding(run, "class_ignored"))
    assert mended.val["classes"]["blue"]["f1"] > run.result.val["classes"]["blue"]["f1"]


def test_a_leak_in_the_users_split_is_kept_and_scored_apart():
    for seed, split in enumerate(["train", "val"]):
        draw_photos(f"photos/{split}", {"a": 30, "b": 30}, seed)
    for file in sorted(Path("photos/val").glob("*/*-1?.png")):
        copy = Path("photos/train", file.parent.name, f"{file.stem}.jpg")
        Image.open(file).resize((48, 48)).save(copy)
    run = cnn_lab.train(*PHOTOS, "trainer.max_epochs=40", "optimizer.lr=0.005")
    val = run.result.val
    assert run.result.counts["train"] == 80 and val["without_leaks"]["images"] == 40
    assert "Without the 20 that leak" in cli("eval", run.path).stdout
    mended = follow(finding(run, "leak"))
    assert (
        mended.counts == {"train": 60, "val": 60, "test": 0} and "without_leaks" not in mended.val
    )


def test_blank_input_is_named():
    for number in range(100):
        Path("photos", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (16, 16), 100 * (number % 2) + number).save(
            f"photos/{'ab'[number % 2]}/{number}.png"
        )
    run = cnn_lab.train(*PHOTOS, "data.val_fraction=0.3", "optimizer.lr=0.01")
    assert follow(finding(run, "flat_input")).val["accuracy"] > run.result.val["accuracy"] + 25


@pytest.mark.parametrize(
    ("word", "key"), [("augment=flip", "augment.flip"), ("trainer.tta=flip", "trainer.tta")]
)
def test_flips_of_mirror_image_classes_are_named(word, key):
    rng = np.random.default_rng(0)
    for label, sign in (("left", -1), ("right", 1)):
        Path("photos", label).mkdir(parents=True)
        for number in range(100):
            image = Image.fromarray(rng.normal(200, 10, (48, 48)).astype(np.uint8))
            x, y = rng.uniform(18, 30, 2)
            corners = [(x + 12 * sign, y), (x - 12 * sign, y - 10), (x - 12 * sign, y + 10)]
            ImageDraw.Draw(image).polygon(corners, fill=20)
            image.save(f"photos/{label}/{number}.png")
    run = cnn_lab.train(*PHOTOS, word, "data.val_fraction=0.4", "data.batch_size=16")
    assert key in (found := finding(run, "harmful_augmentation")).evidence
    assert follow(found).val["accuracy"] > run.result.val["accuracy"] + 15


def test_flips_of_other_classes_are_not():
    draw_photos("photos", {"red": 100, "grey": 100})
    run = cnn_lab.train(*PHOTOS, "augment=flip", "trainer.tta=flip", "trainer.max_epochs=1")
    assert "harmful_augmentation" not in [each.kind for each in run.result.health.findings]


def test_a_rate_too_high_is_named():
    draw_photos("photos", {"red": 100, "blue": 100})
    words = ["experiment=finetune", "data.root=photos", *TRANSFORMER, "trainer.max_epochs=3"]
    run = cnn_lab.train(*words, "model.blocks.backbone.lr_scale=300")
    assert follow(finding(run, "rate_too_high")).val["accuracy"] > run.result.val["accuracy"] + 15


def test_a_run_no_better_than_a_constant_answer_is_never_healthy():
    draw_photos("photos", {"red": 60, "blue": 60})
    run = cnn_lab.train(*PHOTOS, "optimizer.lr=1e-9", "trainer.max_steps=1", "model.normalize=none")
    assert run.result.health.verdict == "warning"
    assert pasted(finding(run, "not_learning").command)[-1] == "optimizer.lr=0.001"
