"""Time the real command on a GPU: a step beside stock Lightning, and a whole run beside airbench.

python benchmarks/gpu.py [steps] [airbench] [--cifar FOLDER] [--compile] [--repeats N]

Without a GPU it runs on the CPU and on fewer images, which only shows that it works.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from measuring import CNN_LAB, measure
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from training import save_data

from cnn_lab.runs.folder import RunFolder
from cnn_lab.system.hardware import available_cores, cpu_name

HERE = Path(__file__).parent
HAS_GPU = torch.cuda.is_available()


def write_noise(folder):
    """CIFAR-10's files, filled with noise. A step takes as long on it, and learns nothing."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        records = random.integers(256, size=(10_000 if HAS_GPU else 50, 3073), dtype=np.uint8)
        records[:, 0] %= 10
        records.tofile(folder / f"{name}.bin")
    return folder


def run_cnn_lab(words, scratch):
    run = RunFolder(tempfile.mkdtemp(dir=scratch))
    return run, measure(*CNN_LAB, *words, f"hydra.run.dir={run.path}").seconds


def run_peer(script, *words):
    measured = measure(sys.executable, HERE / script, *words)
    return json.loads(measured.output.splitlines()[-1]), measured.seconds


def step_seconds(run):
    """The median between logged steps, at each of which the host has waited for the GPU."""
    (file,) = run.tensorboard.iterdir()
    events = LegacyEventFileLoader(str(file)).Load()
    logged = [e for e in events if any(value.tag == "train/loss" for value in e.summary.value)]
    return statistics.median(
        (after.wall_time - before.wall_time) / (after.step - before.step)
        for before, after in itertools.pairwise(logged)
    )


def time_steps(cifar, scratch):
    demo = ["data=demo", f"data.images={4400 if HAS_GPU else 220}"]
    length = ["trainer.max_steps=600"]
    if not HAS_GPU:
        length = ["trainer.max_steps=3", "trainer.log_every_n_steps=1"]
    print("| Network | Tool | ms a step | × stock |\n|---|---|--:|--:|")
    for name, data in {"cifar10": [f"data.root={cifar}"], "photo128": demo}.items():
        words = [*data, f"model={name}", *length]
        save_data(words, file := scratch / "data.npz")
        stock = run_peer("peer_lightning.py", name, file, "auto")[0]["step"]
        found = {"Stock Lightning": stock}
        for tool, graph in ("cnn-lab, eager", False), ("cnn-lab, graph", True):
            run, _ = run_cnn_lab([*words, f"trainer.cuda_graph={graph}"], scratch)
            found[tool] = step_seconds(run)
        for tool, step in found.items():
            print(f"| {name} | {tool} | {1000 * step:.2f} | {stock / step:.2f} |", flush=True)


def time_airbench(cifar, scratch, modes, repeats):
    print("| Tool | Whole process, s | Training and scoring, s | Test accuracy |")
    print("|---|--:|--:|--:|")
    row = "| {} | {:.1f} | {:.1f} | {:.2f}% |".format
    for seed in range(repeats):
        words = ["experiment=cifar10_94", f"data.root={cifar}", f"seed={seed}"]
        run, seconds = run_cnn_lab([*words, "trainer.cuda_graph=true"], scratch)
        print(row("cnn-lab", seconds, run.result.seconds, run.result.test["accuracy"]), flush=True)
        for mode in modes:
            found, seconds = run_peer("peer_airbench.py", cifar, mode)
            print(
                row(f"airbench, {mode}", seconds, found["seconds"], found["accuracy"]), flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["steps", "airbench"])
    parser.add_argument("--cifar", type=Path, help="the folder of .bin files; noise without it")
    parser.add_argument("--compile", action="store_true", help="also time a compiled airbench")
    parser.add_argument("--repeats", type=int, default=1, help="of each whole run")
    arguments = parser.parse_args()
    card = torch.cuda.get_device_name() if HAS_GPU else "No GPU"
    print(f"{card}; {cpu_name()}, {available_cores()} cores; torch {torch.__version__}\n")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        cifar = arguments.cifar or write_noise(scratch / "cifar")
        if "steps" in arguments.parts:
            time_steps(cifar, scratch)
            print()
        if "airbench" in arguments.parts:
            modes = ["eager", "compile"] if arguments.compile else ["eager"]
            time_airbench(cifar, scratch, modes, arguments.repeats)


if __name__ == "__main__":
    main()
