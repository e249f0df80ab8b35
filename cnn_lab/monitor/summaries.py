"""TensorBoard's event file.

It is written here and now, not on SummaryWriter's thread, so that a checkpoint can note its
exact length and a full disk raises where it can be reported.
"""

import io
import time
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from cnn_lab.monitor import pictures
from cnn_lab.monitor.graph import block_graph
from cnn_lab.monitor.probe import Snapshot
from cnn_lab.network import Network

BUCKETS = 30


class Summaries:
    def __init__(self, file: BinaryIO) -> None:
        self._records = RecordWriter(file)

    def _write(self, step: int = 0, **content: Any) -> None:
        self._records.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def begin(self, network: Network, images: Tensor, metric: str) -> None:
        self._write(file_version="brain.Event:2")
        self._write(graph_def=block_graph(network).SerializeToString())
        charts = {
            name: ["Multiline", [f"train/{name}", f"val/{name}"]] for name in ("loss", metric)
        }
        self._write(summary=summary.custom_scalars({"Training and validation": charts}))
        self._write(summary=Summary(value=[_image("input", pictures.input_sheet(images))]))

    def scalars(self, step: int, values: dict[str, float]) -> None:
        entries = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step, summary=Summary(value=entries))

    def blocks(self, snapshot: Snapshot, network: Network) -> None:
        entries = [
            _histogram(tag, values) for tag, values in snapshot.values.items() if len(values)
        ]
        for name, block in network.leaves().items():
            if kernels := pictures.kernel_sheet(block):
                features = pictures.feature_sheet(snapshot.first_outputs[name])
                entries += [
                    _image(f"{name}/kernels", kernels),
                    _image(f"{name}/feature_maps", features),
                ]
        self._write(snapshot.measurement.step, summary=Summary(value=entries))

    def hyper_parameters(self, settings: dict[str, Any], scores: dict[str, float]) -> None:
        cells = {k: v if isinstance(v, int | float | str) else str(v) for k, v in settings.items()}
        for part in summary.hparams(cells, scores):
            self._write(summary=part)


def _histogram(tag: str, values: np.ndarray) -> Summary.Value:
    # Edges of our own: NumPy refuses a range too narrow for its buckets.
    edges = np.linspace(values[0], values[-1], BUCKETS + 1)
    counts = np.diff(np.searchsorted(values, edges[1:], side="right"), prepend=0)
    moments = (len(values), values.sum(), np.square(values).sum())
    return summary.histogram_raw(
        tag, values[0], values[-1], *moments, edges[1:].tolist(), counts.tolist()
    ).value[0]


def _image(tag: str, picture: Image.Image) -> Summary.Value:
    png = io.BytesIO()
    picture.save(png, "PNG", compress_level=1)
    image = Summary.Image(
        height=picture.height,
        width=picture.width,
        colorspace=len(picture.getbands()),
        encoded_image_string=png.getvalue(),
    )
    return Summary.Value(tag=tag, image=image)
