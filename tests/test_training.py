import json
import logging
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from running import SMOKE, assert_same_weights, cli, events, pasted, tagged_steps, weights

import cnn_lab
from cnn_lab.runs.folder import RunFolder
from cnn_lab.settings.compose import Composer
from cnn_lab.settings.overrides import GROUPS


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smoke") / "照片 [1]=a"
    printed = cli(*SMOKE, f"hydra.run.dir={folder}")
    return RunFolder(folder), printed


def test_a_run_leaves_its_folder_and_a_quiet_console(smoke):
    run, printed = smoke
    result = json.loads(run.result_file.read_text())
    assert (result["format"], result["status"], result["steps"]) == (1, "finished", 51)
    assert result["counts"] == {"train": 264, "val": 66, "test": 0}
    assert result["val"]["accuracy"] > 25
    assert result["test"] is None
    assert yaml.safe_load(run.config_file.read_text())["optimizer"]["betas"] == [0.9, 0.999]
    assert len(run.read_split()) == 330
    assert [row["step"] for row in run.read_metrics()] == [17, 20, 34, 40, 51]
    assert "Epoch 3/3" in run.log_file.read_text()
    assert run.report_file.is_file()
    assert printed.stderr == ""
    assert printed.stdout.count("Epoch ") == 3
    advice = pasted(printed.stdout.splitlines()[-1])
    assert advice == ["TensorBoard:", "tensorboard", "--logdir", str(run.tensorboard)]


def test_every_summary_is_written_at_the_start_and_the_end(smoke):
    run, _ = smoke
    found = set(tagged_steps(run))
    kinds = ["sparsity", "activations", "weights", "biases", "gradients", "kernels", "feature_maps"]
    blocks = ["conv1", "conv2", "local3", "logits"]
    scalars = ["train/loss", "train/accuracy", "val/loss", "val/accuracy", "learning_rate"]
    assert {(f"{b}/{kind}", step) for b in blocks for kind in kinds for step in (0, 51)} <= found
    assert {(tag, 51) for tag in [*scalars, "final/val_accuracy"]} <= found
    assert {"input", "custom_scalars__config__", "_hparams_/experiment"} <= {t for t, _ in found}
    assert any(b"conv1/relu" in event.graph_def for event in events(run))


def test_repeat_gives_the_same_weights_and_another_seed_does_not(smoke):
    run, _ = smoke
    cli("repeat", run.path, "hydra.run.dir=2024_01_05")
    assert_same_weights(run.last_checkpoint, RunFolder("2024_01_05").last_checkpoint)
    key, other = "network.blocks.conv1.weight", cnn_lab.train(*SMOKE, "seed=1")
    assert not torch.equal(weights(run.last_checkpoint)[key], weights(other.last_checkpoint)[key])


def test_a_used_folder_is_refused_and_new_ones_never_clash(smoke):
    with pytest.raises(cnn_lab.UserError, match="cnn-lab resume"):
        cnn_lab.train(*SMOKE, f"hydra.run.dir={smoke[0].path}")
    assert len({cnn_lab.train(*SMOKE, "trainer.max_steps=1").path for _ in range(3)}) == 3


def test_describe_shows_data_and_shapes():
    printed = " ".join(cli("describe", "experiment=smoke", "model=photo128").stdout.split())
    assert "2,117,979 parameters" in printed
    assert "pool1 max_pool 64×64×16" in printed
    assert "24 6" in printed


def test_a_diverged_run_says_where_and_still_logs():
    assert "Diverged" in cli(*SMOKE, "optimizer.lr=1e30", "hydra.run.dir=r", status=1).stdout
    run = RunFolder("r")
    [finding] = run.result.health.findings
    assert (run.result.status, finding.kind, finding.block) == ("diverged", "diverged", "conv2")
    assert ("conv1/weights", 1) in tagged_steps(run)
    assert "NaN" not in run.result_file.read_text()


def test_the_api_leaves_the_caller_alone():
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        loggers = [logging.getLogger(name) for name in (None, "pytorch_lightning")]
        levels = [(logger.level, list(logger.handlers)) for logger in loggers]
        return handlers, levels, Path.cwd(), torch.get_num_threads(), torch.get_rng_state().tolist()

    before = state()
    assert (
        cnn_lab.train("experiment=smoke", "trainer.threads=3", "trainer.max_steps=2").result.steps
        == 2
    )
    assert state() == before


@pytest.mark.filterwarnings("ignore")
def test_the_modules_work_with_a_users_trainer(smoke):
    data = cnn_lab.ImageData(cnn_lab.configure(*SMOKE, "schedule=cosine"))
    classifier = cnn_lab.Classifier.for_data(data)
    trainer = pl.Trainer(max_epochs=3, accelerator="cpu", enable_progress_bar=False)
    trainer.fit(classifier, data)
    assert trainer.global_step == 51
    assert trainer.callback_metrics["val/accuracy"] > 20

    stored = cnn_lab.Classifier.load_from_checkpoint(smoke[0].best_checkpoint, weights_only=True)
    [scores] = trainer.validate(stored, data)
    assert scores["val/accuracy"] == pytest.approx(smoke[0].result.val["accuracy"])


def test_another_projects_slurm_checkpoint_is_left_alone(monkeypatch):
    Path("hpc_ckpt_1.ckpt").write_text("not ours")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    assert cnn_lab.train(*SMOKE, "trainer.max_steps=1").result.status == "finished"


def test_without_validation_the_best_is_the_last():
    run = cnn_lab.train(*SMOKE, "data.val_fraction=0", "trainer.max_steps=30")
    assert (run.result.val, run.result.steps, run.result.best_epoch) == (None, 30, 2)
    assert_same_weights(run.best_checkpoint, run.last_checkpoint)


def test_patience_stops_at_the_best_epoch_plus_its_wait():
    run = cnn_lab.train(
        *SMOKE, "trainer.max_epochs=60", "trainer.patience=2", "trainer.precision=fp32"
    )
    result = run.result
    merits = [
        (r["val/accuracy"], -r["val/loss"], r["epoch"])
        for r in run.read_metrics()
        if "val/loss" in r
    ]
    assert (result.status, result.epochs) == ("finished", result.best_epoch + 2)
    assert (result.val["accuracy"], -result.val["loss"], result.best_epoch) == pytest.approx(
        max(merits), abs=1e-3
    )


@pytest.mark.parametrize(("batch_size", "steps"), [(263, 1), (1000, 1), (131, 3)])
def test_odd_batches_train_with_batch_norm(batch_size, steps):
    words = [f"data.batch_size={batch_size}", "model.blocks.local3.batch_norm=true"]
    result = cnn_lab.train(*SMOKE, *words, "trainer.max_epochs=1").result
    assert (result.status, result.steps) == ("finished", steps)


def test_accumulating_equals_a_larger_batch():
    common = [*SMOKE, "optimizer=sgd", "trainer.precision=fp32", "trainer.max_steps=5"]
    whole = cnn_lab.train(*common)
    halves = cnn_lab.train(*common, "data.batch_size=8", "trainer.accumulate_grad_batches=2")
    torch.testing.assert_close(weights(whole.last_checkpoint), weights(halves.last_checkpoint))


def test_clipping_bounds_the_step_and_frozen_blocks_stay():
    words = [*SMOKE, "optimizer=sgd", "optimizer.lr=1", "trainer.max_steps=1"]
    words += ["trainer.gradient_clip_val=0.01", "model.blocks.conv1.lr_scale=0"]
    before = cnn_lab.Classifier.for_data(cnn_lab.ImageData(cnn_lab.configure(*words))).state_dict()
    after = weights(cnn_lab.train(*words).last_checkpoint)
    moves = {key: (after[key] - before[key]).norm() for key in before}
    assert torch.stack([*moves.values()]).norm() == pytest.approx(0.01, rel=1e-3)
    assert moves["network.blocks.conv1.weight"] == 0


def test_the_average_trails_the_weights_and_is_what_is_used():
    run = cnn_lab.train(*SMOKE, "trainer.ema=0.9")
    stored, used = weights(run.best_checkpoint), cnn_lab.load(run).network
    average = stored["average.blocks.conv1.weight"]
    assert 0 < (average - stored["network.blocks.conv1.weight"]).norm() < 0.2 * average.norm()
    assert torch.equal(used.leaves()["conv1"].weight.cpu(), average)
    assert run.result.val["accuracy"] > 25


def test_another_logger_receives_the_scalars():
    run = cnn_lab.train(*SMOKE, "loggers.csv._target_=pytorch_lightning.loggers.CSVLogger")
    [table] = run.path.glob("lightning_logs/*/metrics.csv")
    assert {"val/accuracy", "train/loss", "conv1/sparsity"} <= set(
        table.read_text().split()[0].split(",")
    )


OPTIONS = [f"{group}={option}" for group in GROUPS for option in Composer().options(group)]


@pytest.mark.parametrize("option", OPTIONS)
def test_every_shipped_file_loads_and_steps(option):
    files = {"data=folder": False, "data=csv": True}
    words, data = ["data=demo", "data.images=22", "model=tiny"], None
    if option in files:
        root = cnn_lab.configure(*words, f"data.multi_label={files[option]}").data.root
        where = f"data.table={root / 'labels.csv'}" if files[option] else f"data.root={root}"
        words = [where, "model=tiny", "loss=sigmoid"]
    elif option == "data=cifar10":
        Path("data_batch_1.bin").write_bytes(b"".join(bytes([n % 10]) * 3073 for n in range(20)))
        Path("test_batch.bin").write_bytes(bytes(3073))
        words = ["data.root=.", "model=tiny"]
    elif option.startswith("experiment"):
        words.remove("model=tiny")
    elif option == "loss=custom":
        words += ["loss.path=torch.nn.CrossEntropyLoss"]
    elif option == "data=arrays":
        words, data = ["model=tiny"], (torch.rand(20, 3, 8, 8), [0, 1] * 10)
    elif option == "optimizer=lbfgs":
        words += [
            "model.blocks.conv1.lr_scale=0",
            "optimizer.weight_decay=1",
            "optimizer.iterations=2",
        ]
    if option in ("model=pretrained", "experiment=finetune", "model=frozen", "experiment=photos"):
        words += ["model.blocks.backbone.download=false", "model.image_size=28"]
    run = cnn_lab.train(*words, option, "trainer.max_steps=2", "trainer.threads=1", data=data)
    assert (run.result.status, run.result.steps) == ("finished", 2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trainer.devices=2 data.batch_size=1", "at least 2 images"),
        ("data.batch_size=1 model.blocks.local3.batch_norm=true", "batch norm of local3"),
        ("model.blocks=[{type:dense,lr_scale:0}]", "nothing can learn"),
        ("trainer.patience=2 data.val_fraction=0", "needs validation"),
        ("hydra.sweep.dir=x", "hydra.run.dir"),
        ("loggers.a._target_=pytorch_lightning.loggers.CSVLogger loggers.a.nme=1", "loggers.a"),
        ("loggers.a._target_=pytorch_lightning.loggers.CometLogger", "loggers.a"),
    ],
)
def test_settings_that_cannot_train_leave_no_folder(words, message):
    with pytest.raises(cnn_lab.UserError, match=message):
        cnn_lab.train(*SMOKE, *words.split())
    assert not list(Path().glob("outputs/*/*"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows names that are not text")
def test_a_messy_copy_trains_to_the_same_scores_as_the_clean_folder():
    clean = cnn_lab.configure(*SMOKE).data.root
    messy = Path(shutil.copytree(clean, "unzipped/photos (1)"))
    for number, file in enumerate(sorted(messy.glob("*/*.*"))[::7]):
        (file.parent / "more").mkdir(exist_ok=True)
        file.rename(file.parent / "more" / os.fsdecode(b"caf\xe9 %d.JPEG" % number))
    for junk in (
        "__MACOSX/star/._a.jpg",
        "star/.DS_Store",
        "LICENSE",
        os.fsdecode(b"star/\xe9.jpg"),
    ):
        (messy / junk).parent.mkdir(parents=True, exist_ok=True)
        (messy / junk).write_text("not an image")
    cli("-m", *SMOKE, "data=folder", f"data.root={clean},unzipped", "hydra.sweep.dir=s")
    first, second = RunFolder("s/0").result, RunFolder("s/1").result
    assert (second.classes, second.counts, second.val) == (first.classes, first.counts, first.val)
    assert [file.path[-5:] for file in second.skipped] == [os.fsdecode(b"\xe9.jpg")]
    assert Path("s/1/report.html").read_text("utf-8")


@pytest.mark.filterwarnings("ignore")
def test_each_module_works_without_the_other():
    data = cnn_lab.ImageData(cnn_lab.configure(*SMOKE, "augment=mixup"))
    images, labels = next(iter(data.train_dataloader()))
    assert (images.shape, images.dtype, labels.shape) == ((16, 32, 32, 3), torch.uint8, (16, 11))

    classifier = cnn_lab.Classifier.for_data(data)
    before = classifier.loss(classifier(images), labels)
    loader = torch.utils.data.DataLoader(list(zip(images, labels, strict=True)), batch_size=8)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1, "limit_val_batches": 0}
    pl.Trainer(max_epochs=10, accelerator="cpu", logger=False, **options).fit(classifier, loader)
    assert classifier.loss(classifier(images), labels) < 0.9 * before


def test_a_batch_is_applied_on_the_device_that_it_is_sent_to():
    data = cnn_lab.ImageData(cnn_lab.configure(*SMOKE, "augment=strong"))
    batch = next(iter(data.train_dataloader()))
    images, labels = batch.to(torch.device("meta")).apply()  # reading any value there would raise
    assert (images.device.type, images.shape, labels.shape) == ("meta", (16, 32, 32, 3), (16, 11))
