"""This process's place among those that torchrun or Slurm started."""

import os


def launched() -> tuple[int, int] | None:
    """This process's rank and the number of processes, if a launcher started several."""
    if "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if "SLURM_PROCID" in os.environ and tasks > 1 and not _is_typed_in_a_slurm_shell():
        return int(os.environ["SLURM_PROCID"]), tasks
    return None


def _is_typed_in_a_slurm_shell() -> bool:
    """After `srun -n 4 --pty bash` the tasks are shells, and this command runs in only one.

    An `srun` within that shell inherits its variables, but starts tasks without a terminal.
    """
    task = int(os.environ.get("SLURM_TASK_PID", os.getppid()))
    if "SLURM_PTY_PORT" not in os.environ or task == os.getpid():
        return False
    import psutil

    try:
        return psutil.Process(task).terminal() is not None
    except psutil.Error:  # the shell has ended, and left this running
        return True


def is_writer() -> bool:
    """Only the first process of a run prints and writes."""
    return (launched() or (0, 1))[0] == 0
