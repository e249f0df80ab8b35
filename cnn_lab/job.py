"""One run from end to end: check, claim a folder, train, score, report."""

import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cnn_lab import claims
from cnn_lab.console import command, counted, format_scores, progress_bar, shown
from cnn_lab.data.dataset import Dataset
from cnn_lab.data.module import ImageData
from cnn_lab.data.sources import load_dataset, load_shared
from cnn_lab.describe import classes_line, data_line, model_line
from cnn_lab.errors import UserError
from cnn_lab.inference.model import Model
from cnn_lab.monitor.loggers import logger_factory
from cnn_lab.ranks import is_writer
from cnn_lab.runs import Health, Result, Resume, RunFolder, SplitRow, Status
from cnn_lab.settings import Settings
from cnn_lab.settings.overrides import flatten
from cnn_lab.signals import HeldSignals, Interrupted
from cnn_lab.storage import write_text
from cnn_lab.training import checkpoints, cluster, machine
from cnn_lab.training.checkpoints import Progress
from cnn_lab.training.loop import check_trainable, fit
from cnn_lab.training.module import Classifier
from cnn_lab.training.recorder import Recorder
from cnn_lab.training.supervisor import Pruner, Stop, Supervisor


class Job:
    """Making one checks the data, the shapes and the memory, and writes nothing."""

    def __init__(
        self, settings: Settings, stored: RunFolder | None = None, in_sweep: bool = False
    ) -> None:
        """With `stored`, go on from that folder's split and last checkpoint."""
        self.settings = settings
        self.result = stored.result if stored and stored.started else Result()
        dataset = self._load_data(stored.read_split() if stored else None, in_sweep)
        self.data = ImageData(settings, dataset)
        self.loggers = [logger_factory(name, given) for name, given in settings.loggers.items()]
        self.progress = Progress()
        if stored and (stored.last_checkpoint.exists() or stored.best_checkpoint.exists()):
            self._restore(stored)
        else:
            self.classifier = Classifier.for_data(self.data)
            if settings.model.init_from:
                checkpoints.start_from(self.classifier, RunFolder(settings.model.init_from))
            self.result.classes, self.result.counts = dataset.classes, dataset.counts
            self.result.metric = "map" if dataset.multi_label else "accuracy"
            self.result.skipped = self.result.skipped or dataset.skipped
        check_trainable(self.classifier, self.data)

    def _load_data(self, recorded: list[SplitRow] | None, in_sweep: bool) -> Dataset:
        data, size = self.settings.data, self.settings.model.image_size
        if self.result.classes:
            return load_dataset(data, size, recorded, self.result.classes)
        dataset = (load_shared if in_sweep else load_dataset)(data, size)
        if recorded and recorded != dataset.split_rows():  # it changed after the sweep's check
            return replace(load_dataset(data, size, recorded), skipped=dataset.skipped)
        return dataset

    def _restore(self, run: RunFolder) -> None:
        dataset = self.data.dataset
        dataset.require_counts(self.result.counts)
        if not run.last_checkpoint.exists():
            raise UserError(
                f"{run.last_checkpoint} is missing, so the run cannot go on. Start a new one from "
                f"its best weights with model.init_from={shown(run.path)}."
            )
        checkpoint = checkpoints.read(run.last_checkpoint)
        self.classifier = Classifier(self.settings, dataset.classes, dataset.multi_label)
        checkpoints.load_weights(self.classifier, checkpoint["state_dict"], run)
        self.classifier.optimizer_state = checkpoint["optimizer_states"][0]["state"]
        self.progress = Progress.model_validate(checkpoint["progress"])

    def settle(self, cores: int | None = None) -> "Job":
        """Check the devices, and choose the precision and threads."""
        cluster.check(self.settings.trainer)
        self.environment = machine.settle(self.settings.trainer, self.result.environment, cores)
        self.classifier.bf16 = self.environment.precision == "bf16"
        return self

    def start(self, folder: Path | None) -> RunFolder | None:
        """Train in a new folder. Under torchrun, all but the first process give None."""
        if not is_writer():
            self.follow()
            return None
        with claims.claim(folder) as path:
            run = RunFolder(path)
            self.train(run)
        return run

    def follow(self) -> None:
        """Train as one of the processes that write nothing."""
        signals = HeldSignals()
        with machine.configured(self.environment.threads), signals.holding():
            fit(Supervisor(self.classifier, self.data, self.progress, signals))
        signals.deliver()

    def train(
        self,
        run: RunFolder,
        overrides: Sequence[str] = (),
        pruner: Pruner | None = None,
        prefix: str = "",
    ) -> None:
        """Train in `run`, which the caller has locked. A `prefix` marks a sweep's lines."""
        if not is_writer():
            return self.follow()
        result, signals = self.result, HeldSignals()
        loggers = [make(run.path) for make in self.loggers]
        if run.started:
            result.resumes.append(Resume(step=self.progress.step, overrides=list(overrides)))
        result.status, result.reason, result.val, result.test = "running", None, None, None
        result.environment, result.health = self.environment, Health()
        if not run.split_file.exists():
            run.write_split(self.data.dataset.split_rows())
        run.write_result(result)  # first, or a kill could leave new settings marked as finished
        run.write_settings(self.settings)
        for partial in run.path.glob("**/.*.partial"):  # left by a kill
            partial.unlink()
        recorder = Recorder(run, result, self.classifier, self.data, self.progress, loggers, prefix)
        try:
            with machine.configured(self.environment.threads):
                self._introduce(recorder)
                recorder.save_if_best()
                with (
                    signals.holding(),
                    cluster.processes(self.settings.trainer, run.path),
                    progress_bar("Training", self.data.total_steps, self.progress.step) as advance,
                ):
                    parts = self.classifier, self.data, self.progress, signals
                    stop = fit(Supervisor(*parts, recorder, pruner, advance))
                if signals.received and (not stop or stop.status == "interrupted"):
                    self._abandon(recorder, "interrupted", "Interrupted.")
                else:
                    self._conclude(recorder, stop)
        except (Interrupted, KeyboardInterrupt):
            self._abandon(recorder, "interrupted", "Interrupted.")
            raise
        except OSError as error:
            self._abandon(recorder, "failed", f"Cannot write to {run.path}: {error}.")
        except Exception as error:
            with suppress(OSError), run.log_file.open("a", encoding="utf-8") as log:
                log.write(traceback.format_exc())
            reason = f"{type(error).__name__}: {error} (the traceback is in train.log)."
            self._abandon(recorder, "failed", reason)
        finally:
            recorder.journal.close("success" if result.status == "finished" else "failed")
        signals.deliver()

    def _introduce(self, recorder: Recorder) -> None:
        dataset, environment = self.data.dataset, self.environment
        recorder.say(data_line(self.settings, dataset))
        recorder.say(classes_line(dataset))
        if dataset.skipped:
            count, first = len(dataset.skipped), dataset.skipped[0]
            recorder.say(
                f"Skipped {count:,} unreadable, listed in result.json, such as {first.path}: "
                f"{first.reason}",
                "yellow",
            )
        for note in dataset.notes:
            recorder.say(note)
        recorder.say(model_line(self.classifier.network))
        start = f"Resuming at step {self.progress.step:,} of" if self.progress.step else "Training"
        recorder.say(
            f"{start} {counted(self.data.total_steps, 'step')} in {environment.precision} on "
            f"{environment.hardware}, threads: {environment.threads}"
        )

    def _abandon(self, recorder: Recorder, status: Status, reason: str) -> None:
        self.result.status, self.result.reason = status, reason
        if recorder.saved_step:
            reason += f" The checkpoint of step {recorder.saved_step:,} is whole."
        recorder.say(reason, "yellow")
        if not recorder.prefix:  # a sweep prints its own
            recorder.say(f"Continue with: {recorder.run.command('resume', self.settings)}")
        with suppress(OSError):  # the disk may be full
            recorder.write_result()

    def _conclude(self, recorder: Recorder, stop: Stop | None) -> None:
        run, result, dataset = recorder.run, self.result, self.data.dataset
        if not stop or stop.status != "diverged":
            recorder.judge()
        model, scored = None, {}
        if recorder.saved_step:
            model = Model(run, self.settings, machine.accelerator(self.settings.trainer))
            scored = model.evaluate(dataset)
        for split, (scores, _) in scored.items():
            setattr(result, split, scores)
        result.status, result.reason = (stop.status, stop.reason) if stop else ("finished", None)
        final = {
            f"final/{split}_{name}": value
            for split, (scores, _) in scored.items()
            for name, value in scores.items()
            if value is not None
        }
        recorder.journal.end(self.progress.step, flatten(self.settings), final)
        recorder.write_result()
        self._sum_up(recorder)
        try:
            from cnn_lab.report.run_page import run_page

            write_text(run.report_file, run_page(run, model, dataset, scored))
        except Exception as error:  # a page is never worth a run
            recorder.say(f"The report could not be drawn: {error!r}", "yellow")

    def _sum_up(self, recorder: Recorder) -> None:
        run, result = recorder.run, self.result
        best = f" Best epoch: {result.best_epoch}." if result.best_epoch else ""
        recorder.say(
            f"{result.status.capitalize()} after {counted(result.steps, 'step')}, "
            f"{result.seconds:.0f} s ({result.images_per_second:,.0f} images/s).{best}"
            + (f" {result.reason}" if result.reason else ""),
            "bold",
        )
        for name, scores in (("Validation", result.val), ("Test", result.test)):
            if scores:
                recorder.say(f"{name}: {format_scores(scores)}", "bold")
        recorder.say(f"Health: {result.health.verdict}")
        for finding in result.health.findings:
            recorder.say(f"  {finding.sentence}")
        if not recorder.prefix:
            recorder.say(f"Run folder: {shown(run.path)} (open report.html)")
            recorder.say(f"TensorBoard: {command('tensorboard', '--logdir', run.tensorboard)}")
