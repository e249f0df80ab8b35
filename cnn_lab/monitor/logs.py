"""A run's append-only logs: metrics, block measurements, TensorBoard and any further loggers.

Events are written here and now, not on SummaryWriter's thread, so that a checkpoint can note their
exact length and a full disk raises where it can be reported.
"""

import bisect
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from pytorch_lightning.loggers import Logger
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor

from cnn_lab.monitor import summaries
from cnn_lab.monitor.graph import block_graph
from cnn_lab.monitor.probe import Snapshot
from cnn_lab.network import Network
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.result import Scores
from cnn_lab.runs.split import SplitName
from cnn_lab.task import Task


class Logs:
    def __init__(
        self, run: RunFolder, task: Task, sizes: dict[str, int], loggers: Sequence[Logger]
    ) -> None:
        """Open the logs cut back to a checkpoint's `sizes`, so that no step is logged twice."""
        run.tensorboard.mkdir(exist_ok=True)
        paths = (run.metrics_file, run.blocks_file, run.tensorboard / "events.out.tfevents.cnn-lab")
        self._files = {path.name: path.open("ab") for path in paths}
        for name, file in self._files.items():
            file.truncate(min(sizes.get(name, 0), file.tell()))
            file.seek(0, os.SEEK_END)
        self._metrics, self._blocks, self._events = self._files.values()
        self.loggers = loggers
        self.rows, self.measurements = run.read_metrics(), run.read_measurements()
        self._task, self._training_names = task, ["loss"] + ["accuracy"] * task.counts_accuracy
        training = [f"train/{name}" for name in self._training_names]
        validation = [f"val/{name}" for name in ("loss", *task.metrics)]
        if self._metrics.tell() == 0:
            header = ",".join(["step", "epoch", "learning_rate", *training, *validation])
            self._metrics.write(header.encode() + b"\n")
            self._metrics.flush()
        with run.metrics_file.open(encoding="utf-8") as table:
            self._columns = table.readline().strip().split(",")  # a resumed run keeps its own

    def write_opening(self, network: Network, images: Tensor) -> None:
        if self._events.tell() == 0:
            self._event(file_version="brain.Event:2")
            self._event(graph_def=block_graph(network).SerializeToString())
            for summary in summaries.opening(images, self._task.metric):
                self._event(summary=summary)

    def _event(self, **content: Any) -> None:
        event = Event(wall_time=time.time(), **content)
        RecordWriter(self._events).write(event.SerializeToString())

    def log_metrics(
        self,
        step: int,
        epoch: int,
        rate: float,
        training: dict[str, float],
        validation: dict[str, float],
    ) -> None:
        values = {"learning_rate": rate}
        values |= {f"train/{name}": training[name] for name in self._training_names}
        values |= {f"val/{name}": value for name, value in validation.items()}
        row = {"step": step, "epoch": epoch} | {k: float(f"{v:.6g}") for k, v in values.items()}
        self.rows.append(row)
        self._metrics.write(
            ",".join(str(row.get(key, "")) for key in self._columns).encode() + b"\n"
        )
        self.log_scalars(step, values)

    def training_means(self, since: float) -> dict[str, float]:
        """The training scores, averaged over the steps after `since`."""
        rows = self.rows[bisect.bisect(self.rows, since, key=lambda row: row["step"]) :]
        steps = np.diff([row["step"] for row in rows], prepend=since)
        return {
            name: float(np.average([row[f"train/{name}"] for row in rows], weights=steps))
            for name in self._training_names
        }

    def log_blocks(self, snapshot: Snapshot, network: Network) -> None:
        measurement = snapshot.measurement
        self.measurements.append(measurement)
        self._blocks.write(measurement.model_dump_json().encode() + b"\n")
        self._event(step=measurement.step, summary=summaries.blocks(snapshot, network))
        sparsity = {
            f"{name}/sparsity": block.sparsity for name, block in measurement.blocks.items()
        }
        self.log_scalars(measurement.step, sparsity)

    def log_scalars(self, step: int, values: dict[str, float]) -> None:
        self._event(step=step, summary=summaries.scalars(values))
        for file in self._files.values():
            file.flush()
        for logger in self.loggers:
            logger.log_metrics(values, step)

    def write_closing(
        self, step: int, settings: dict[str, Any], final: dict[SplitName, Scores]
    ) -> None:
        scores = {
            f"final/{split}_{name}": value
            for split, each in final.items()
            for name, value in each.items()
            if isinstance(value, float)
        }
        for summary in summaries.hyper_parameters(settings, scores):
            self._event(summary=summary)
        for logger in self.loggers:
            logger.log_hyperparams(settings)
        self.log_scalars(step, scores)

    def sync(self) -> dict[str, int]:
        """Put the logs on the disk, and give their sizes for a checkpoint."""
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        return {name: file.tell() for name, file in self._files.items()}

    def close(self, status: str) -> None:
        for file in self._files.values():
            with suppress(OSError):  # a full disk has been reported already
                file.close()
        for logger in self.loggers:
            logger.finalize(status)
