"""Time every command and the Python API, on a small and a large input, with peak memory.

python benchmarks/commands.py [FILTER]
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import CNN_LAB, measure
from PIL import Image

DEEP = (
    "model.blocks=[{type:conv,channels:16,stride:2},{type:repeat,times:49,blocks:[{type:residual,"
    "blocks:[{type:conv,channels:16,batch_norm:true},{type:dropout,rate:0.01}]}]},{type:global_pool},{type:dense}]"
)
SHALLOW = "model.blocks=[{type:conv,channels:12},{type:max_pool,kernel:4},{type:dense}]"
# Classes, images, their size, and the model.
INPUTS = {
    "small": (2, 50, 32, SHALLOW),
    "many": (1000, 50_000, 32, SHALLOW),
    "224px": (10, 2000, 224, SHALLOW),
    "deep": (10, 2000, 32, DEEP),
}


def draw(folder, classes, images, side):
    random = np.random.default_rng(0)
    patterns = random.integers(0, 200, (classes, 4, 4, 3))
    for number in range(images):
        label = number % classes
        pixels = (patterns[label] + random.integers(0, 56, (4, 4, 3))).astype(np.uint8)
        Path(folder, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((side, side)).save(f"{folder}/{label}/{number}.jpg")


def show(case, what, *words, status=0):
    measured = measure(*words, status=status)
    print(f"| {case} | {what} | {measured.seconds:.2f} | {measured.megabytes:.0f} |", flush=True)


def time_startup():
    measure(*CNN_LAB, "experiment=smoke")  # draws the demo data
    show("start", "import Lightning", sys.executable, "-c", "import pytorch_lightning")
    show("start", "--help", *CNN_LAB, "--help")
    show("start", "--cfg job", *CNN_LAB, "--cfg", "job")
    show("start", "a mistyped key", *CNN_LAB, "optimizer.rl=1", status=2)
    show("start", "smoke run", *CNN_LAB, "experiment=smoke")


def time_sweeps():
    for jobs in (2, 100):
        words = ["-m", "experiment=smoke", "trainer.max_steps=1", f"seed=range({jobs})"]
        show("sweep", f"{jobs} one-step jobs", *CNN_LAB, *words, f"hydra.sweep.dir=sweep{jobs}")
        search = [*words[:-1], "optimizer.lr=interval(1e-4,1e-2)", f"search.trials={jobs}"]
        show("sweep", f"{jobs} one-step trials", *CNN_LAB, *search)
        show("sweep", f"report of {jobs}", *CNN_LAB, "report", f"sweep{jobs}")


def time_input(name):
    classes, images, side, blocks = INPUTS[name]
    draw(name, classes, images, side)
    run = f"{name}-run"
    words = [
        "data=folder",
        f"data.root={name}",
        f"model.image_size={side}",
        blocks,
        "trainer.max_epochs=1",
    ]
    show(name, "describe, decoding", *CNN_LAB, "describe", *words)
    show(name, "describe", *CNN_LAB, "describe", *words)
    table = Path(f"{name}.csv")
    table.write_text("".join(f"{number},{number % classes}\n" for number in range(images)))
    from_table = ["data=csv", f"data.table={table}", "data.file_column=1"]
    show(name, "describe a table", *CNN_LAB, "describe", *words, *from_table)
    measure(*CNN_LAB, *words, "trainer.max_steps=1")  # compiles, once for each machine
    show(name, "train an epoch", *CNN_LAB, *words, f"hydra.run.dir={run}")
    show(name, "resume an epoch", *CNN_LAB, "resume", run, "trainer.max_epochs=2")
    show(name, "repeat an epoch", *CNN_LAB, "repeat", run, "trainer.max_epochs=1")
    sweep = ["-m", *words, "trainer.max_steps=1", "seed=range(6)"]
    show(name, "6 one-step jobs", *CNN_LAB, *sweep)
    show(name, "eval", *CNN_LAB, "eval", run)
    show(name, "predict one", *CNN_LAB, "predict", run, f"{name}/0/0.jpg")
    show(name, "predict all", *CNN_LAB, "predict", run, name)
    show(name, "export", *CNN_LAB, "export", run, f"{name}.onnx")
    show(name, "report", *CNN_LAB, "report", run)
    python = [sys.executable, "-c"]
    show(name, "cnn_lab.train", *python, f"import cnn_lab; cnn_lab.train(*{words!r})")
    show(name, ".predict", *python, f"import cnn_lab; cnn_lab.load({run!r}).predict([{name!r}])")


if __name__ == "__main__":
    only = sys.argv[1] if sys.argv[1:] else ""
    print("| Input | Command | Seconds | Peak MB |\n|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["CNN_LAB_HOME"] = str(Path(scratch, "home"))
        for name, timer in {"start": time_startup, "sweep": time_sweeps}.items():
            if only in name:
                timer()
        for name in INPUTS:
            if only in name:
                time_input(name)
