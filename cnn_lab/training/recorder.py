"""All that a run prints and writes. The callback decides when."""

import errno
import os
import shutil
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch

from cnn_lab.data.batches import Inputs
from cnn_lab.data.features import FeatureTable
from cnn_lab.inference.calibrate import calibrate
from cnn_lab.inference.model import Model
from cnn_lab.monitor import probe
from cnn_lab.monitor.health import Evidence, baselines, diagnose
from cnn_lab.monitor.logs import Logs
from cnn_lab.network.pretrained import Pretrained
from cnn_lab.report import describe
from cnn_lab.report.review import Outcome, review
from cnn_lab.runs import checkpoints
from cnn_lab.runs.checkpoints import Folds
from cnn_lab.runs.folder import RunFolder, result_json
from cnn_lab.runs.predictions import write_audit, write_predictions
from cnn_lab.runs.result import Finding, Health, Status
from cnn_lab.settings.overrides import flatten
from cnn_lab.system.console import Advance, console, progress_bar
from cnn_lab.system.errors import UserError
from cnn_lab.system.signals import Interrupted
from cnn_lab.system.storage import PARTIAL, write_bytes, write_text
from cnn_lab.system.text import command, counted, format_scores, in_bytes, shown
from cnn_lab.training.plan import Plan
from cnn_lab.training.state import RunState

RESERVE_BYTES = 2**15


class Stop(Exception):
    """Leaves Lightning's loop at once. Its own `should_stop` would first validate half an epoch."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


class Recorder:
    """What the callback may ask for. This base class does none of it.

    In a run on several devices, every process but the first has this one.
    """

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Surrounds the whole run, and records the failure if it fails."""
        yield

    def begin(self) -> None:
        """Open the logs, and print the run's first lines."""

    def print_features(self, table: FeatureTable | None) -> None:
        """Say how much came from the cache."""

    def save_folds(self, folds: Folds) -> None:
        """Store what cross-validation found."""

    def advance(self) -> None:
        """Move the progress bar on by one step."""

    def log(self, training: dict[str, float], validation: dict[str, float]) -> None:
        """Add a row of metrics."""

    def measure(self, images: Inputs | None = None) -> None:
        """Measure the blocks on a fixed sample, or on the `images` that went wrong."""

    def diagnose(self, diverged: bool = False) -> None:
        """Update the verdict, and print a serious finding when it first appears."""

    def print_epoch(self, validation: dict[str, float]) -> None:
        """Print the line of the epoch that has ended."""

    def save(self, optimizer: torch.optim.Optimizer) -> bool:
        """Save a checkpoint. False if the weights are not finite, so that the old one stays."""
        return True

    def conclude(self, stop: Stop | None) -> None:
        """Score the best weights, and write the result and the page."""


class FolderRecorder(Recorder):
    def __init__(self, plan: Plan, state: RunState, run: RunFolder, prefix: str) -> None:
        """Mark the folder as running. A `prefix` marks a sweep's lines."""
        self.plan, self.state, self.run, self.prefix = plan, state, run, prefix
        self._loggers = [make(run.path) for make in plan.loggers]
        for leftover in run.path.glob(f"**/{PARTIAL}"):  # left by a kill
            leftover.unlink()
        if not run.started or not run.result.classes:  # a result is never without these
            run.write_settings(plan.settings)
            run.write_split(plan.dataset.split_rows())
        # Room for the last result, so that a run can say that the disk is full.
        self._reserve = run.path / ".reserve.partial"
        write_bytes(self._reserve, os.urandom(len(result_json(state.result)) + RESERVE_BYTES))
        run.write_result(state.result)  # first, or a kill could leave new settings as finished
        self._sample_rows = plan.dataset.sample_rows(probe.probe_size(plan.dataset.size))
        self._sample = torch.from_numpy(plan.dataset.pixels[self._sample_rows])
        self._saved_step = state.progress.step
        self._concluded = False
        self._advance: Advance | None = None
        self._bar, self._open = ExitStack(), ExitStack()
        self._announced: set[tuple[str, str | None]] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with self._open, self._bar:
                yield
        except (Interrupted, KeyboardInterrupt):
            if not self._concluded:  # then only the page is lost
                self._abandon("interrupted", "Interrupted.")
            raise
        except Exception as error:
            if self._concluded:  # the result stands, and only lines and the page are lost
                self._append_to_log(traceback.format_exc())
            elif isinstance(error, UserError):
                self._abandon("failed", str(error))
            else:
                self._abandon("failed", _cause(error, self.run))
                self._append_to_log(traceback.format_exc())
        finally:
            self._reserve.unlink(missing_ok=True)
            for logger in self._loggers:
                logger.finalize("success" if self.state.result.status == "finished" else "failed")

    def begin(self) -> None:
        plan, state, run = self.plan, self.state, self.run
        run.write_settings(plan.settings)
        self._copy_records()
        self._logs = Logs(run, plan.dataset.task, state.progress, state.logged, self._loggers)
        self._open.callback(self._logs.close)
        self._logs.write_opening(state.classifier.network, self._sample)
        self._introduce()
        self._save_if_best()

    def _copy_records(self) -> None:
        files = (self.run.config_file, self.run.split_file)
        self._records = {file.name: file.read_bytes() for file in files if file.exists()}

    def _sync_logs(self) -> dict[str, int]:
        sizes = self._logs.sync()
        self.state.set_log_sizes({name: sizes[name] for name in self._logs.contents})
        return sizes

    def print_features(self, table: FeatureTable | None) -> None:
        if table:
            kept = len(table.values) * len(table.rows) - table.computed
            self._say(f"Features: {table.computed:,} computed, {kept:,} from the cache")
            if self.state.result.exact_features:
                self._say("They are in fp32, which is slower, as rounding would cost accuracy.")

    def save_folds(self, folds: Folds) -> None:
        checkpoints.save_folds(self.run.folds_checkpoint, folds)
        self.run.write_split(self.plan.dataset.regrouped(folds.group_of).split_rows(folds.fold_of))
        self._copy_records()
        self.run.write_result(self.state.result)
        if not self.run.audit_file.exists():  # it may hold the user's corrections by now
            write_audit(self.run.audit_file, folds.suspects)

    def advance(self) -> None:
        if self._advance is None:
            steps = self.state.steps
            self._advance = self._bar.enter_context(
                progress_bar("Training", steps.stop, steps.start)
            )
        self._advance(1)

    def log(self, training: dict[str, float], validation: dict[str, float]) -> None:
        progress = self.state.progress
        rate = self.state.classifier.learning_rate(progress.step - 1)
        self._logs.log_metrics(progress.step, progress.epoch, rate, training, validation)

    def measure(self, images: Inputs | None = None) -> None:
        step, earlier = self.state.progress.step, self._logs.measurements
        if images is not None or not earlier or earlier[-1].step != step:
            network, table = self.state.classifier.network, self.state.table
            if images is None:
                images = table.take(self._sample_rows) if table else self._sample
            self._logs.log_blocks(probe.measure(network, images, step), network)

    def diagnose(self, diverged: bool = False) -> None:
        self._announce(diagnose(self._evidence(), diverged))

    def _evidence(self) -> Evidence:
        dataset, logs = self.plan.dataset, self._logs
        first = self.state.classifier.network.part()[0]
        return Evidence(
            self.plan.settings,
            baselines(dataset),
            dataset.counts,
            logs.rows,
            logs.measurements,
            first if isinstance(first, Pretrained) else None,
        )

    def _announce(self, findings: list[Finding]) -> None:
        repeat = partial(self.run.command, "repeat", self.plan.settings)
        for finding in findings:
            finding.command = finding.command or repeat(*finding.fix.split())
        self.state.set_health(Health.of(findings))
        for finding in self.state.health.findings:
            if finding.serious and (finding.kind, finding.block) not in self._announced:
                self._announced.add((finding.kind, finding.block))
                self._say(f"Step {self.state.progress.step}: {finding.sentence}", "red")

    def print_epoch(self, validation: dict[str, float]) -> None:
        epoch, length = self.state.progress.epoch, self.plan.length
        training = self._logs.training_means(since=(epoch - 1) * length.steps_per_epoch)
        parts = [f"Epoch {epoch}/{length.epochs}", f"train {format_scores(training)}"]
        if validation:
            main = {name: validation[name] for name in ("loss", self.plan.dataset.task.metric)}
            parts.append(f"val {format_scores(main)}")
        line = " | ".join([*parts, f"{self.state.seconds:.0f} s"])
        self._say(line.replace("accuracy", "acc"))  # to fit 80 columns

    def save(self, optimizer: torch.optim.Optimizer) -> bool:
        state = self.state
        if self._saved_step == state.progress.step:
            return True
        if not state.has_finite_weights():
            return False
        # Last before best: if a kill falls between them, a resumed run can write the best again.
        progress = state.snapshot(self._sync_logs())
        records = self._records | {name: bytes(log) for name, log in self._logs.contents.items()}
        records[self.run.result_file.name] = result_json(state.result).encode()
        checkpoints.save(self.run.last_checkpoint, state.classifier, progress, optimizer, records)
        self._saved_step = progress.step
        self._save_if_best()
        self.run.write_result(state.result)
        return True

    def conclude(self, stop: Stop | None) -> None:
        run, plan = self.run, self.plan
        self._bar.close()
        status: Status = stop.status if stop else "finished"
        if status == "interrupted":
            return self._abandon(status, "Interrupted.")
        if self._saved_step:
            run.write_result(self.state.result)  # the model reads it
        model = Model(run, plan.settings, plan.device) if self._saved_step else None
        scored = calibrate(model, plan.dataset) if model else {}
        scores = {split: each.scores for split, each in scored.items()}
        if status != "diverged":
            evidence = self._evidence()
            findings = diagnose(evidence)
            if model:
                findings = review(Outcome(run, model, plan.dataset, scored, evidence), findings)
            self._announce(findings)
        if model and scored:
            write_predictions(run.predictions_file, model.predicted(plan.dataset, scored))
        self.state.end(
            status, stop.reason if stop else None, scores, model.calibration if model else None
        )
        self._logs.write_closing(self.state.progress.step, flatten(plan.settings), scores)
        self._sync_logs()
        run.write_result(result := self.state.result)
        self._concluded = True
        for line, style in describe.outcome_lines(result):
            self._say(line, style)
        if not self.prefix:
            for line in describe.audit_lines(run, plan.settings):
                self._say(line)
            self._say(f"Run folder: {shown(run.path)} (open report.html)")
            self._say(f"TensorBoard: {command('tensorboard', '--logdir', run.tensorboard)}")
        try:
            from cnn_lab.report.run_page import run_page

            write_text(run.report_file, run_page(run, model, plan.dataset, scored))
        except Exception as error:  # a page is never worth a run
            self._say(f"The report could not be drawn: {error!r}", "yellow")

    def _introduce(self) -> None:
        plan, steps = self.plan, self.state.steps
        network, environment = self.state.classifier.network, plan.environment
        for line, style in describe.opening_lines(plan.settings, plan.dataset, network):
            self._say(line, style)
        start = f"Training {counted(steps.stop, 'step')}"
        if steps.start:
            start = f"Resuming at step {steps.start:,} of {steps.stop:,}"
        self._say(
            f"{start} in {environment.precision} on {environment.hardware}, "
            f"threads: {environment.threads}"
        )

    def _save_if_best(self) -> None:
        if self.state.is_best:
            checkpoints.save(self.run.best_checkpoint, self.state.classifier, self.state.progress)

    def _abandon(self, status: Status, reason: str) -> None:
        self.state.end(status, reason, scores={}, calibration=None)
        self._reserve.unlink(missing_ok=True)
        with suppress(OSError):  # before printing, which may go to the same full disk
            self.run.write_result(self.state.result)
        if self._saved_step:
            reason += f" The checkpoint of step {self._saved_step:,} is whole."
        self._say(reason, "yellow")
        if not self.prefix:  # a sweep prints its own
            self._say(f"Continue with: {self.run.command('resume', self.plan.settings)}")

    def _say(self, line: str, style: str | None = None) -> None:
        console.print(self.prefix + line, style=style)
        self._append_to_log(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n")

    def _append_to_log(self, text: str) -> None:
        file = self.run.log_file
        with suppress(OSError), file.open("a", encoding="utf-8", errors="replace") as log:
            log.write(text)


def _cause(error: Exception, run: RunFolder) -> str:
    if not isinstance(error, OSError) or error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return f"{type(error).__name__}: {error} (the traceback is in train.log)."
    cause = f"{error.strerror}{f' for {error.filename}' if error.filename else ''}."
    cause += f" The run's disk has {in_bytes(shutil.disk_usage(run.path).free)} free"
    if run.last_checkpoint.exists():
        cause += f", and a checkpoint takes {in_bytes(run.last_checkpoint.stat().st_size)}"
    return f"{cause}."
