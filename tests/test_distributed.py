import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning_fabric.plugins.environments.lightning import find_free_network_port
from running import (
    COMMAND,
    SMOKE,
    assert_same_weights,
    cli,
    logged_step,
    not_on_windows,
    press_ctrl_c,
    start,
    wait_until,
    weights,
)

import cnn_lab
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.sweep import SweepFolder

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


def torchrun(*words):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={find_free_network_port()}"]
    return subprocess.Popen(
        [*launch, "-m", "cnn_lab", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@not_on_windows("it has no SIGTERM")
def test_a_sweep_under_torchrun_is_stopped_and_resumed():
    words = [*WORDS, "trainer.devices=2", "trainer.max_epochs=4", "optimizer.lr=1e30,0.003,0.001"]
    sweep = SweepFolder("s")
    process = torchrun("-m", *words, "hydra.sweep.dir=s")
    wait_until(lambda: logged_step(sweep.job(1)), process)
    process.terminate()
    printed = process.communicate(timeout=200)[0]
    assert [run.result.status for run in map(sweep.job, (0, 1))] == ["diverged", "interrupted"], (
        printed
    )

    printed = torchrun("resume", "s").communicate(timeout=200)[0]
    assert printed.count("[2] Epoch 1/") == printed.count("1 of 3 jobs did not finish") == 1, (
        printed
    )
    for run in map(sweep.job, (1, 2)):
        assert_each_image_was_scored_once(run)
    assert not Path("outputs").exists()

    process = torchrun("resume", "s/2", "trainer.max_epochs=5")
    printed = process.communicate(timeout=200)[0]
    assert (process.returncode, sweep.job(2).result.epochs) == (0, 5), printed


@pytest.mark.server
@pytest.mark.skipif("SLURM_CONF" not in os.environ, reason="start Slurm with .ci/slurm")
def test_runs_in_an_interactive_slurm_job():
    import pty

    train = shlex.join([*COMMAND, *WORDS, "trainer.max_epochs=2"])
    script = (
        f"set -e +m; {train} hydra.run.dir=one; {train} trainer.devices=2 hydra.run.dir=own; "
        f"srun --overlap -n 2 {train} trainer.devices=2 -m seed=0,1 hydra.sweep.dir=s; exit"
    )
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    shell = subprocess.Popen(["srun", "-n", "2", "--time=7", "--pty", "bash", "--norc"], **streams)
    os.close(terminal)
    printed = os.read(keyboard, 4096)  # the prompt
    os.write(keyboard, f"{script}\n".encode())
    with contextlib.suppress(OSError):  # the terminal closes when the job ends
        while more := os.read(keyboard, 4096):
            printed += more
    os.close(keyboard)
    assert shell.wait() == 0, printed.decode()
    assert RunFolder("one").result.status == RunFolder("s/1").result.status == "finished"
    assert_same_weights(RunFolder("own").last_checkpoint, RunFolder("s/0").last_checkpoint)


@pytest.mark.server
@pytest.mark.skipif("SLURM_CONF" not in os.environ, reason="start Slurm with .ci/slurm")
def test_srun_starts_one_process_for_each_device():
    words = ["srun", "-n", "2", *COMMAND, *WORDS, "hydra.run.dir=r"]
    refused = subprocess.run(words, capture_output=True, text=True, timeout=200)
    assert "2 processes were launched" in refused.stderr and not Path("r").exists()
    subprocess.run([*words, "trainer.devices=2"], check=True, timeout=200)
    assert_each_image_was_scored_once(RunFolder("r"))
