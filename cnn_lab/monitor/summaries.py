"""TensorBoard's summaries."""

import io
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor
from torch.utils.tensorboard import summary

from cnn_lab.monitor import pictures
from cnn_lab.monitor.probe import Snapshot
from cnn_lab.network import Network

BUCKETS = 30


def opening(images: Tensor, metric: str) -> list[Summary]:
    charts = {name: ["Multiline", [f"train/{name}", f"val/{name}"]] for name in ("loss", metric)}
    layout = summary.custom_scalars({"Training and validation": charts})
    return [layout, Summary(value=[_image("input", pictures.input_sheet(images))])]


def scalars(values: dict[str, float]) -> Summary:
    return Summary(value=[Summary.Value(tag=tag, simple_value=v) for tag, v in values.items()])


def blocks(snapshot: Snapshot, network: Network) -> Summary:
    entries = [_histogram(tag, values) for tag, values in snapshot.values.items() if len(values)]
    for name, block in network.leaves().items():
        if name in snapshot.first_outputs and (kernels := pictures.kernel_sheet(block)):
            maps = pictures.feature_sheet(snapshot.first_outputs[name])
            entries += [_image(f"{name}/kernels", kernels), _image(f"{name}/feature_maps", maps)]
    return Summary(value=entries)


def hyper_parameters(settings: dict[str, Any], scores: dict[str, float]) -> list[Summary]:
    # A path need not be valid text, and protobuf's strings must be.
    cells = {
        key: value
        if isinstance(value, int | float)
        else str(value).encode(errors="replace").decode()
        for key, value in settings.items()
    }
    return list(summary.hparams(cells, scores))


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
