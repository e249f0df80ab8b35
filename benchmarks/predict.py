"""Time `predict` against a stock PyTorch DataLoader loop with the same weights.

    python benchmarks/predict.py FOLDER

FOLDER holds a folder of photos per class; about 3,000 give steady figures. The script trains
`photo128` on them for a few steps, then starts each contender in a new process. `stock` is the
network in `torch.nn` layers; `declared` is the same loop around cnn-lab's own plain modules.
"""

import argparse
import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

SIDE = 128
CONTENDERS = ("stock", "declared", "predict")


class Photos(Dataset):
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(self.files[index]).convert("RGB")
        return np.array(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


class Photo128(nn.Module):
    def __init__(self, classes):
        super().__init__()
        norm, pool = nn.LocalResponseNorm(9, alpha=0.001), nn.MaxPool2d(2)
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), pool, norm),
            *(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), norm, pool),
        )
        self.head = nn.Sequential(
            *(nn.Linear(16 * 32 * 32, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()),
            nn.Linear(128, classes),
        )

    def forward(self, images):
        x = images.permute(0, 3, 1, 2).contiguous().float()
        std, mean = torch.std_mean(x, (1, 2, 3), correction=0, keepdim=True)
        return self.head(self.features((x - mean) / std).permute(0, 2, 3, 1).flatten(1))


def labeller(contender, run):
    """A function from files to class names."""
    if contender == "predict":
        import cnn_lab

        model = cnn_lab.load(run)
        return lambda files: [prediction.label for prediction in model.predict(files)]

    classes = json.loads((run / "result.json").read_bytes())["classes"]
    if contender == "stock":
        network = Photo128(len(classes)).eval()
    else:
        from cnn_lab.network import Network
        from cnn_lab.runs.folder import RunFolder

        network = Network(RunFolder(run).read_settings().model, len(classes)).eval()
    stored = torch.load(run / "checkpoints/best.ckpt", weights_only=True)["state_dict"]
    weights = (value for key, value in stored.items() if key.startswith("network.blocks."))
    for parameter, value in zip(network.parameters(), weights, strict=True):
        parameter.data.copy_(value)

    @torch.inference_mode()
    def label(files):
        batches = DataLoader(Photos(files), batch_size=64, num_workers=torch.get_num_threads())
        return [classes[i] for batch in batches for i in network(batch).argmax(1).tolist()]

    return label


def compete(contender, run, folder):
    label = labeller(contender, run)
    start = time.perf_counter()
    labels = label(sorted(folder.glob("*/*.*")))
    print(json.dumps([time.perf_counter() - start, labels]))
    gc.freeze()  # a quick exit for all, as the command has


def compare(run, folder, rounds):
    times, labels = {name: [] for name in CONTENDERS}, {}
    for name in CONTENDERS * rounds:
        start = time.perf_counter()
        words = [__file__, folder, "--run", run, "--contender", name]
        loop, labels[name] = json.loads(subprocess.check_output([sys.executable, *words]))
        times[name].append((loop, time.perf_counter() - start))
    print(f"{len(labels['stock']):,} photos; median of {rounds}")
    for name in CONTENDERS:
        loop, whole = map(statistics.median, zip(*times[name], strict=True))
        same = np.mean(np.array(labels[name]) == labels["stock"])
        print(f"{name:9} loop {loop:5.2f} s, process {whole:5.2f} s, same labels {same:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--run", type=Path, help="a trained photo128 run, in place of a new one")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        compete(arguments.contender, arguments.run, arguments.folder)
        return
    with tempfile.TemporaryDirectory() as run:
        if not arguments.run:
            import cnn_lab

            data = ("data=folder", f"data.root={arguments.folder}")
            cnn_lab.train(*data, "model=photo128", "trainer.max_steps=100", f"hydra.run.dir={run}")
        compare(arguments.run or run, arguments.folder, arguments.rounds)


if __name__ == "__main__":
    main()
