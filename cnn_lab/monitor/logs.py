"""A run's append-only logs: metrics, block measurements, TensorBoard and any further loggers.

Events are written here and now, not on SummaryWriter's thread, so that a checkpoint can note their
exact length and a full disk raises where it can be reported.
"""

import bisect
import itertools
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from pytorch_lightning.loggers import Logger
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor

from cnn_lab.monitor import summaries
from cnn_lab.monitor.graph import block_graph
from cnn_lab.monitor.probe import Snapshot
from cnn_lab.network import Network
from cnn_lab.runs.checkpoints import Progress
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.result import Scores
from cnn_lab.runs.split import SplitName
from cnn_lab.system.storage import write_bytes
from cnn_lab.task import Task

EVENTS = "events.out.tfevents.cnn-lab"


class Logs:
    def __init__(
        self,
        run: RunFolder,
        task: Task,
        progress: Progress,
        logged: dict[str, bytes],
        loggers: Sequence[Logger],
    ) -> None:
        """Put the logs back as they were `logged` at a checkpoint, so that no step is repeated."""
        paths = (run.metrics_file, run.blocks_file)
        self.contents = {path.name: bytearray(logged.get(path.name, b"")) for path in paths}
        """Of the two logs that the run reads again."""
        for path in paths:
            write_bytes(path, logged.get(path.name, b""))
        self._earlier_events, events = _cut_events(run.tensorboard, progress.log_sizes)
        self._files = {path.name: path.open("ab") for path in (*paths, events)}
        self._metrics, self._blocks = self.contents
        self._events, self._first_step = self._files[events.name], progress.step
        self.loggers = loggers
        self.rows, self.measurements = run.read_metrics(), run.read_measurements()
        self._task, self._training_names = task, ["loss"] + ["accuracy"] * task.counts_accuracy
        training = [f"train/{name}" for name in self._training_names]
        validation = [f"val/{name}" for name in ("loss", *task.metrics)]
        if not self.contents[self._metrics]:
            header = ["step", "epoch", "learning_rate", *training, *validation]
            self._add_line(self._metrics, ",".join(header))
        first_line = self.contents[self._metrics].partition(b"\n")[0].decode("utf-8-sig")
        self._columns = first_line.strip().split(",")  # a resumed run keeps its own

    def _add_line(self, name: str, text: str) -> None:
        self.contents[name] += (line := text.encode() + b"\n")
        self._files[name].write(line)

    def write_opening(self, network: Network, images: Tensor) -> None:
        self._event(file_version="brain.Event:2")
        # This makes an open TensorBoard forget the steps that a kill has undone.
        start = self._first_step and self._first_step + 1
        self._event(step=start, session_log=SessionLog(status=SessionLog.START))
        if not any(self._earlier_events.values()):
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
        self._add_line(self._metrics, ",".join(str(row.get(key, "")) for key in self._columns))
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
        self._add_line(self._blocks, measurement.model_dump_json())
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
        return self._earlier_events | {name: file.tell() for name, file in self._files.items()}

    def close(self) -> None:
        for file in self._files.values():
            with suppress(OSError):  # a full disk has been reported already
                file.close()


def _cut_events(folder: Path, sizes: dict[str, int]) -> tuple[dict[str, int], Path]:
    """Cut the event files back to `sizes`. Gives their lengths, and the file to write next.

    An open TensorBoard never reads back in a file, but moves on to one whose name sorts later.
    """
    folder.mkdir(exist_ok=True)
    files = [*folder.glob(EVENTS), *folder.glob(f"{EVENTS}.{'[0-9]' * 4}")]
    kept = {file.name: min(sizes.get(file.name, 0), file.stat().st_size) for file in files}
    for name, size in kept.items():
        os.truncate(folder / name, size)
    names = (f"{EVENTS}.{number:04}" if number else EVENTS for number in itertools.count())
    return kept, folder / next(name for name in names if name > max(kept, default=""))
