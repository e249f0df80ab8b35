"""Few threads, forks and stuck native calls, each in a real process."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from cnn_lab.system import signals

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and GNU OpenMP")

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"
FEW_THREADS = """
import copy, torch
from cnn_lab.fast.accelerate import accelerate
from cnn_lab.network import Network
from cnn_lab.settings.model import ModelSettings
torch.manual_seed(0)
torch.set_num_threads(8)
blocks = [{"type": "conv", "channels": 64, "stride": 2, "activation": "tanh"}] * 2
network = Network(ModelSettings.model_validate({"blocks": [*blocks, {"type": "dense"}]}), 3)
images = torch.randint(256, (16, 32, 32, 3), dtype=torch.uint8)
network.initialise(images)
exact = copy.deepcopy(network).double()
accelerate(network).forward(images).square().sum().backward()
exact(images).square().sum().backward()
for ours, right in zip(network.parameters(), exact.parameters()):
    assert (ours.grad - right.grad).norm() < 1e-3 * right.grad.norm()
"""
FORKED = """
import multiprocessing, sys, cnn_lab
model = cnn_lab.load(sys.argv[1] + "/run")
import torch
torch.set_num_threads(2)
def predict(_):
    torch.ones(10**6).sum()  # large enough for torch's threads, as a real model is
    return model.predict(sys.argv[1] + "/images")
torch.ones(10**6).sum()
with multiprocessing.get_context("fork").Pool(2) as pool:
    answers = pool.map_async(predict, range(2)).get(60)
assert answers[0] and answers == [predict(0)] * 2
"""
STUCK = """
import ctypes, subprocess, sys
from cnn_lab.system import signals
signals.SAME_KEYPRESS_SECONDS = 0.01
signals.raise_on_signals()
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
with signals.HeldSignals().holding():
    libc.pthread_mutex_lock(mutex)
    print("stuck", flush=True)
    libc.pthread_mutex_lock(mutex)  # never returns, whatever signal comes
"""


def run(code, *words, **variables):
    command = [sys.executable, "-c", code, *map(str, words)]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("setting", ["OMP_THREAD_LIMIT=1", "OMP_DYNAMIC=true"])
def test_gradients_are_right_when_openmp_withholds_threads(setting):
    run(FEW_THREADS, **dict([setting.split("=")]))


def test_a_loaded_model_predicts_in_a_forked_pool():
    run(FORKED, FIXTURE)


def test_a_second_ctrl_c_ends_a_stuck_process_and_its_children():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", STUCK], **pipes) as process:
        try:
            process.stdout.readline()
            for _ in range(300):  # a busy machine may hear two presses as one
                if process.poll() is None:
                    process.send_signal(signal.SIGINT)
                    time.sleep(0.1)
            _, message = process.communicate(timeout=60)  # waits for the child too
        finally:
            process.kill()
    assert process.returncode == 130 and "cnn-lab resume" in message


def test_one_keypress_that_arrives_twice_still_waits_for_the_save():
    run(
        "import signal, time; from cnn_lab.system import signals\n"
        "signals.SAME_KEYPRESS_SECONDS = 100; signals.raise_on_signals()\n"
        "with (held := signals.HeldSignals()).holding():\n"
        "    for number in (2, 2, 15, 15): signal.raise_signal(number)\n"
        "    time.sleep(0.1)\n"
        "assert held.received == 2"
    )


def test_under_the_python_api_a_second_ctrl_c_raises(monkeypatch):
    monkeypatch.setattr(signals, "SAME_KEYPRESS_SECONDS", 0.05)
    held = signals.HeldSignals()
    with held.holding():
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.1)
        signal.raise_signal(signal.SIGTERM)
        assert held.received == signal.SIGINT
        with pytest.raises(signals.Interrupted):
            signal.raise_signal(signal.SIGINT)
