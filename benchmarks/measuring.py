"""Run a command, and measure it."""

import os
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
