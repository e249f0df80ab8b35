"""Running the real command, and reading what it leaves."""

import ctypes
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

COMMAND = [sys.executable, "-m", "cnn_lab"]
SMOKE = ["experiment=smoke", "trainer.threads=1"]
WINDOWS = os.name == "nt"
PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1])) and kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def not_on_windows(reason):
    return pytest.mark.skipif(WINDOWS, reason=reason)


def cli(*words, status=0, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, words)], capture_output=True, encoding="utf-8", timeout=240, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def start(*words, **options):
    return subprocess.Popen(
        [*COMMAND, *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        creationflags=subprocess.CREATE_NO_WINDOW if WINDOWS else 0,  # a console of its own
        **options,
    )


def press_ctrl_c(process):
    """For a process from `start`."""
    if WINDOWS:
        subprocess.run([sys.executable, "-c", PRESS_CTRL_C, str(process.pid)], check=True)
    else:
        process.send_signal(signal.SIGINT)


def pasted(line):
    """The words that a program gets when this line is pasted into the system's shell."""
    if not WINDOWS:
        return shlex.split(line)
    split, count = ctypes.windll.shell32.CommandLineToArgvW, ctypes.c_int()
    split.restype = ctypes.POINTER(ctypes.c_wchar_p)
    return split(f"program {line.strip()}", ctypes.byref(count))[1 : count.value]


def wait_until(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def logged_step(run):
    """The last whole row of a run that may still be writing."""
    lines = run.metrics_file.read_text().split("\n")[1:-1] if run.metrics_file.exists() else []
    return int(lines[-1].split(",")[0]) if lines else 0


def weights(checkpoint):
    return torch.load(checkpoint, weights_only=True)["state_dict"]


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def events(run):
    files = sorted(run.tensorboard.iterdir())
    return [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]


def tagged_steps(run):
    return [(value.tag, event.step) for event in events(run) for value in event.summary.value]
