"""What the writing process does as a run goes: log, measure, judge, print and save."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from pytorch_lightning.loggers import Logger
from torch import Tensor

from cnn_lab.console import console, format_scores
from cnn_lab.data.module import ImageData
from cnn_lab.monitor import probe
from cnn_lab.monitor.health import Evidence, baselines, diagnose
from cnn_lab.monitor.journal import Journal
from cnn_lab.runs import Result, RunFolder
from cnn_lab.training import checkpoints
from cnn_lab.training.checkpoints import Progress
from cnn_lab.training.module import Classifier


class Recorder:
    def __init__(
        self,
        run: RunFolder,
        result: Result,
        classifier: Classifier,
        data: ImageData,
        progress: Progress,
        loggers: Sequence[Logger],
        prefix: str = "",
    ) -> None:
        self.run, self.result, self.progress = run, result, progress
        self.classifier, self.data, self.prefix = classifier, data, prefix
        self.journal = Journal(run, classifier.multi_label, progress.log_sizes, loggers)
        self.saved_step = progress.step
        self._images = data.sample(probe.probe_size(classifier.network.image_size))
        self._started = time.perf_counter() - progress.seconds
        self._announced: set[tuple[str, str | None]] = set()
        self.journal.begin(classifier.network, self._images, classifier.metric)

    def say(self, line: str, style: str | None = None) -> None:
        console.print(self.prefix + line, style=style)
        with (
            suppress(OSError),
            self.run.log_file.open("a", encoding="utf-8", errors="replace") as log,
        ):
            log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n")

    def log(self, sums: list[float], validation: dict[str, float]) -> None:
        loss, correct, images = sums
        step = self.progress.step
        values = {
            "learning_rate": self.classifier.learning_rate(step - 1),
            "train/loss": loss / images,
        }
        if not self.classifier.multi_label:
            values["train/accuracy"] = 100 * correct / images
        values |= {f"val/{name}": value for name, value in validation.items()}
        self.journal.log_metrics(step, self.progress.epoch, values)

    def measure(self, images: Tensor | None = None) -> None:
        """Measure the blocks, once a step; with `images`, on the batch that went wrong."""
        step, earlier = self.progress.step, self.journal.measurements
        if images is not None or not earlier or earlier[-1].step != step:
            network = self.classifier.network
            sample = self._images.to(self.classifier.device) if images is None else images
            self.journal.log_blocks(probe.measure(network, sample, step), network)

    def judge(self, diverged: bool = False) -> None:
        """Update the verdict, and print a serious finding when it first appears."""
        evidence = Evidence(
            self.classifier.settings,
            baselines(self.data.dataset),
            self.data.dataset.counts,
            self.journal.rows,
            self.journal.measurements,
        )
        self.result.health = diagnose(evidence, diverged)
        for finding in self.result.health.findings:
            if finding.serious and (finding.kind, finding.block) not in self._announced:
                self._announced.add((finding.kind, finding.block))
                self.say(f"Step {self.progress.step}: {finding.sentence}", "red")

    def epoch_line(self, validation: dict[str, float]) -> None:
        progress, rows = self.progress, self.journal.rows
        first = len(rows)
        while first and rows[first - 1]["epoch"] == progress.epoch:
            first -= 1
        start = (progress.epoch - 1) * self.data.steps_per_epoch
        steps = np.diff([row["step"] for row in rows[first:]], prepend=start)
        train = {
            name: float(np.average([row[f"train/{name}"] for row in rows[first:]], weights=steps))
            for name in ("loss", "accuracy")
            if f"train/{name}" in rows[-1]
        }
        epochs = math.ceil(self.data.total_steps / self.data.steps_per_epoch)
        parts = [f"Epoch {progress.epoch}/{epochs}", f"train {format_scores(train)}"]
        parts += [f"val {format_scores(validation)}"] if validation else []
        line = " | ".join([*parts, f"{time.perf_counter() - self._started:.0f} s"])
        self.say(line.replace("accuracy", "acc"))  # to fit 80 columns

    def save(self, optimizer: torch.optim.Optimizer) -> None:
        # Last before best: if a kill falls between them, a resumed run can write the best again.
        self.progress.log_sizes = self.journal.sync()
        self.progress.seconds = time.perf_counter() - self._started
        checkpoints.save(self.run.last_checkpoint, self.classifier, self.progress, optimizer)
        self.saved_step = self.progress.step
        self.save_if_best()
        self.write_result()

    def save_if_best(self) -> None:
        if self.progress.best and self.progress.best.step == self.progress.step:
            checkpoints.save(self.run.best_checkpoint, self.classifier, self.progress)

    def write_result(self) -> None:
        result, progress = self.result, self.progress
        result.steps, result.epochs = progress.step, progress.epoch
        result.best_epoch = progress.best.epoch if progress.best else None
        result.seconds = round(time.perf_counter() - self._started, 2)
        result.images_per_second = round(progress.images / (progress.training_seconds or 1), 1)
        self.run.write_result(result)
