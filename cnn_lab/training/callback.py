"""The callback that decides when a run logs, saves and stops. It runs in every process."""

import math
import time
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from cnn_lab.data.batches import Batch
from cnn_lab.monitor import probe
from cnn_lab.system.signals import HeldSignals
from cnn_lab.training.plan import Plan
from cnn_lab.training.recorder import Recorder, Stop
from cnn_lab.training.state import RunState

Pruner = Callable[[int, float], bool]
"""Given an epoch and the best validation metric so far, says whether the run is hopeless."""


def check_prospects(plan: Plan, state: RunState, pruner: Pruner | None) -> None:
    """After each epoch, and again on a resume, since a kill may have followed the decision."""
    patience, progress = plan.settings.trainer.patience, state.progress
    if not progress.best or progress.step >= plan.length.total_steps:
        return
    epochs, further_steps = divmod(progress.step, plan.length.steps_per_epoch)
    if patience and (waited := epochs - progress.best.epoch) >= patience:
        raise Stop("finished", f"No better score in {waited} epochs (trainer.patience={patience}).")
    if pruner and not further_steps and pruner(epochs, progress.best.score[0]):
        raise Stop("pruned", "Other trials are doing better.")


class StopOnSignal(pl.Callback):
    """For training that leaves no checkpoint."""

    def __init__(self, signals: HeldSignals) -> None:
        self.signals = signals

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.signals.install()  # Lightning has just replaced the handler of SIGTERM

    def _check(self, *_: Any) -> None:
        if self.signals.received:
            raise Stop("interrupted", "Interrupted.")

    # A step of L-BFGS has many backward passes, and a replayed one calls no hook for its own.
    on_before_backward = on_train_batch_end = _check  # type: ignore[assignment]


class RunCallback(pl.Callback):
    def __init__(
        self,
        plan: Plan,
        state: RunState,
        recorder: Recorder,
        signals: HeldSignals,
        pruner: Pruner | None,
    ) -> None:
        self.plan, self.run_state, self.recorder = plan, state, recorder
        self.signals, self.pruner = signals, pruner
        self.distributed = plan.settings.trainer.world_size > 1

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.signals.install()  # Lightning has just replaced the handler of SIGTERM
        self.run_state.restore_moments(trainer.optimizers[0])
        self._saved_at = time.monotonic()

    def on_train_epoch_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.run_state.begin_epoch(self.plan.length.steps_per_epoch)
        self._tick = time.perf_counter()

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Batch, _: int) -> None:
        self._batch = batch

    def on_before_backward(self, trainer: pl.Trainer, module: Any, loss: Tensor) -> None:
        # Stop before the fault spreads to every block. A GPU would have to wait for this check.
        if loss.is_cpu and not math.isfinite(self._summed(loss.detach())):
            raise self._diverged()

    def on_before_optimizer_step(self, trainer: pl.Trainer, *_: Any) -> None:
        if self.run_state.progress.step == 0:
            self.recorder.measure()

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, *_: Any) -> None:
        state, before = self.run_state, self.run_state.progress.step
        if trainer.is_last_batch and module.on_gpu:
            torch.cuda.synchronize()  # or the steps still queued would be timed as validation
        earlier, self._tick = self._tick, time.perf_counter()
        images = outputs["images"] * trainer.world_size
        state.add_batch(self._summed(outputs["totals"]), images, self._tick - earlier)
        if state.progress.step == before:
            return  # gradients are still accumulating
        self.recorder.advance()
        if not trainer.is_last_batch:  # that one is dealt with after validation
            if state.progress.step % self.plan.settings.trainer.log_every_n_steps == 0:
                self._log({})
            self._after_step(trainer, end_of_epoch=False)

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        state = self.run_state
        is_last = state.progress.step == self.plan.length.total_steps
        scores = state.classifier.scores or (state.out_of_fold if is_last else {})
        validation = {name: math.nan if value is None else value for name, value in scores.items()}
        self._log(validation)
        if math.isnan(validation.get("loss", 0)):
            raise self._diverged()
        self.run_state.end_epoch(validation)
        self.recorder.print_epoch(validation)
        self._after_step(trainer, end_of_epoch=True)

    def _log(self, validation: dict[str, float]) -> None:
        training = self.run_state.take_means()
        if not math.isfinite(training["loss"]):
            raise self._diverged()
        self.recorder.log(training, validation)

    def _after_step(self, trainer: pl.Trainer, end_of_epoch: bool) -> None:
        stop = None
        try:
            self._record(trainer.optimizers[0], end_of_epoch)
        except Stop as decision:
            stop = decision
        signalled = self.signals.received  # read once: all processes must act on the same value
        if self.distributed:
            stop, signalled = self._share_decision(stop, signalled)
        if signalled and stop is None:
            saved = self.recorder.save(trainer.optimizers[0])
            stop = Stop("interrupted", "Interrupted.") if saved else self._diverged()
        if stop:
            raise stop

    def _record(self, optimizer: torch.optim.Optimizer, end_of_epoch: bool) -> None:
        step, last = self.run_state.progress.step, self.plan.length.total_steps
        due = probe.is_due(step) or step == last
        if due:
            self.recorder.measure()
        if due or end_of_epoch:
            self.recorder.diagnose()
        try:
            if step < last:
                self._check_prospects(end_of_epoch)
        except Stop:
            self.recorder.measure()
            self.recorder.save(optimizer)
            raise
        overdue = time.monotonic() - self._saved_at > self.plan.settings.trainer.checkpoint_seconds
        if end_of_epoch or overdue:
            if not self.recorder.save(optimizer):
                raise self._diverged()
            self._saved_at = time.monotonic()

    def _check_prospects(self, end_of_epoch: bool) -> None:
        if self.plan.settings.health.stop and self.run_state.health.verdict == "broken":
            raise Stop("failed", "The network is broken (health.stop=true).")
        if end_of_epoch:
            check_prospects(self.plan, self.run_state, self.pruner)

    def _summed(self, values: Tensor) -> Tensor:
        """The sum over all processes."""
        if self.distributed:
            torch.distributed.all_reduce(values := values.clone())
        return values

    def _share_decision(self, stop: Stop | None, signalled: int) -> tuple[Stop | None, int]:
        """Every process learns of the writer's decision, and of a signal that any of them got."""
        device = self.run_state.classifier.device
        flags = torch.tensor([stop is not None, signalled], device=device)
        torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX)
        stopping, signalled = flags.tolist()
        self.signals.note(signalled)
        if stopping and stop is None:
            stop = Stop("finished", "The writer has stopped.")
        return stop, signalled

    def _diverged(self) -> Stop:
        images, _ = self._batch
        self.recorder.measure(images)
        self.recorder.diagnose(diverged=True)
        step = self.run_state.progress.step
        return Stop("diverged", f"The loss stopped being finite after step {step}.")
