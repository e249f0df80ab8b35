"""This process's place among those that torchrun or Slurm started."""

import os


def launched() -> tuple[int, int] | None:
    """This process's rank and the number of processes, if a launcher started several."""
    for rank, size in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
        if rank in os.environ and int(os.environ.get(size, 1)) > 1:
            return int(os.environ[rank]), int(os.environ[size])
    return None


def is_writer() -> bool:
    """Only the first process of a run prints and writes."""
    return (launched() or (0, 1))[0] == 0
