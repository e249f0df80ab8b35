"""Time a spread of networks with the fast path off and on.

    python benchmarks/fast_path.py [bf16|fp32] [PART OF A NAME...]

A step is forward, backward and Adam on a batch of bytes, without Lightning or an input pipeline.
Scoring is forward alone, in fp32. Off and on take turns, and each figure is a median.
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

from cnn_lab.system import process

process.allow_tuning()  # as the command does, before torch is imported
# ruff: noqa: E402

import torch
import torch.nn.functional as F
import yaml

from cnn_lab.fast.accelerate import accelerate
from cnn_lab.network import Network
from cnn_lab.settings.model import ModelSettings, named
from cnn_lab.settings.training import Adam
from cnn_lab.system.hardware import available_cores, cpu_name, native_bf16
from cnn_lab.training.optimizers import build_optimizer

POOL, GLOBAL, LOGITS = {"type": "max_pool"}, {"type": "global_pool"}, {"type": "dense"}


def shipped(name, *widths):
    model = yaml.safe_load((Path(__file__).parents[1] / f"conf/model/{name}.yaml").read_text())
    edits = {f"conv{number}": {"channels": width} for number, width in enumerate(widths, 1)}
    return named(model | {"edits": edits})


def conv(channels, kernel=3, **more):
    return {"type": "conv", "channels": channels, "kernel": kernel, **more}


def stack(side, stages):
    blocks = [block for stage in stages for block in stage]
    return {"image_size": side, "blocks": [*blocks, GLOBAL, LOGITS]}


normed = partial(conv, batch_norm=True)
NETWORKS = [  # name, model, batch
    ("cifar10", shipped("cifar10"), 64),
    ("photo128", shipped("photo128"), 64),
    ("airbench", shipped("airbench"), 500),
    ("airbench 32/96/128", shipped("airbench", 32, 32, 96, 96, 128, 128), 250),
    ("resnet9", shipped("resnet9"), 64),
    ("cifar10", shipped("cifar10"), 1),
    ("cifar10", shipped("cifar10"), 8),
    ("resnet9", shipped("resnet9"), 4),
    ("cifar10, 20/50 wide", shipped("cifar10", 20, 50), 256),
    ("6 convs, 3×3, 64 px", stack(64, ([conv(w), conv(w), POOL] for w in (32, 64, 128))), 32),
    ("3 convs, 7×7, 50 px", stack(50, ([conv(w, 7), POOL] for w in (13, 27, 45))), 32),
    ("4 convs, 224 px", stack(224, ([normed(w), POOL] for w in (8, 16, 32, 64))), 8),
    ("12 convs, 16 wide", stack(32, [[normed(16)] * 12]), 64),
    ("stride 2, 96 px", stack(96, ([normed(w, stride=2)] for w in (32, 64, 128, 256))), 32),
    (
        "depthwise, 64 px",
        stack(64, ([normed(w, 1), normed(w, groups="depthwise"), POOL] for w in (32, 64, 128))),
        32,
    ),
]


def milliseconds(*functions, seconds=0.5):
    times = [[] for _ in functions]
    while len(times[0]) < 4 or sum(times[0][1:]) < seconds:
        for function, taken in zip(functions, times, strict=True):
            start = time.perf_counter()
            function()
            taken.append(time.perf_counter() - start)
    return [1000 * statistics.median(taken[1:]) for taken in times]


def compare(model, batch, bf16):
    network = Network(ModelSettings.model_validate(model), classes=10)
    images = torch.randint(256, (batch, *network.image_size.shape), dtype=torch.uint8)
    labels = torch.randint(10, (batch,))
    network.initialise(images)
    fast = accelerate(network)
    adam = build_optimizer(Adam(lr=1e-4), network, fast)

    def step(forward):
        adam.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = F.cross_entropy(forward(images), labels)
        loss.backward()
        adam.step()

    paths = network, fast.forward
    off, on = milliseconds(*(partial(step, path) for path in paths))
    network.eval()
    with torch.inference_mode():
        slow, quick = milliseconds(*(partial(path, images) for path in paths), seconds=0.1)
    return f"{off:.1f} | {on:.1f} | {off / on:.1f}× | {slow / quick:.1f}×"


def main(precision=None, *parts):
    with process.importing_torch():
        torch.set_num_threads(available_cores())
    precision = precision or ("bf16" if native_bf16() else "fp32")
    print(f"{cpu_name()}, {available_cores()} cores, {precision}, torch {torch.__version__}\n")
    print("| Network | Batch | Off, ms | On, ms | Step | Scoring |\n|---|--:|--:|--:|--:|--:|")
    for name, model, batch in NETWORKS:
        if not parts or any(part in name for part in parts):
            print(
                f"| {name} | {batch} | {compare(model, batch, precision == 'bf16')} |", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
