"""`python -m cnn_lab.training.worker RUN`: a run starts one for each device after the first."""

import os
import signal
import sys

from cnn_lab.runs.folder import RunFolder
from cnn_lab.system import process
from cnn_lab.system.signals import Interrupted, raise_on_signals


def main(run: RunFolder) -> None:
    raise_on_signals()
    process.allow_tuning()
    if hasattr(signal, "SIGUSR2"):  # Slurm's warning: the first process tells this one when to stop
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    with process.importing_torch():
        from cnn_lab.training.cluster import READY
        from cnn_lab.training.plan import make_plan
        from cnn_lab.training.run import train
        from cnn_lab.training.state import RunState
    # The process that started this one has already been allowed to run the code.
    plan = make_plan(run.read_settings(trust_code=True), run)
    state = RunState(plan, run)
    print(f"\n{READY.decode()}", flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads the pipe from here on
    train(plan, state, run)


if __name__ == "__main__":
    try:
        main(RunFolder(sys.argv[1]))
    except Interrupted as interrupted:
        sys.exit(interrupted.exit_status)
