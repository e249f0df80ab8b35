import subprocess
import sys

import pytest
import torch
from lightning_fabric.plugins.environments.lightning import find_free_network_port
from running import (
    SMOKE,
    assert_same_weights,
    cli,
    logged_step,
    press_ctrl_c,
    start,
    wait_until,
    weights,
)

import cnn_lab
from cnn_lab.runs.folder import RunFolder

# 66 validation images in batches of 13 leave a last batch of one, for two processes.
WORDS = [*SMOKE, "trainer.precision=fp32", "trainer.accelerator=cpu", "data.batch_size=13"]


def assert_each_image_was_scored_once(run):
    """The curves come from all processes together, and the final scores from one alone."""
    best = [row for row in run.read_metrics() if row["epoch"] == run.result.best_epoch][-1]
    together = {"loss": best["val/loss"], "accuracy": best["val/accuracy"]}
    assert together == pytest.approx({key: run.result.val[key] for key in together}, rel=1e-5)


def test_two_processes_train_in_a_sweep_and_resume():
    words = [
        *WORDS,
        "trainer.devices=2",
        "trainer.max_epochs=6",
        "model.blocks.conv1.batch_norm=true",
    ]
    printed = cli("-m", *words, "optimizer.lr=1e30,0.003", "hydra.sweep.dir=s", status=1)
    alone, run = RunFolder("s/1"), RunFolder("r")
    assert RunFolder("s/0").result.status == "diverged"
    assert printed.stdout.count("Epoch 1/") == 1
    assert_each_image_was_scored_once(alone)

    process = start(*words, "hydra.run.dir=r")
    wait_until(lambda: logged_step(run) > 20, process)
    press_ctrl_c(process)
    assert process.wait() == 130, process.stdout.read()
    cli("resume", "r")
    assert_same_weights(run.last_checkpoint, alone.last_checkpoint)
    assert run.metrics_file.read_text() == alone.metrics_file.read_text()


def test_two_torchrun_nodes_train_as_one_process_does():
    words = [*WORDS, "data.batch_size=22", "optimizer=sgd", "trainer.max_epochs=2"]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
    ]
    launch += [f"--master-port={find_free_network_port()}"]
    nodes = [
        subprocess.Popen(
            [
                *launch,
                f"--node-rank={rank}",
                "-m",
                "cnn_lab",
                *words,
                "trainer.num_nodes=2",
                "hydra.run.dir=r",
            ]
        )
        for rank in range(2)
    ]
    assert [node.wait(200) for node in nodes] == [0, 0]
    run, single = RunFolder("r"), cnn_lab.train(*words)
    assert_each_image_was_scored_once(run)
    torch.testing.assert_close(
        weights(run.last_checkpoint), weights(single.last_checkpoint), atol=1e-3, rtol=0
    )
