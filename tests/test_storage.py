"""Full disks, files that others hold open, and what a failed run says of its cause."""

import errno
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from pytorch_lightning.loggers import CSVLogger
from running import SMOKE, assert_same_weights
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import cnn_lab
from cnn_lab.settings.compose import Composer
from cnn_lab.system import storage
from cnn_lab.training.recorder import FolderRecorder
from cnn_lab.training.resume import resume


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_disk_that_fills_up_fails_the_run_with_real_figures(small_disk, monkeypatch):
    log = FolderRecorder.log

    def fill_and_log(recorder, *scores):
        if recorder.state.progress.epoch == 2 and not (small_disk / "other").exists():
            (small_disk / "other").write_bytes(bytes(shutil.disk_usage(small_disk).free))
        log(recorder, *scores)

    with monkeypatch.context() as patch:
        patch.setattr(FolderRecorder, "log", fill_and_log)
        run = cnn_lab.train(*SMOKE, f"hydra.run.dir={small_disk}/run")
    assert run.result.status == "failed"
    assert run.result.reason.startswith("No space left on device")
    assert "0.0 kB free, and a checkpoint takes" in run.result.reason
    (small_disk / "other").unlink()
    resume(run, [], Composer(), False)
    assert_same_weights(run.last_checkpoint, cnn_lab.train(*SMOKE).last_checkpoint)
    assert not list(run.path.glob(storage.PARTIAL))


def test_a_loggers_error_is_given_as_the_cause(monkeypatch):
    def refuse(*_):
        raise ConnectionRefusedError(errno.ECONNREFUSED, "the tracker is down")

    monkeypatch.setattr(CSVLogger, "log_metrics", refuse)
    run = cnn_lab.train(*SMOKE, "loggers.csv._target_=pytorch_lightning.loggers.CSVLogger")
    assert run.result.status == "failed"
    assert "ConnectionRefusedError" in run.result.reason and "tracker is down" in run.result.reason
    assert "in refuse" in run.log_file.read_text("utf-8")


def test_an_open_tensorboard_shows_a_resumed_runs_steps_once():
    run = cnn_lab.train(*SMOKE, "trainer.max_epochs=1")
    first_epoch = shutil.copytree(run.last_checkpoint.parent, "kept")
    page = EventAccumulator(str(run.tensorboard))
    for epochs in (3, 2):  # the second time, as if a kill had undone two epochs
        page.Reload()
        shutil.copytree(first_epoch, run.last_checkpoint.parent, dirs_exist_ok=True)
        resume(run, [f"trainer.max_epochs={epochs}"], Composer(), False)
        steps = [event.step for event in page.Reload().Tensors("val/loss")]
        assert steps == [17, 34, 51][:epochs]


def test_a_rename_waits_for_whoever_holds_the_file(monkeypatch):
    replace, refusals = os.replace, [PermissionError(errno.EACCES, "in use")] * 2

    def held(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", held)
    storage.write_text(Path("result.json"), "new")
    assert Path("result.json").read_text() == "new"

    monkeypatch.setattr(storage, "_RENAME_PAUSES", [0])
    refusals += [PermissionError(errno.EACCES, "in use")] * 2
    with pytest.raises(PermissionError, match=r"result\.json"):
        storage.write_text(Path("result.json"), "newer")
    assert [file.read_text() for file in Path().iterdir()] == ["new"]
