"""Run `learn` beside `experiment=finetune`, and check its score, its audit and how it scales.

python benchmarks/learn.py PHOTO_FOLDER [compare] [few] [audit] [scale]
"""

import csv
import json
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import CNN_LAB, measure
from PIL import Image

from cnn_lab.data.scan import scan
from cnn_lab.runs.folder import RunFolder
from cnn_lab.system.hardware import available_cores, cpu_name, native_bf16

FEW, WRONG_SHARE = 30, 0.08


def run(name, *words, keep_cache=False):
    """Print one row. Unless it is kept, the cache of images and features starts empty."""
    if not keep_cache:
        for cache in ("decoded", "features"):
            shutil.rmtree(Path("home", cache), ignore_errors=True)
    folder = RunFolder(tempfile.mkdtemp(dir="."))
    measured = measure(*CNN_LAB, *words, f"hydra.run.dir={folder.path}")
    score = folder.result.val["accuracy"]
    print(f"| {name} | {score:.2f}% | {measured.seconds:.1f} | {measured.megabytes:,.0f} |")
    return folder


def labelled(name, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    return name


def compare(root, photos):
    run("`learn`", "learn", root)
    run("`learn` again", "learn", root, keep_cache=True)
    run(
        "`experiment=finetune`", "experiment=finetune", f"data.root={root}", "data.val_fraction=0.2"
    )
    run("`learn` at 280 px", "learn", root, "model.image_size=280")


def few(root, photos):
    for seed in range(3):
        shuffled, taken = random.Random(seed).sample(photos, len(photos)), {}
        for photo in shuffled:
            taken.setdefault(photo[1], []).append(photo)
        chosen = [photo for each in taken.values() for photo in each[:FEW]]
        table, rest = labelled("few.csv", chosen), labelled("rest.csv", set(photos) - set(chosen))
        folder = run(f"{FEW} a class", "learn", table, f"data.root={root}", keep_cache=seed > 0)
        scored = measure(*CNN_LAB, "eval", folder.path, f"data.table={rest}", "--json")
        print(f"| Its other photos | {json.loads(scored.output)['test']['accuracy']:.2f}% | | |")


def audit(root, photos):
    classes = sorted({label for _, label in photos})
    for seed in range(10, 13):
        draw = random.Random(seed)
        planted = dict(draw.sample(photos, round(WRONG_SHARE * len(photos))))
        wrong = {p: draw.choice([c for c in classes if c != own]) for p, own in planted.items()}
        table = labelled("wrong.csv", (dict(photos) | wrong).items())
        folder = run("8% wrong labels", "learn", table, f"data.root={root}", keep_cache=True)
        with folder.audit_file.open(newline="") as file:
            suspects = [r["path"] for r in csv.DictReader(file) if r["problem"] == "wrong_label"]
        share = len(planted.keys() & suspects[: len(planted)]) / len(planted)
        print(f"| Planted among its top {len(planted)} suspects | {share:.1%} | | |")


def scale(root, photos):
    """Each image is a crop of a photo. With 1,000 classes, each photo is a class."""
    rng = np.random.default_rng(0)
    for images, classes in ((3000, None), (30_000, None), (30_000, 1000)):
        sources = random.Random(0).sample(photos, classes or len(photos))
        for number in range(images):
            path, label = sources[number % len(sources)]
            image = Image.open(root / path).convert("RGB")
            box = (
                np.r_[rng.uniform(0, 0.3, 2), rng.uniform(0.7, 1, 2)] * (image.size * 2)
            ).tolist()
            folder = Path("many", str(number % classes) if classes else label)
            folder.mkdir(parents=True, exist_ok=True)
            image.resize((160, 160), box=box).save(folder / f"{number}.jpg")
        run(f"{images:,} crops, {classes or 'the same'} classes", "learn", "many")
        shutil.rmtree("many")


def main():
    root, parts = Path(sys.argv[1]).absolute(), sys.argv[2:] or ["compare", "few", "audit", "scale"]
    photos = [(path, path.partition("/")[0]) for path in scan(root)]
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{cpu_name()}, {available_cores()} cores, native bf16: {native_bf16()}\n")
    print("| Run | Accuracy | Seconds | Peak MB |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["CNN_LAB_HOME"] = str(Path(scratch, "home"))
        for part in parts:
            {"compare": compare, "few": few, "audit": audit, "scale": scale}[part](root, photos)


if __name__ == "__main__":
    main()
