"""Run a sweep's stored jobs: one after another here, or through a Hydra launcher."""

import functools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil
from omegaconf import DictConfig

from cnn_lab.runs import claims
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.result import Result
from cnn_lab.runs.sweep import SweepFolder
from cnn_lab.settings.hydra_adapter import LAUNCHERS, Loader
from cnn_lab.sweeps.grid import words
from cnn_lab.sweeps.pruning import is_hopeless
from cnn_lab.system import process
from cnn_lab.system.console import console
from cnn_lab.system.errors import DamagedFile, UserError
from cnn_lab.system.hardware import available_cores
from cnn_lab.system.ranks import is_writer, launched
from cnn_lab.system.signals import HeldSignals, Interrupted, raise_on_signals
from cnn_lab.system.text import shown

SLURM_TRIALS_AT_ONCE = 4  # a search learns only from trials that have ended
_worker_signals: HeldSignals | None = None


class Launcher:
    def __init__(self, settings: dict[str, Any]) -> None:
        """From the plain values of `hydra.launcher`."""
        self.settings = {key: value for key, value in settings.items() if key != "submitit_folder"}
        if (option := LAUNCHERS.get(str(settings.get("_target_")))) is None:
            raise UserError(f"hydra/launcher must be one of {', '.join(LAUNCHERS.values())}.")
        self.option = option
        self.is_local = not option.startswith("submitit")
        self.width = 1 if self.is_local else SLURM_TRIALS_AT_ONCE
        if option == "joblib":
            jobs = settings["n_jobs"]
            self.width = jobs if jobs > 0 else max(1, available_cores() + 1 + jobs)

    @property
    def names_commands(self) -> bool:
        """Whether a setting could put a command of its own into a Slurm script."""
        plain = re.compile(r"[\w.,:/*+-]*")
        return any(
            value and (key in ("setup", "srun_args", "python") or not plain.fullmatch(str(value)))
            for key, value in self.settings.items()
        )

    def launch(self, sweep: SweepFolder, numbers: Sequence[int]) -> None:
        if not numbers:
            return
        width = min(self.width, len(numbers))
        if self.is_local and width == 1:
            for number in numbers:
                run_job(sweep, number)
        elif self.is_local:
            # Workers save before they stop, so this process passes a signal on and waits.
            signals = HeldSignals(notify=_signal_children)
            task = functools.partial(_joblib_task, sweep, max(1, available_cores() // width))
            with signals.holding():
                self._through_hydra(task, numbers, {"n_jobs": width, "batch_size": "1"})
            signals.deliver()
        else:
            task = functools.partial(_submitit_task, sweep, self.settings.get("cpus_per_task"))
            logs = str(sweep.path / ".submitit" / "%j").replace("${", r"\${")
            self._through_hydra(task, numbers, {"submitit_folder": logs})

    def _through_hydra(self, task: Any, numbers: Sequence[int], changes: dict[str, Any]) -> None:
        launch = Loader().launcher(self.option, self.settings | changes, task)
        try:
            launch(numbers)
        except Exception as error:
            queued = "" if self.is_local else "\nOther submitted jobs go on: let them end first."
            console.print(f"hydra/launcher={self.option} failed: {error}{queued}", style="red")


def run_job(sweep: SweepFolder, number: int, cores: int | None = None) -> None:
    """Start or continue one job. Whoever launched it has been allowed to run the code it names."""
    with process.importing_torch():
        from cnn_lab.training.plan import make_plan
        from cnn_lab.training.run import train
        from cnn_lab.training.state import RunState
    run, stored, prefix = sweep.job(number), sweep.read_plan(), f"[{number}] "
    settings = run.read_settings(trust_code=True)
    if not is_writer():
        plan = make_plan(settings, run, in_sweep=True, cores=cores)
        return train(plan, RunState(plan, run), run)
    prunes = stored.search and stored.search.settings.prune
    pruner = functools.partial(is_hopeless, sweep, number) if prunes else None
    console.print(prefix + " ".join(words(stored.jobs[number])), style="bold")
    try:
        with claims.locked(run.path):
            if not sweep.is_waiting(number):  # it was submitted twice
                return
            try:
                plan = make_plan(settings, run, in_sweep=True, cores=cores)
                train(plan, RunState(plan, run), run, pruner, prefix)
            except DamagedFile as error:  # the job waits, as it is, for the file to be restored
                afresh = f"Or delete {shown(run.last_checkpoint.parent)}, and the job starts again."
                raise UserError(f"{error}\n{afresh}") from error
            except Exception as error:
                result = run.result if run.started else Result()
                run.write_result(
                    result.model_copy(update={"status": "failed", "reason": str(error)})
                )
                raise
    except Exception as error:  # the other jobs go on
        console.print(f"{prefix}Failed: {error}", style="red")
    if launched() and sweep.is_waiting(number):
        resume = RunFolder(sweep.path).command("resume", settings)
        raise UserError(
            f"The other processes are still in job {number}, so the sweep ends here. Launch "
            f"`{resume}` in the same way to try that job again, "
            f"or delete {shown(run.path)} first to go on without it."
        )


def _joblib_task(sweep: SweepFolder, cores: int, config: DictConfig) -> None:
    # A worker outlives a job. If it died of a signal, joblib would kill the others unsaved.
    global _worker_signals
    process.allow_tuning()
    signals = _worker_signals = _worker_signals or HeldSignals()
    try:
        if not signals.received:
            raise_on_signals()
            run_job(sweep, config.job, cores)
    except Interrupted as interrupted:
        signals.note(interrupted.number)
    finally:
        signals.install()


def _submitit_task(sweep: SweepFolder, cores: int | None, config: DictConfig) -> None:
    process.allow_tuning()
    try:
        run_job(sweep, config.job, cores)
    except Interrupted as interrupted:
        # Leave submitit no result, so that it waits for Slurm to run a pre-empted job again.
        raise SystemExit(interrupted.exit_status) from None


def _signal_children(number: int) -> None:
    for child in psutil.Process().children() if os.name == "posix" else ():
        with suppress(psutil.Error):
            child.send_signal(number)
