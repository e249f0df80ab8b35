"""The run page's view of the network: each block over time, and pictures of a few."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cnn_lab.monitor.pictures import feature_sheet, kernel_sheet
from cnn_lab.monitor.probe import watching
from cnn_lab.network import Network
from cnn_lab.network.layers import Block
from cnn_lab.runs.measurements import BlockMeasurement, Measurement

KINDS = ("activations", "weights", "biases", "gradients")
MOST_MOMENTS = 12
MOST_PICTURED = 12
MOST_INSIDE = 4
LEAST_MAP = 3  # pixels a side
SPARK_WIDTH, SPARK_HEIGHT = 120, 40

Item = TypeVar("Item")


@dataclass
class Spark:
    shapes: list[str]
    caption: str


@dataclass
class BlockRow:
    name: str
    block: Block | None
    """None where the run has no model to open."""
    latest: BlockMeasurement
    sparks: list[Spark | None]
    """The sparsity, then each of `KINDS`."""


def block_rows(measurements: list[Measurement], network: Network | None) -> list[BlockRow]:
    moments, blocks = _spread(measurements, MOST_MOMENTS), network.leaves() if network else {}
    rows = []
    for name, latest in moments[-1].blocks.items() if moments else ():
        history = {moment.step: moment.blocks[name] for moment in moments if name in moment.blocks}
        zeros = np.array([[measured.sparsity for measured in history.values()]])
        sparsity = Spark(spark(list(history), zeros, 0, 1), f"{latest.sparsity:.0%} zeros")
        fans = [_fan(history, kind) for kind in KINDS]
        rows.append(BlockRow(name, blocks.get(name), latest, [sparsity, *fans]))
    return rows


def _fan(history: dict[int, BlockMeasurement], kind: str) -> Spark | None:
    found = {step: getattr(measured, kind) for step, measured in history.items()}
    if not any(found.values()):
        return None
    rms = [each.rms for each in found.values() if each][-1]
    caption = "not finite" if rms is None else f"rms {rms:.2g}"
    # Without the extremes, which would squeeze the rest into a line.
    inner = {step: each.percentiles[1:-1] for step, each in found.items() if each}
    if not (inner := {step: values for step, values in inner.items() if values}):
        return Spark([], caption)
    values = np.array(list(inner.values())).T
    return Spark(spark(list(inner), values, min(0, values.min()), max(0, values.max())), caption)


def spark(steps: list[int], values: np.ndarray, low: float, high: float) -> list[str]:
    """SVG points for a chart with no axes: rows of percentiles give nested bands, then a median."""
    if len(steps) == 1:
        steps, values = [0, 1], values.repeat(2, 1)
    x = np.interp(steps, (steps[0], steps[-1]), (0, SPARK_WIDTH))
    heights = np.interp(values, (low, high if high > low else low + 1), (SPARK_HEIGHT - 2, 2))
    lines = [[f"{a:.0f},{b:.0f}" for a, b in zip(x, y, strict=True)] for y in heights]
    middle = len(lines) // 2
    bands = [lines[i] + lines[-1 - i][::-1] for i in range(middle)]
    return [" ".join(points) for points in (*bands, lines[middle])]


def kernels(network: Network) -> dict[str, Image.Image]:
    sheets = {name: kernel_sheet(block) for name, block in _pictured(network).items()}
    return {name: sheet for name, sheet in sheets.items() if sheet}


@torch.no_grad()
def feature_maps(network: Network, image: Tensor) -> dict[str, Image.Image]:
    blocks, outputs = _pictured(network), {}

    def keep(name: str, output: Tensor) -> None:
        if name in blocks or min(output.shape[2:]) >= LEAST_MAP:
            outputs[name] = output[0, : 16 if output.dim() == 4 else None].clone()

    # A backbone's own output is flat, so look inside too.
    inside = [
        (inner, module)
        for name, block in blocks.items()
        if block.kind == "pretrained"
        for inner, module in block.get_submodule("module").named_modules(prefix=name)
        if isinstance(module, nn.Conv2d)
    ]
    with watching([*inside, *blocks.items()], keep):
        network(image[None])
    shown = {*blocks, *_spread([name for name in outputs if name not in blocks], MOST_INSIDE)}
    return {name: feature_sheet(output) for name, output in outputs.items() if name in shown}


def _pictured(network: Network) -> dict[str, Block]:
    weighted = [
        (name, block)
        for name, block in network.leaves().items()
        if any(p.dim() > 1 for p in block.parameters())
    ]
    return dict(_spread(weighted, MOST_PICTURED))


def _spread(items: list[Item], most: int) -> list[Item]:
    """At most so many, evenly spaced from the first to the last."""
    return [items[round(i)] for i in np.linspace(0, len(items) - 1, min(most, len(items)))]
