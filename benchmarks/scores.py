"""Check on real photos that a stated score holds on new ones, and time the search for copies.

python benchmarks/scores.py PHOTO_FOLDER [copies] [coverage] [search]
"""

import contextlib
import io
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

import cnn_lab
from cnn_lab.data import copies
from cnn_lab.data.images import Decoding, decode_many
from cnn_lab.data.scan import scan
from cnn_lab.data.sources import load_for_scoring
from cnn_lab.settings.size import Size
from cnn_lab.system import process
from cnn_lab.task import make_task

SMALL = ["model.image_size=112"]


def quietly(call, *words):
    with contextlib.redirect_stdout(io.StringIO()):
        return call(*words)


def write(folder, root, paths, copies_of_each, rng):
    """The photos, each with copies that are cropped, resized, brightened and recompressed."""
    shutil.rmtree(folder, ignore_errors=True)
    for path in paths:
        target = Path(folder, path)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / path, target)
        for number in range(copies_of_each):
            image = Image.open(root / path).convert("RGB")
            box = (rng.uniform(0, 0.05, 4) * (1, 1, -1, -1) + (0, 0, 1, 1)) * (image.size * 2)
            size = (rng.uniform(0.6, 1.2) * np.array(image.size)).astype(int).tolist()
            image = ImageEnhance.Brightness(image.resize(size, box=tuple(box)))
            copy = target.with_name(f"{target.name}~{number}.jpg")
            image.enhance(rng.uniform(0.8, 1.2)).save(copy, quality=int(rng.integers(50, 95)))


def stated(result):
    return f"{result.val[result.metric]:.1f}% ± {result.val['margin']:.1f}"


def with_copies(root, paths):
    write("copied", root, paths, 2, np.random.default_rng(1))
    for folder in (root, "copied"):
        run = quietly(cnn_lab.train, "data=folder", f"data.root={folder}", "trainer.max_epochs=5")
        scenes = {"train": set(), "val": set()}
        for row in run.read_split():
            scenes[row.split].add(row.path.partition("~")[0])
        leaked = len(scenes["val"] & scenes["train"])
        print(f"{folder}: {stated(run.result)}; {leaked} of {len(scenes['val'])} scenes leak")


def coverage(root, paths):
    """`learn`, and a head on the same features with an ordinary split, on 20 subsets."""
    ordinary = ["data.cross_validation=null", "data.val_fraction=0.1", "optimizer.weight_decay=0.1"]
    covered = {"learn": 0, "split": 0}
    classes = sorted({path.partition("/")[0] for path in paths})
    for seed in range(20):
        rng, draw = np.random.default_rng(seed), random.Random(seed)
        pool = paths
        if seed % 4 >= 2:  # a third of the classes keep an eighth of their photos
            rare = draw.sample(classes, len(classes) // 3)
            pool = [p for p in paths if p.partition("/")[0] not in rare or draw.random() < 1 / 8]
        pool = draw.sample(pool, len(pool))
        count = draw.randint(200, 500)
        write("used", root, pool[:count], seed % 2, rng)
        line = f"{count} photos{', copies' * (seed % 2)}{', uneven' * (seed % 4 >= 2)}"
        for name, words in (("learn", SMALL), ("split", SMALL + ordinary)):
            run = quietly(cnn_lab.learn, "used", *words)
            result, model = run.result, cnn_lab.load(run)
            every = cnn_lab.configure("data=folder", f"data.root={root}").data
            dataset = load_for_scoring(every, model.size, make_task(classes, False))
            unused = set(pool[count:])
            rows = np.array([row for row in dataset.rows if dataset.paths[row] in unused])
            logits = np.full((len(rows), len(classes)), -1e9, np.float32)
            known = [classes.index(name) for name in model.classes]
            logits[:, known] = model.logits_of(dataset, rows, False, "none").numpy()
            truth = dataset.task.score(logits, dataset.labels[rows])[result.metric]
            covered[name] += abs(truth - result.val[result.metric]) <= result.val["margin"]
            line += f" | {name}: {result.metric} {stated(result)}, unused {truth:.1f}%"
        print(line)
    print(f"Within the margin, of 20: {covered}")


def search(root, paths):
    """Each image is a mosaic of crops, so all differ. One in fifty has a brightened copy."""
    rng = np.random.default_rng(0)
    photos = [np.asarray(Image.open(root / p).convert("RGB").resize((160, 160))) for p in paths]
    for count in (10_000, 100_000):
        Path("many").mkdir(exist_ok=True)
        files = [f"many/{number}.jpg" for number in range(count)]
        for number, file in enumerate(files):
            if number % 50 != 1:
                picks = zip(
                    rng.integers(len(photos), size=2), *rng.integers(80, size=(2, 2)), strict=True
                )
                pixels = np.vstack([photos[i][y : y + 80, :: 1 - 2 * (x % 2)] for i, y, x in picks])
            Image.fromarray(pixels).point(lambda v, n=number: v + 9 * (n % 50 == 1)).save(file)
        seconds = []
        for wanted in (False, True):
            start = time.perf_counter()
            decoded = [
                each.thumbnail for each in decode_many(files, Decoding(Size(128, 128)), wanted)
            ]
            seconds.append(time.perf_counter() - start)
        thumbnails, start = np.stack(decoded).reshape(-1, 16, 16, 3), time.perf_counter()
        pairs = copies.by_thumbnails(thumbnails, np.arange(count) // 2 % 10).pairs
        found = np.count_nonzero((pairs[:, 0] % 50 == 0) & (np.diff(pairs)[:, 0] == 1))
        print(
            f"{count:,} images: decoding {seconds[0]:.1f} s, with thumbnails {seconds[1]:.1f} s, "
            f"search {time.perf_counter() - start:.1f} s; {found:,} of {count // 50:,} copies found"
        )


def main():
    root, parts = (
        Path(sys.argv[1]).absolute(),
        {"copies": with_copies, "coverage": coverage, "search": search},
    )
    process.allow_tuning()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["CNN_LAB_HOME"] = str(Path(scratch, "home"))
        for part in sys.argv[2:] or parts:
            parts[part](root, scan(root))


if __name__ == "__main__":
    main()
