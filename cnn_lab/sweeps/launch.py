"""Run a sweep's stored jobs: one after another here, or through a Hydra launcher."""

import functools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil
from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from cnn_lab import claims, process
from cnn_lab.console import console
from cnn_lab.errors import UserError
from cnn_lab.hardware import available_cores
from cnn_lab.ranks import is_writer
from cnn_lab.runs import Result
from cnn_lab.settings.files import config_loader, require_launcher
from cnn_lab.signals import HeldSignals, Interrupted, raise_on_signals
from cnn_lab.sweeps.folder import SweepFolder
from cnn_lab.sweeps.grid import words

_OPTIONS = {
    "hydra._internal.core_plugins.basic_launcher.BasicLauncher": "basic",
    "hydra_plugins.hydra_joblib_launcher.joblib_launcher.JoblibLauncher": "joblib",
    "hydra_plugins.hydra_submitit_launcher.submitit_launcher.LocalLauncher": "submitit_local",
    "hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher": "submitit_slurm",
}
SLURM_TRIALS_AT_ONCE = 4  # a search learns only from trials that have ended
_worker_signals: HeldSignals | None = None


class Launcher:
    def __init__(self, settings: dict[str, Any]) -> None:
        """From the plain values of `hydra.launcher`."""
        self.settings = {key: value for key, value in settings.items() if key != "submitit_folder"}
        if (option := _OPTIONS.get(str(settings.get("_target_")))) is None:
            raise UserError(f"hydra/launcher must be one of {', '.join(_OPTIONS.values())}.")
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
        # Hydra sees only job numbers, and is told to write nothing: the jobs' configs are stored.
        loader = config_loader()
        require_launcher(loader, self.option)
        overrides = [f"hydra/launcher={self.option}"]
        config = loader.load_configuration("launch", overrides, RunMode.MULTIRUN)
        config.hydra.launcher.merge_with(self.settings, changes)
        context = HydraContext(config_loader=loader, callbacks=Callbacks())
        launcher = Plugins.instance().instantiate_launcher(context, task, config)
        try:
            for job in launcher.launch([[f"job={number}"] for number in numbers], 0):
                _ = job.return_value  # raises what the job raised
        except Exception as error:
            queued = "" if self.is_local else "\nOther submitted jobs go on: let them end first."
            console.print(f"hydra/launcher={self.option} failed: {error}{queued}", style="red")


def run_job(sweep: SweepFolder, number: int, cores: int | None = None) -> None:
    """Start or continue one job. Whoever launched it has been allowed to run the code it names."""
    with process.importing_torch():
        from cnn_lab.job import Job
    run, plan, prefix = sweep.job(number), sweep.read_plan(), f"[{number}] "
    settings = run.read_settings(trust_code=True)
    if not is_writer():
        return Job(settings, run, in_sweep=True).settle(cores).follow()
    pruner = None
    if plan.search and plan.search.settings.prune:
        from cnn_lab.sweeps.search import pruner_for

        pruner = pruner_for(sweep, number)
    console.print(prefix + " ".join(words(plan.jobs[number])), style="bold")
    try:
        with claims.locked(run.path):
            if not sweep.is_waiting(number):  # it was submitted twice
                return
            try:
                job = Job(settings, run, in_sweep=True).settle(cores)
                job.train(run, pruner=pruner, prefix=prefix)
            except Exception as error:
                result = run.result if run.started else Result()
                run.write_result(
                    result.model_copy(update={"status": "failed", "reason": str(error)})
                )
                raise
    except Exception as error:  # the other jobs go on
        console.print(f"{prefix}Failed: {error}", style="red")


def _joblib_task(sweep: SweepFolder, cores: int, config: DictConfig) -> None:
    # A worker outlives a job. If it died of a signal, joblib would kill the others unsaved.
    global _worker_signals
    process.own()
    signals = _worker_signals = _worker_signals or HeldSignals()
    try:
        if not signals.received:
            raise_on_signals()
            run_job(sweep, config.job, cores)
    except Interrupted as interrupted:
        signals.received = interrupted.number
    finally:
        signals.install()


def _submitit_task(sweep: SweepFolder, cores: int | None, config: DictConfig) -> None:
    process.own()
    try:
        run_job(sweep, config.job, cores)
    except Interrupted as interrupted:
        # Leave submitit no result, so that it waits for Slurm to run a pre-empted job again.
        raise SystemExit(interrupted.exit_status) from None


def _signal_children(number: int) -> None:
    for child in psutil.Process().children() if os.name == "posix" else ():
        with suppress(psutil.Error):
            child.send_signal(number)
