"""Train a plan in a folder. New runs, resumed runs and the jobs of a sweep all come here."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from cnn_lab.data.batches import ImageData
from cnn_lab.runs import claims
from cnn_lab.runs.folder import RunFolder
from cnn_lab.system.process import tuned
from cnn_lab.system.ranks import is_writer
from cnn_lab.system.signals import HeldSignals
from cnn_lab.training import cluster
from cnn_lab.training.callback import Pruner, RunCallback, StopOnSignal, check_prospects
from cnn_lab.training.cross_validation import cross_validate
from cnn_lab.training.loop import fit
from cnn_lab.training.plan import Plan
from cnn_lab.training.recorder import FolderRecorder, Recorder, Stop
from cnn_lab.training.state import RunState


def train(
    plan: Plan,
    state: RunState,
    run: RunFolder | None,
    pruner: Pruner | None = None,
    prefix: str = "",
) -> None:
    """Train to the plan's end in `run`, which the caller has locked."""
    recorder = FolderRecorder(plan, state, run, prefix) if run and is_writer() else Recorder()
    signals = HeldSignals()
    with _configured(plan.environment.threads), recorder.recording():
        recorder.begin()
        recorder.print_features(state.table)  # the slow part, which Ctrl-C may stop at once
        with signals.holding(), cluster.processes(plan.settings.trainer, run):
            stop = _fit(plan, state, recorder, signals, pruner)
        if signals.received and not stop:
            stop = Stop("interrupted", "Interrupted.")
        recorder.conclude(stop)
    signals.deliver()


def train_new(plan: Plan, folder: Path | None) -> RunFolder | None:
    """Train in a new folder. Under torchrun, every process but the first gives None."""
    state = RunState(plan)
    if not is_writer():
        train(plan, state, None)
        return None
    with claims.claim(folder) as path:
        train(plan, state, run := RunFolder(path))
    return run


def _fit(
    plan: Plan, state: RunState, recorder: Recorder, signals: HeldSignals, pruner: Pruner | None
) -> Stop | None:
    """Hand the remaining steps to Lightning. Gives what stopped them early, if anything did."""
    if not state.steps:
        return None
    try:
        if plan.settings.data.cross_validation:
            outcome = cross_validate(plan, state, StopOnSignal(signals))
            state.adopt(outcome)
            recorder.save_folds(outcome.folds)
        check_prospects(plan, state, pruner)
        data = ImageData(plan.settings, plan.dataset, state.steps, state.table)
        fit(plan, state.classifier, data, RunCallback(plan, state, recorder, signals, pruner))
    except Stop as stop:
        return stop
    return None


@contextmanager
def _configured(threads: int) -> Iterator[None]:
    """Set the threads and silence Lightning's tips, and put everything back afterwards."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels, threads_before = [logger.level for logger in loggers], torch.get_num_threads()
    torch.set_num_threads(threads)
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), tuned():
            warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
            yield
    finally:
        torch.set_num_threads(threads_before)
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
