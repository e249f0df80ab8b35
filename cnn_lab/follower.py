"""`python -m cnn_lab.follower RUN`: what a run on several devices starts for each further one."""

import os
import signal
import sys

from cnn_lab import process
from cnn_lab.runs import RunFolder
from cnn_lab.signals import Interrupted

if __name__ == "__main__":
    process.own()
    if hasattr(signal, "SIGUSR2"):  # Slurm's warning: the first process tells this one when to stop
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    with process.importing_torch():
        from cnn_lab.job import Job
        from cnn_lab.training.cluster import READY
    run = RunFolder(sys.argv[1])
    # The process that started this one has already been allowed to run the code.
    job = Job(run.read_settings(trust_code=True), run).settle()
    print(f"\n{READY.decode()}", flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads the pipe from here on
    try:
        job.follow()
    except Interrupted as interrupted:
        sys.exit(interrupted.exit_status)
