"""Run a command, and measure it."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

CNN_LAB = [sys.executable, "-m", "cnn_lab"]


class Measured(NamedTuple):
    seconds: float
    megabytes: float
    output: str


def measure(*words, status=0):
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen([str(word) for word in words], stdout=output, stderr=errors)
        _, ended, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if os.waitstatus_to_exitcode(ended) != status:
            sys.exit(f"{words} failed:\n{output.read()}{errors.read()}")
        unit = 2**20 if sys.platform == "darwin" else 2**10
        return Measured(seconds, usage.ru_maxrss / unit, output.read())


def step_seconds(run):
    """The median of a run's steps, from the times at which it logged its loss."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(f"{run}/tensorboard").Reload().Scalars("train/loss")
    spans = itertools.pairwise(events)
    return statistics.median((b.wall_time - a.wall_time) / (b.step - a.step) for a, b in spans)


def machine():
    from cnn_lab.system.hardware import available_cores, cpu_name, native_bf16, vector_set

    return f"{cpu_name()}, {available_cores()} cores, {vector_set()}, native bf16: {native_bf16()}"
