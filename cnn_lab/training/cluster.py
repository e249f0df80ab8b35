"""The processes of one run under DDP: started by torchrun or Slurm, or else by the run itself."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from pytorch_lightning.plugins.environments import LightningEnvironment, SLURMEnvironment

from cnn_lab.runs.folder import RunFolder
from cnn_lab.settings.training import TrainerSettings
from cnn_lab.system.errors import UserError
from cnn_lab.system.ranks import launched

READY = b"ready"
SLURM_PORTS = range(15_000, 30_000)


def check(trainer: TrainerSettings) -> None:
    ranks = launched()
    if ranks and ranks[1] != trainer.world_size:
        raise UserError(
            f"{ranks[1]} processes were launched, but trainer.devices × trainer.num_nodes is "
            f"{trainer.world_size}. Set them to the processes per machine and the machines."
        )
    if ranks and (here := _processes_per_machine()) not in (None, str(trainer.devices)):
        raise UserError(
            f"The processes launched per machine are {here}, but trainer.devices is "
            f"{trainer.devices}. Launch that many on each, and set trainer.num_nodes to match."
        )
    if not ranks and trainer.num_nodes > 1:
        raise UserError(
            f"trainer.num_nodes={trainer.num_nodes} needs a launcher on each machine: torchrun "
            f"--nnodes {trainer.num_nodes} --node-rank N --master-addr HOST -m cnn_lab …"
        )


def _processes_per_machine() -> str | None:
    if "RANK" in os.environ:
        return os.environ.get("LOCAL_WORLD_SIZE")
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE")  # as in 4(x2),3
    return layout and re.sub(r"\(x\d+\)", "", layout)


class Environment(LightningEnvironment):
    def teardown(self) -> None:
        """Lightning's own deletes WORLD_SIZE, after which every process would be the writer."""


def _from_slurm(nodes: int) -> dict[str, str]:
    """Slurm's tasks in torchrun's terms. Lightning's own plugin refuses a plain `srun -n 2`."""
    slurm = {k.removeprefix("SLURM_"): v for k, v in os.environ.items() if k.startswith("SLURM_")}
    first = SLURMEnvironment.resolve_root_node_address(slurm.get("STEP_NODELIST", ""))
    step = 100 * int(slurm.get("JOB_ID", 0)) + int(slurm.get("STEP_ID", 0))
    return {
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", first if nodes > 1 else "127.0.0.1"),
        "MASTER_PORT": os.environ.get("MASTER_PORT", str(SLURM_PORTS[step % len(SLURM_PORTS)])),
        "LOCAL_RANK": slurm["LOCALID"],
        "NODE_RANK": slurm["NODEID"],
    }


@contextmanager
def processes(trainer: TrainerSettings, run: RunFolder | None) -> Iterator[None]:
    """Start this run's other processes, unless a launcher has, and end them afterwards.

    Lightning's own `ddp` would run the user's whole command again, sweep and all, in each.
    """
    if launched() and "RANK" not in os.environ:
        os.environ.update(_from_slurm(trainer.num_nodes))
    if run is None or launched() or trainer.devices == 1:
        yield
        return
    before = dict(os.environ)
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(LightningEnvironment().main_port),
        WORLD_SIZE=str(trainer.devices),
        RANK="0",
        LOCAL_RANK="0",
    )
    modules = {"PYTHONPATH": os.pathsep.join(sys.path)}
    children = [
        subprocess.Popen(
            [sys.executable, "-m", "cnn_lab.training.worker", str(run.path)],
            env=os.environ | {"RANK": str(rank), "LOCAL_RANK": str(rank), **modules},
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C reaches them through this process, at a safe step
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same on Windows
        )
        for rank in range(1, trainer.devices)
    ]
    try:
        for child in children:
            # Joining a process that has died would hang for half an hour.
            if not child.stdout or READY not in map(bytes.strip, child.stdout):
                raise RuntimeError("a process for another device could not start")
        yield
    finally:
        for child in children:
            child.kill()
            child.communicate()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        os.environ.clear()
        os.environ.update(before)
