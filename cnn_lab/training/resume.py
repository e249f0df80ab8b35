"""Continue a stored run, with the changes that can apply to one."""

from collections.abc import Sequence
from typing import Any

from cnn_lab.runs import claims
from cnn_lab.runs.folder import RunFolder
from cnn_lab.settings import Settings
from cnn_lab.settings.compose import Composer
from cnn_lab.settings.overrides import differing, is_hydra_key, parse
from cnn_lab.system.console import console
from cnn_lab.system.errors import DamagedFile, UserError
from cnn_lab.system.process import importing_torch
from cnn_lab.system.ranks import is_writer
from cnn_lab.system.text import shown
from cnn_lab.training.given_data import reading
from cnn_lab.training.repair import repair

_CHANGEABLE = (
    "trainer.",
    "optimizer.",
    "augment.",
    "health.",
    "loggers.",
    "data.root",
    "data.table",
    "data.url",
)
_FIXED = ("optimizer.type", "trainer.accumulate_grad_batches", "trainer.ema", "trainer.metric")


def resume(
    run: RunFolder, words: Sequence[str], composer: Composer, trust_code: bool, data: Any = None
) -> None:
    repair(run)
    stored, overrides = run.read_settings(trust_code), parse(words)
    settings = composer.revise(stored, overrides)
    for key in [*differing([stored, settings])[0], *filter(is_hydra_key, overrides)]:
        if key in _FIXED or not key.startswith(_CHANGEABLE):
            raise _refuse(run, stored, f"{key} cannot change in the middle of a run.")
    if settings == stored and _is_complete(run):
        if is_writer():
            further = _further(run, stored)
            console.print(f"{shown(run.path)} is finished. To train further: {further}")
        return

    with importing_torch():
        from cnn_lab.data.batches import Length
        from cnn_lab.training.plan import make_plan
        from cnn_lab.training.run import train
        from cnn_lab.training.state import RunState
    with reading(data, settings), claims.locked(run.path):
        plan = make_plan(settings, run)
        state = RunState(plan, run, words)
        done, total = state.progress.step, plan.length.total_steps
        if total < done:
            raise UserError(
                f"The run has taken {done:,} steps, more than the new limit of {total:,}. "
                "Raise trainer.max_epochs or trainer.max_steps."
            )
        before = Length.of(stored, plan.dataset)
        if before.steps_per_epoch != plan.length.steps_per_epoch:
            raise _refuse(
                run, stored, "That many trainer.devices would change the steps in an epoch."
            )
        if done and total != before.total_steps and settings.schedule.type != "constant":
            raise _refuse(
                run,
                stored,
                f"schedule={settings.schedule.type} was laid out over {before.total_steps:,} "
                "steps, so trainer.max_epochs and trainer.max_steps cannot change.",
            )
        train(plan, state, run)


def _is_complete(run: RunFolder) -> bool:
    """A finished run that has lost `doubt.npz` is scored once more, which writes it."""
    if not run.started or (result := run.result).status != "finished":
        return False
    if result.calibration:
        from cnn_lab.runs.doubt import read_experience  # imports NumPy

        try:
            read_experience(run)
        except DamagedFile:
            return False
    return True


def _restart(run: RunFolder, stored: Settings) -> str:
    return run.command("repeat", stored, f"model.init_from={shown(run.path)}")


def _further(run: RunFolder, stored: Settings) -> str:
    if run.result.reason:  # it ran out of patience
        return run.command("resume", stored, "trainer.patience=null")
    if stored.schedule.type != "constant":
        return _restart(run, stored)
    return run.command("resume", stored, f"trainer.max_epochs={2 * run.result.epochs}")


def _refuse(run: RunFolder, stored: Settings, problem: str) -> UserError:
    return UserError(
        f"{problem} Start a new run from these weights, adding your changes: "
        + _restart(run, stored)
    )
