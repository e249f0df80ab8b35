"""Time cnn-lab's real command beside TensorFlow and stock Lightning, on both founding networks.

python benchmarks/training.py --tensorflow PYTHON_WITH_TENSORFLOW [KEY=VALUE...]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import CNN_LAB, measure

import cnn_lab
from cnn_lab.data.sources import load_dataset
from cnn_lab.runs.folder import RunFolder
from cnn_lab.system.hardware import available_cores, cpu_name, native_bf16

HERE = Path(__file__).parent
CASES = {
    "cifar10": ["data=cifar10", "model=cifar10", "trainer.max_epochs=2"],
    "photo128": ["data=demo", "model=photo128", "trainer.max_epochs=10"],
}


def save_data(words, file):
    settings = cnn_lab.configure(*words)
    dataset = load_dataset(settings.data, settings.model.size)
    parts = {"images": dataset.pixels, "labels": dataset.labels}
    splits = {split: dataset.splits[split] for split in ("train", "val")}
    np.savez(file, **{f"{s}_{p}": parts[p][rows] for s, rows in splits.items() for p in parts})


def time_peer(*words):
    measured = measure(*words)
    return json.loads(measured.output.splitlines()[-1]) | {"memory": measured.megabytes}


def time_cnn_lab(words, folder):
    words = [*CNN_LAB, *words, "trainer.accelerator=cpu"]
    measure(
        *words, "trainer.max_epochs=null", "trainer.max_steps=1", f"hydra.run.dir={folder}-compile"
    )
    measured = measure(*words, f"hydra.run.dir={folder}")
    result = RunFolder(folder).result
    return {
        "step": 64 / result.images_per_second,
        "epoch": result.seconds / result.epochs,
        "memory": measured.megabytes,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensorflow", required=True)
    parser.add_argument("--no-lightning", action="store_true", help="skip the slowest peer")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    print(f"{cpu_name()}, {available_cores()} cores, native bf16: {native_bf16()}\n")
    print("| Network | Tool | ms a step | × TensorFlow | s an epoch | × TensorFlow | Peak MB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name, words in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch, "data.npz")
            save_data(words, data)
            peer = [arguments.tensorflow, HERE / "peer_tensorflow.py", name]
            precision = "fp32"  # emulated bf16 is never the faster
            if native_bf16():
                precision = min(
                    ("bf16", "fp32"), key=lambda each, peer=peer: time_peer(*peer, each)["step"]
                )
            tensorflow = time_peer(*peer, precision, data)
            tools = {
                f"TensorFlow, {precision}": tensorflow,
                "cnn-lab": time_cnn_lab(words + arguments.overrides, Path(scratch, "run")),
            }
            if not arguments.no_lightning:
                tools["Stock Lightning"] = time_peer(
                    sys.executable, HERE / "peer_lightning.py", name, data
                )
        for tool, found in tools.items():
            step, epoch = (tensorflow[part] / found[part] for part in ("step", "epoch"))
            print(
                f"| {name} | {tool} | {1000 * found['step']:.1f} | {step:.2f} | "
                f"{found['epoch']:.1f} | {epoch:.2f} | {found['memory']:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
