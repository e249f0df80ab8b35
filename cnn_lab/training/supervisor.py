"""The callback that decides when a run logs, saves and stops. It runs in every process."""

import math
import time
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch

from cnn_lab.data.module import ImageData
from cnn_lab.monitor import probe
from cnn_lab.runs import Status
from cnn_lab.signals import HeldSignals
from cnn_lab.training.checkpoints import Best, Progress
from cnn_lab.training.module import Classifier
from cnn_lab.training.recorder import Recorder

Pruner = Callable[[int, float], bool]
"""Given an epoch and the best validation metric so far, whether the run is hopeless."""


class Stop(Exception):
    """Leaves Lightning's loop at once; `should_stop` would first validate half an epoch."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


def check_patience(progress: Progress, data: ImageData) -> None:
    patience = data.settings.trainer.patience
    if patience and progress.best and progress.step < data.total_steps:
        waited = progress.step // data.steps_per_epoch - progress.best.epoch
        if waited >= patience:
            raise Stop(
                "finished", f"No better score in {waited} epochs (trainer.patience={patience})."
            )


class Supervisor(pl.Callback):
    def __init__(
        self,
        classifier: Classifier,
        data: ImageData,
        progress: Progress,
        signals: HeldSignals,
        recorder: Recorder | None = None,
        pruner: Pruner | None = None,
        advance_bar: Callable[[int], None] = lambda _: None,
    ) -> None:
        """Only the writing process has a `recorder`; the others learn its decisions."""
        self.classifier, self.data, self.progress = classifier, data, progress
        self.signals, self.recorder, self.pruner = signals, recorder, pruner
        self.settings, self.advance_bar = classifier.settings, advance_bar

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.signals.install()  # Lightning has just replaced the handler of SIGTERM
        self._trainer = trainer
        self._sums = torch.tensor(self.progress.unlogged, device=module.device)
        self._saved_at = time.monotonic()

    def on_train_epoch_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.progress.epoch = self.progress.step // self.data.steps_per_epoch + 1
        self._tick = time.perf_counter()

    def on_after_backward(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        _, labels, logits, loss = self.classifier.last_batch
        correct = logits.argmax(1) == (labels if labels.dim() == 1 else labels.argmax(1))
        sums = torch.stack([loss * len(labels), correct.sum(), loss.new_full((), len(labels))])
        if trainer.world_size > 1:
            torch.distributed.all_reduce(sums)
        self._sums += sums
        self.progress.images += len(labels) * trainer.world_size
        # On the CPU a look costs nothing, and catches the fault before it spreads to every block.
        if module.device.type == "cpu" and not math.isfinite(sums[0]):
            raise self._diverged()

    def on_before_optimizer_step(self, trainer: pl.Trainer, *_: Any) -> None:
        if self.progress.step == 0 and self.recorder:
            self.recorder.measure()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if self.classifier.step == self.progress.step:
            return  # gradients are still accumulating
        step = self.progress.step = self.classifier.step
        self.advance_bar(1)
        if not trainer.is_last_batch:  # that one is dealt with after validation
            if step % self.settings.trainer.log_every_n_steps == 0:
                self._log({})
            self._after_step(end_of_epoch=False)
        now = time.perf_counter()
        self.progress.training_seconds += now - self._tick
        self._tick = now

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        scores = {k: math.nan if v is None else v for k, v in self.classifier.scores.items()}
        self._log(scores)
        if math.isnan(scores.get("loss", 0)):
            raise self._diverged()
        progress = self.progress
        merit = (scores[self.classifier.metric], -scores["loss"]) if scores else (0.0, 0.0)
        if not scores or progress.best is None or merit > progress.best.merit:
            progress.best = Best(step=progress.step, epoch=progress.epoch, merit=merit)
        if self.recorder:
            self.recorder.epoch_line(scores)
        self._after_step(end_of_epoch=True)

    def _log(self, validation: dict[str, float]) -> None:
        sums = self._sums.tolist()
        if not math.isfinite(sums[0]):
            raise self._diverged()
        self._sums.zero_()
        if self.recorder:
            self.recorder.log(sums, validation)

    def _after_step(self, end_of_epoch: bool) -> None:
        stop = None
        try:
            if self.recorder:
                self._record(self.recorder, end_of_epoch)
        except Stop as decision:
            stop = decision
        signalled = self.signals.received
        if self._trainer.world_size > 1:
            stop, signalled = self._agree(stop, signalled)
        if signalled and stop is None:
            stop = Stop("interrupted", "Interrupted.")
            if self.recorder and not self._save(self.recorder):
                stop = self._diverged()
        if stop:
            raise stop

    def _record(self, recorder: Recorder, end_of_epoch: bool) -> None:
        progress = self.progress
        due = probe.is_due(progress.step) or progress.step == self.data.total_steps
        if due:
            recorder.measure()
        if due or end_of_epoch:
            recorder.judge()
        try:
            if progress.step < self.data.total_steps:
                self._check_prospects(recorder, end_of_epoch)
        except Stop:
            recorder.measure()
            self._save(recorder)
            raise
        overdue = time.monotonic() - self._saved_at > self.settings.trainer.checkpoint_seconds
        if (end_of_epoch or overdue) and not self._save(recorder):
            raise self._diverged()

    def _check_prospects(self, recorder: Recorder, end_of_epoch: bool) -> None:
        if self.settings.health.stop and recorder.result.health.verdict == "broken":
            raise Stop("failed", "The network is broken (health.stop=true).")
        if end_of_epoch and self.progress.best:
            check_patience(self.progress, self.data)
            if self.pruner and self.pruner(self.progress.epoch, self.progress.best.merit[0]):
                raise Stop("pruned", "Other trials are doing better.")

    def _save(self, recorder: Recorder) -> bool:
        """False if the weights are no longer finite: they must not replace a good checkpoint."""
        if recorder.saved_step != self.progress.step:
            weights = torch.stack([p.detach().sum() for p in self.classifier.network.parameters()])
            if not weights.isfinite().all():
                return False
            self.progress.unlogged = self._sums.tolist()
            recorder.save(self._trainer.optimizers[0])
            self._saved_at = time.monotonic()
        return True

    def _agree(self, stop: Stop | None, signalled: int) -> tuple[Stop | None, int]:
        """Every process learns of the writer's decision, and of a signal that any of them got."""
        flags = torch.tensor([stop is not None, signalled], device=self.classifier.device)
        torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX)
        stopping, signalled = flags.tolist()
        self.signals.received = self.signals.received or signalled
        return stop or (
            Stop("finished", "The writer has stopped.") if stopping else None
        ), signalled

    def _diverged(self) -> Stop:
        if self.recorder:
            self.recorder.measure(self.classifier.last_batch[0])
            self.recorder.judge(diverged=True)
        return Stop("diverged", f"The loss stopped being finite after step {self.progress.step}.")
