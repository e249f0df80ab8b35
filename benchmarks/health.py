"""Calibrate the health verdict on sound and sabotaged runs, and try each suggested fix.

python benchmarks/health.py PHOTO_FOLDER [FILTER]
"""

import contextlib
import io
import shlex
import sys
import tempfile
from pathlib import Path

import cnn_lab
from cnn_lab.system import process

DATA = {
    "cifar10": "data=cifar10 trainer.max_steps=450",
    "cifar10, whole": "data=cifar10",
    "photos": "data=folder data.root={photos} trainer.max_epochs=10",
    "demo": "data=demo model=tiny trainer.max_epochs=8",
}
SIGMOIDS = (
    "model.blocks=[{type:conv,channels:8},{type:max_pool,kernel:4},"
    "{type:repeat,times:14,blocks:[{name:deep,type:dense,units:32,activation:sigmoid}]},{type:dense}]"
)
# Data, overrides, and for a sabotaged run the kind and block that should be found.
RUNS = [
    ("cifar10", "", None),
    ("cifar10", "optimizer=sgd optimizer.lr=0.1 optimizer.momentum=0", None),
    ("cifar10", "loss=sigmoid", None),
    ("cifar10", "optimizer.lr=0.003", None),
    ("cifar10", "model=tiny optimizer=muon augment=strong", None),
    ("photos", "model=tiny augment=strong", None),
    ("photos", "loss=weighted", None),
    ("photos", "model=tiny optimizer=sgd", None),
    ("demo", "", None),
    ("demo", "optimizer=adamw schedule=one_cycle augment=mixup", None),
    ("demo", "optimizer.lr=1e-4", None),
    ("demo", "data.multi_label=true loss=sigmoid", None),
    ("photos", "", ("overfitting", None)),
    ("cifar10, whole", "", ("overfitting", None)),
    ("cifar10", "optimizer.lr=0.1", ("dead_units", "local4")),
    ("cifar10", "model=tiny optimizer.weight_decay=1", ("vanishing_weights", "local3")),
    ("cifar10", "model=tiny optimizer=sgd optimizer.lr=1e8 trainer.precision=fp32",
     ("diverged", "conv2")),
    ("cifar10", SIGMOIDS, ("vanishing_gradients", "conv1")),
    ("photos", "model=tiny optimizer.lr=0.1", ("dead_units", "local3")),
    ("photos", "model=tiny optimizer=adamw optimizer.weight_decay=100",
     ("vanishing_weights", "conv1")),
    ("photos", "model=tiny optimizer.lr=1e-9", ("not_learning", None)),
    ("demo", "model.blocks.conv2.init.bias=-30", ("dead_units", "conv2")),
    ("demo", "model.blocks.conv2.init.std=1e38", ("diverged", "conv2")),
    ("demo", "optimizer=sgd model.blocks.conv1.init.std=1e-8 model.blocks.conv2.init.std=1e-8 "
     "model.blocks.local3.init.std=1e-8", ("vanishing_weights", "conv1")),
    ("demo", "optimizer=sgd optimizer.lr=1e-7", ("not_learning", None)),
]  # fmt: skip


def train(words):
    with contextlib.redirect_stdout(io.StringIO()):
        result = cnn_lab.train(*words, "health.stop=true").result
    return result, f"{result.val[result.metric]:.1f}%" if result.val else "none"


def main(photos, only=""):
    process.allow_tuning()
    wrong = 0
    for data, overrides, expected in RUNS:
        if only not in f"{data} {overrides}":
            continue
        words = [*shlex.split(DATA[data].format(photos=shlex.quote(photos))), *overrides.split()]
        result, score = train(words)
        found = {(finding.kind, finding.block): finding for finding in result.health.findings}
        line = f"{data} {overrides[:70]} | {score} | {result.health.verdict} | {list(found)}"
        if expected in found:
            mended, score = train([*words, *found[expected].fix.split()])
            line += f" | {found[expected].fix}: {score}, {mended.health.verdict}"
        right = expected in found if expected else result.health.verdict != "broken"
        wrong += not right
        print("ok   " if right else "WRONG", line, flush=True)
    return wrong


if __name__ == "__main__":
    arguments = [str(Path(sys.argv[1]).absolute()), *sys.argv[2:]]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        sys.exit(main(*arguments))
