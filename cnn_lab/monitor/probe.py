"""Measure every block: its outputs on a fixed sample, its weights and its latest gradients."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from cnn_lab.data.features import Features
from cnn_lab.network import Network
from cnn_lab.network.layers import Block
from cnn_lab.runs.measurements import BlockMeasurement, Distribution, Measurement
from cnn_lab.settings.size import Size

PERCENTILES = np.array([0, 7, 16, 31, 50, 69, 84, 93, 100]) / 100
SAMPLED_VALUES = 8192  # a histogram of more looks the same
CHUNK_PIXELS = 2**16  # a few images at a time stay in the cache


@dataclass
class Snapshot:
    measurement: Measurement
    values: dict[str, np.ndarray] = field(default_factory=dict)
    """Sorted finite samples, under `<block>/activations` and the like."""
    first_outputs: dict[str, Tensor] = field(default_factory=dict)
    """Each block's output for the first image."""


def probe_size(size: Size) -> int:
    return 64 if size.pixels <= 64**2 else 32


def is_due(step: int) -> bool:
    """Often at first, when things go wrong; then seldom enough to cost about 1% of a run."""
    return step in (100, 250) or step % 500 == 0


def watching(
    modules: Iterable[tuple[str, nn.Module]], see: Callable[[str, Tensor], None]
) -> ExitStack:
    """A context in which `see` is given each module's name and output."""
    hooks = ExitStack()
    for name, module in modules:
        hook = module.register_forward_hook(lambda _, __, output, name=name: see(name, output))
        hooks.callback(hook.remove)
    return hooks


@torch.no_grad()
def measure(network: Network, images: Tensor | Features, step: int) -> Snapshot:
    """Given features, it measures the last of the frozen blocks by them, and skips the others."""
    snapshot = Snapshot(Measurement(step=step, blocks={}))
    inputs, start = images if isinstance(images, Features) else (images, 0)
    inputs, blocks = inputs.to(network.normalize.mean.device), network.leaves(start)
    chunks = inputs.split(max(1, CHUNK_PIXELS // network.image_size.pixels))
    samples: dict[str, list[Tensor]] = defaultdict(list)
    peaks: dict[str, list[Tensor]] = defaultdict(list)

    def record(name: str, output: Tensor) -> None:
        snapshot.first_outputs.setdefault(name, output[0])
        rows = output.movedim(1, -1).reshape(-1, output.shape[1])
        samples[name].append(_thin(rows, SAMPLED_VALUES // len(chunks)))
        peaks[name].append(rows.amax(0))

    with watching(blocks.items(), record) as afterwards:
        afterwards.callback(network.train, network.training)
        network.eval()  # leaves batch statistics and the random state as they are
        for chunk in chunks:
            network(chunk, start)
    if start and (last := network.part(0, start)[-1]).name in network.leaves():
        blocks = {last.name: last} | blocks
        for chunk in chunks:
            record(last.name, chunk)

    for name, block in blocks.items():
        outputs, peak = torch.cat(samples[name]), torch.stack(peaks[name]).amax(0)
        # A sample could miss the few values that overflowed; the peaks do not.
        found = {"activations": [outputs, peak[~peak.isfinite()]]} | _parameters(block)
        snapshot.measurement.blocks[name] = BlockMeasurement(
            sparsity=float((outputs == 0).float().mean()),
            dead=float((peak <= 0).float().mean()) if block.activation == "relu" else None,
            **{
                kind: _describe(tensors, f"{name}/{kind}", snapshot)
                for kind, tensors in found.items()
                if tensors
            },
        )
    return snapshot


def _parameters(block: Block) -> dict[str, list[Tensor]]:
    named = list(block.named_parameters())
    biases = [p for name, p in named if name.endswith("bias")]
    weights = [p for _, p in named if p.dim() > 1] or [
        p for n, p in named if not n.endswith("bias")
    ]
    trained = [p for p in weights if p.grad is not None] or biases
    gradients = [p.grad for p in trained if p.grad is not None]
    return {"weights": list(weights), "biases": list(biases), "gradients": gradients}


def _thin(tensor: Tensor, count: int) -> Tensor:
    """About `count` values, at a stride that visits every channel."""
    flat = tensor.reshape(-1)
    stride = max(1, len(flat) // max(1, count))
    while math.gcd(stride, len(flat)) > 1:
        stride += 1
    return flat[::stride].to(torch.float32, copy=True)


def _describe(tensors: list[Tensor], tag: str, snapshot: Snapshot) -> Distribution:
    total = sum(tensor.numel() for tensor in tensors)
    parts = [_thin(t, math.ceil(SAMPLED_VALUES * t.numel() / total)) for t in tensors]
    sample = torch.cat(parts).cpu().numpy().astype(np.float64)
    values = snapshot.values[tag] = np.sort(sample[np.isfinite(sample)])
    picked = values[(PERCENTILES * (len(values) - 1)).round().astype(int)] if len(values) else []
    return Distribution(
        rms=math.sqrt(np.square(values).mean()) if len(values) == len(sample) else None,
        percentiles=[float(f"{value:.4g}") for value in picked],
    )
