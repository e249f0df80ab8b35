"""`export --int8`: a quantised ONNX model, written only if it scores nearly as the original."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cnn_lab.data.dataset import Dataset
from cnn_lab.inference import export
from cnn_lab.inference.model import Model
from cnn_lab.system.errors import UserError
from cnn_lab.system.text import counted

MOST_IMAGES = 2000
MOST_LOST = 1.0  # points, beyond what chance explains


def export_int8(model: Model, dataset: Dataset, path: Path) -> str:
    """Gives the lines to print."""
    rows, head = _rows_to_score(model, dataset)
    content = scored = _quantised(export.converted(model)[0])
    if head:
        with _with_head(model, head):
            scored = _quantised(export.converted(model)[0])
    logits = model.logits_of(dataset, rows, bool(head), model.settings.trainer.tta)
    limits = np.array(export.thresholds(model) or 0)
    original = model.probabilities(logits).numpy()
    small = export.run(scored, (dataset.pixels[batch] for batch in model.batches(rows)))
    original, small = (each * export.class_weights(model) for each in (original, small))

    task, labels = model.task, dataset.labels[rows]
    before, after = (task.score(p, labels, p - limits)[task.metric] for p in (original, small))
    differ = task.decide(original - limits) != task.decide(small - limits)
    changed = int(differ.reshape(len(rows), -1).any(1).sum())
    scores = (
        f"On {counted(len(rows), 'image')}, {task.metric} is {before:.2f}% for the "
        f"original and {after:.2f}% for int8. Answers that differ: {changed:,}."
    )
    # Each changed answer falls either way by chance, so that much of a loss proves nothing.
    if not before - after <= MOST_LOST + 100 * math.sqrt(changed) / len(rows):
        raise export.ExportError(f"{scores}\nThat loses too much. Export without --int8.")
    return f"{export.write(model, content, path)}\n{scores}"


def _rows_to_score(
    model: Model, dataset: Dataset
) -> tuple[np.ndarray, dict[str, torch.Tensor] | None]:
    """If the final head trained on these rows, also a head that did not."""
    rows, head = np.concatenate([dataset.splits["val"], dataset.splits["test"]]), None
    if not len(rows) and dataset.out_of_fold and model.folds:
        rows, head = dataset.splits["train"], model.folds.heads[0]
        rows = rows[[model.folds.fold_of.get(key) == 0 for key in dataset.keys[rows].tolist()]]
    if not len(rows):
        raise UserError("--int8 needs held-out images to score. Add data=folder data.root=DIR.")
    return np.sort(np.random.default_rng(0).permutation(rows)[:MOST_IMAGES]), head


@contextmanager
def _with_head(model: Model, head: dict[str, torch.Tensor]) -> Iterator[None]:
    final = {key: model.network.state_dict()[key].clone() for key in head}
    model.network.load_state_dict(head, strict=False)
    try:
        yield
    finally:
        model.network.load_state_dict(final, strict=False)


def _quantised(content: bytes) -> bytes:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    original = onnx.load_from_string(content)
    del original.graph.value_info[:]  # the quantiser transposes weights, and trips on their shapes
    with tempfile.TemporaryDirectory() as folder, export.quiet():
        file = Path(folder, "int8.onnx")
        quantize_dynamic(original, file, ["MatMul"], per_channel=True)
        quantised = onnx.load(file)
    _store_convolutions_in_bytes(quantised.graph)
    return quantised.SerializeToString()


def _store_convolutions_in_bytes(graph: Any) -> None:
    """They still compute in floats: onnxruntime's integer convolution is slower, and less exact."""
    from onnx import helper, numpy_helper

    names = {node.input[1] for node in graph.node if node.op_type == "Conv"}
    for tensor in [each for each in graph.initializer if each.name in names]:
        weights, name = numpy_helper.to_array(tensor), tensor.name
        scales = np.abs(weights).max((*range(1, weights.ndim),), keepdims=True).clip(1e-20) / 127
        levels = np.rint(weights / scales).astype(np.int8)
        tensor.CopyFrom(numpy_helper.from_array(levels, f"{name}_levels"))
        graph.initializer.append(numpy_helper.from_array(scales, f"{name}_scales"))
        # A runtime folds these two when it loads the file, which DequantizeLinear would forbid.
        floats = helper.make_node("Cast", [f"{name}_levels"], [f"{name}_floats"], to=1)
        graph.node.insert(0, helper.make_node("Mul", [f"{name}_floats", f"{name}_scales"], [name]))
        graph.node.insert(0, floats)
