"""`learn`: an ordinary run whose score is taken out of fold, and its audit."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import FROZEN, TRANSFORMER, draw_photos, scene, table
from PIL import Image
from running import (
    WINDOWS,
    assert_same_weights,
    cli,
    logged_step,
    press_ctrl_c,
    start,
    tagged_steps,
    wait_until,
)
from sklearn.linear_model import LogisticRegression

import cnn_lab
from cnn_lab.data import copies
from cnn_lab.data.neighbours import nearest
from cnn_lab.data.prepare import prepare
from cnn_lab.runs.folder import RunFolder

THREE = {"red": 20, "green": 20, "blue": 20}


@pytest.fixture
def photos():
    return draw_photos("photos", THREE)


def test_the_command_gives_an_ordinary_run(photos):
    printed = cli("learn", photos, *TRANSFORMER, "hydra.run.dir=run").stdout
    run = RunFolder("run")
    result, predictions = run.result, table(run.predictions_file)
    assert "(60 images, each out of fold)" in printed
    assert sorted(row["path"] for row in predictions) == sorted(r.path for r in run.read_split())
    right = sum(row["label"] == row["predicted"] for row in predictions)
    assert result.val["accuracy"] == pytest.approx(100 * right / 60) and right > 50
    assert {row.fold for row in run.read_split()} == set(range(5))
    assert json.loads(cli("eval", run.path, "--json").stdout)["val"] == result.val
    assert {"val/accuracy", "logits/weights", "backbone/activations"} <= dict(
        tagged_steps(run)
    ).keys()

    image = photos / "red/0-0.png"
    assert ",red," in cli("predict", run.path, image, "--explain", "why").stdout
    assert np.asarray(Image.open("why/0-0.red.png"))[:, 256:].std() > 10
    cli("export", run.path, "model.onnx")
    page = run.report_file.read_text()
    run.report_file.unlink()
    cli("report", run.path)
    assert 'id="audit"' in page and run.report_file.read_text() == page
    assert "0 computed, 60 from the cache" in cli("repeat", run.path, "hydra.run.dir=again").stdout
    assert_same_weights(run.last_checkpoint, RunFolder("again").last_checkpoint)


def test_labels_that_mean_nothing_score_as_chance():
    # With more features than images, a head that saw an image would know its label.
    draw_photos("noise", {"a": 20, "b": 20}, tints={})
    words = [*FROZEN, "model.blocks.conv1.channels=256"]
    runs = [cnn_lab.learn("noise", *words, f"data.split_seed={seed}") for seed in range(3)]
    assert np.mean([run.result.val["accuracy"] for run in runs]) < 65
    assert cnn_lab.learn("noise", *words, "optimizer.weight_decay=1e-9").result.val["accuracy"] < 70


@pytest.mark.parametrize("decay", [1e-3, 1e-5])
def test_the_final_head_is_the_logistic_regression_of_all_images(decay):
    photos = draw_photos("photos", {"red": 30, "grey": 10, "blue": 20})
    run = cnn_lab.learn(
        photos, *FROZEN, f"optimizer.weight_decay={decay}", "trainer.precision=fp32"
    )
    model = cnn_lab.load(run)
    _, dataset = prepare(model.settings)
    images, labels = dataset.pixels[dataset.rows], dataset.labels[dataset.rows]
    with torch.no_grad():
        features = model.network.features(torch.tensor(images)).double().numpy()
    theirs = LogisticRegression(
        C=1 / (60 * decay), class_weight="balanced", tol=1e-9, max_iter=5000
    )
    expected = theirs.fit(features, labels).predict_proba(features)
    np.testing.assert_allclose(model.logits(images).softmax(1), expected, atol=0.02)


def test_the_users_splits_are_scored_and_never_trained_on():
    for seed, split in enumerate(["train", "val", "test"]):
        draw_photos(f"photos/{split}", THREE, seed)
    first = cnn_lab.learn("photos", *FROZEN)
    for split in ("val", "test"):
        Path(f"photos/{split}/red").rename("swap")
        Path(f"photos/{split}/blue").rename(f"photos/{split}/red")
        Path("swap").rename(f"photos/{split}/blue")
    second = cnn_lab.learn("photos", *FROZEN)
    assert_same_weights(first.best_checkpoint, second.best_checkpoint)
    assert first.result.test["accuracy"] > 90 and second.result.val["accuracy"] < 40
    assert all(row["path"].startswith(row["split"]) for row in table(first.predictions_file))
    assert cnn_lab.load(first).folds and "Validation (60 images)" in cli("eval", first.path).stdout


def test_rare_classes_are_learnt_and_named(capsys):
    photos = draw_photos("photos", {"grey": 80, "red": 4, "blue": 1})
    run = cnn_lab.learn(photos, *FROZEN)
    assert "Fewer images than the 5 folds: blue (1), red (4)" in capsys.readouterr().out
    new = draw_photos("new", {"red": 10}, seed=1)
    assert [p.label for p in cnn_lab.load(run).predict(new)].count("red") >= 8
    with pytest.raises(cnn_lab.UserError, match=r"4 distinct training images.*too few for 5"):
        cnn_lab.learn(draw_photos("few", {"red": 2, "blue": 2}), *FROZEN)


def test_a_table_may_give_several_labels():
    rng, lines = np.random.default_rng(0), ["file;tags"]
    for number in range(80):
        red, blue = rng.random(2) < (0.5, 0.15)
        scene(rng, (70 * red, 0, 70 * blue)).save(f"{number}.png")
        lines.append(f"{number}.png;{'|'.join(['red'] * int(red) + ['blue'] * int(blue))}")
    Path("labels.csv").write_text("\n".join(lines))
    run = cnn_lab.learn("labels.csv", *FROZEN)
    assert run.result.val["f1"] > 90
    assert "blue|red" in {row["predicted"] for row in table(run.predictions_file)}


def test_the_audit_finds_what_was_planted_and_its_corrections_apply(photos):
    shutil.move(photos / "red/0-0.png", photos / "blue/=wrong.png")
    Image.open(photos / "green/0-1.png").resize((48, 48)).save(
        photos / "green/copy.jpg", quality=95
    )
    run = cnn_lab.learn(photos, *FROZEN)
    rows = table(run.audit_file)
    assert list(rows[0]) == ["path", "problem", "label", "suggested", "score", "correction"]
    assert list(rows[0].values())[:4] == ["blue/=wrong.png", "wrong_label", "blue", "red"]
    near = {row["path"]: row["suggested"] for row in rows if row["problem"] == "near_copy"}
    assert near["green/copy.jpg"] == "green/0-1.png"
    folds = {row.path: row.fold for row in run.read_split()}
    assert folds["green/copy.jpg"] == folds["green/0-1.png"]

    edited = "path,correction\nblue/=wrong.png,Red\ngreen/copy.jpg,skip\n"
    run.audit_file.write_text(edited)
    cli("resume", run.path, "trainer.max_epochs=2")
    cli("repeat", run.path, f"data.corrections={run.audit_file}", "hydra.run.dir=fixed")
    labels = {row.path: row.labels for row in RunFolder("fixed").read_split()}
    assert labels["blue/=wrong.png"] == ("red",) and "green/copy.jpg" not in labels
    assert run.audit_file.read_text() == edited and (photos / "green/copy.jpg").exists()


def test_an_image_unlike_all_others_is_an_outlier():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(3, 64))
    vectors = np.float32(
        [*(centres.repeat(30, 0) + 0.4 * rng.normal(size=(90, 64))), rng.normal(size=64)]
    )
    neighbours = nearest(vectors, 24)
    assert neighbours.similarities.mean(1).argmin() == 90
    assert len(copies.by_features(neighbours).pairs) == 0


def test_heads_losses_and_optimisers_can_be_swept(photos):
    axes = ["optimizer=lbfgs,adamw", "loss=softmax,sigmoid", "augment=flip", "trainer.max_epochs=2"]
    printed = cli("learn", photos, "-m", *FROZEN, *axes, "hydra.sweep.dir=sweep").stdout
    assert printed.count("0 computed, 120 from the cache") >= 3
    ranks = [int(row["rank"]) for row in table("sweep/leaderboard.csv")]
    assert len(ranks) == 4 and ranks[0] == 1 and ranks == sorted(ranks)


def test_an_interrupted_run_resumes_exactly(photos):
    words = ["learn", photos, *FROZEN, "optimizer=adam", "trainer.max_epochs=60"]
    words += ["data.cross_validation=2"]
    process, run = start(*words, "hydra.run.dir=run"), RunFolder("run")
    wait_until(lambda: logged_step(run) > 3, process)
    press_ctrl_c(process) if WINDOWS else process.terminate()
    process.communicate()
    assert run.result.status == "interrupted"
    cli("resume", run.path)
    whole = cnn_lab.learn(*words[1:])
    assert_same_weights(run.last_checkpoint, whole.last_checkpoint)
    assert run.result.val == whole.result.val


@pytest.mark.parametrize(("images", "side"), [(10, 280), (641, 224), (1281, 140)])
def test_fewer_images_get_a_larger_size(images, side):
    draw_photos("photos", {"red": 3, "blue": 3})
    for number in range(images - 6):
        Path(f"photos/red/{number}.jpg").touch()
    settings, dataset = prepare(cnn_lab.configure("experiment=photos", "data.root=photos"))
    assert (settings.model.image_size, dataset.size.width) == (side, side)
    assert settings.loss.class_weights == "balanced"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["augment=strong"], "no augmentation but flips"),
        (["model.blocks.conv1.lr_scale=1"], "frozen first blocks"),
        (["data.cross_validation=null"], "needs a penalty"),
        (["trainer.devices=2"], "one process"),
    ],
)
def test_settings_that_rule_out_the_cache_are_refused(photos, words, message):
    with pytest.raises(cnn_lab.UserError, match=message):
        cnn_lab.learn(photos, *FROZEN, *words)
    assert not Path("outputs").exists()


def test_a_wrong_path_is_named():
    assert "nowhere does not exist" in cli("learn", "nowhere", status=2).stderr
