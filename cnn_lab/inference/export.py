"""One ONNX file that takes resized uint8 images and gives probabilities."""

import io
import json
import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cnn_lab.data.images import BACKGROUND, PADDING
from cnn_lab.inference.model import Model
from cnn_lab.inference.views import mean_over_views
from cnn_lab.settings.size import Size
from cnn_lab.system.errors import import_extra
from cnn_lab.system.storage import atomic_write
from cnn_lab.system.text import shown

TOLERANCE = 1e-3  # of a probability


class ExportError(Exception):
    """The network cannot be expressed in ONNX, or not faithfully."""


class _Probabilities(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network = model.network  # the plain one: fast kernels cannot be traced
        self.tta, self.probabilities = model.settings.trainer.tta, model.probabilities

    def forward(self, images: Tensor) -> Tensor:
        return self.probabilities(mean_over_views(self.network, images.float(), self.tta))


def export(model: Model, path: Path) -> str:
    """Write `path` if onnxruntime agrees with the model, and give the lines to print."""
    content, difference = converted(model)
    return (
        f"{write(model, content, path)}\n"
        f"Checked with onnxruntime: it differs from torch by at most {difference:.1g}."
    )


def converted(model: Model) -> tuple[bytes, float]:
    """The ONNX file's content, and the largest difference of its probabilities from torch's."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    for module in ("onnxscript", "onnxruntime"):
        import_extra(module, "export")
    model.network.cpu()
    images = _check_images(model.size)
    try:
        content = _convert(model, torch.from_numpy(images[:2]))
        found = run(content, (images[:1], images[1:]))  # neither has the size that was traced
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ExportError(
            f"The network cannot be converted to ONNX: {cause}\n"
            "Modules and backbones must suit torch.export: no branch on a tensor's values."
        ) from error
    with torch.no_grad():
        expected = _Probabilities(model)(torch.from_numpy(images)).numpy()
    difference = float(np.abs(found - expected).max())
    if not difference <= TOLERANCE:
        raise ExportError(
            f"The ONNX model's probabilities differ from torch's by {difference:.2g}, "
            f"over the limit of {TOLERANCE}."
        )
    return content, difference


def run(content: bytes, batches: Iterable[np.ndarray]) -> np.ndarray:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return np.concatenate([session.run(None, {"images": batch})[0] for batch in batches])


def write(model: Model, content: bytes, path: Path) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(content)
    height, width = model.size
    return (
        f"Wrote {shown(path)} ({len(content) / 1e6:,.2f} MB): uint8 images "
        f"(batch, {height}, {width}, 3) in, probabilities (batch, {len(model.classes)}) out."
    )


def thresholds(model: Model) -> list[float] | None:
    """For multi-label data, the probability above which each label is given."""
    if not model.task.multi_label:
        return None
    logits = torch.zeros(len(model.classes)) if model.thresholds is None else model.thresholds
    return model.probabilities(logits[None])[0].tolist()


def class_weights(model: Model) -> list[float]:
    """The answer is the class whose probability, times its weight, is highest."""
    return model.loss.favour.tolist() if model.calibration else [1.0] * len(model.classes)


def _convert(model: Model, example: Tensor) -> bytes:
    with quiet():
        program = torch.onnx.export(
            _Probabilities(model).eval(),
            (example,),
            input_names=["images"],
            output_names=["probabilities"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(
        classes=json.dumps(model.classes),
        image_size=model.size.typed,
        height=str(model.size.height),
        width=str(model.size.width),
        resize=model.settings.data.resize,
        range=json.dumps(model.settings.data.range),
        bands=json.dumps(model.settings.data.bands),
        orientation="upright, by EXIF",
        padding=PADDING,
        interpolation="bilinear, antialiased",
        background=BACKGROUND,
        activation="softmax" if model.settings.loss.picks_one_class else "sigmoid",
        multi_label=json.dumps(model.task.multi_label),
        class_weights=json.dumps(class_weights(model)),
        thresholds=json.dumps(thresholds(model)),
        temperature=json.dumps(model.calibration and model.calibration.temperature),
        tta=model.settings.trainer.tta,
    )
    return program.model_proto.SerializeToString()


def _check_images(size: Size) -> np.ndarray:
    """Noise from coarse to fine, since fine noise alone all looks the same to a network."""
    random = np.random.default_rng(0)
    noise = (
        random.integers(0, 256, (n, n, 3), np.uint8) for n in (2, 3, 4, 6, 8, 12, 16, max(size))
    )
    return np.stack([np.asarray(Image.fromarray(each).resize(size.pillow)) for each in noise])


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter warns of its own internals, through many loggers, and prints graphs."""
    before, unseen = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(unseen),
            redirect_stderr(unseen),
        ):
            yield
    finally:
        logging.disable(before)
