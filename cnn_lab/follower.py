"""`python -m cnn_lab.follower RUN`: what a run on several devices starts for each further one."""

import sys

from cnn_lab.hardware import tune_process
from cnn_lab.job import Job
from cnn_lab.runs import RunFolder
from cnn_lab.signals import Interrupted

if __name__ == "__main__":
    tune_process()
    run = RunFolder(sys.argv[1])
    try:
        # The process that started this one has already been allowed to run the code.
        Job(run.read_settings(trust_code=True), run).settle().follow()
    except Interrupted as interrupted:
        sys.exit(interrupted.exit_status)
