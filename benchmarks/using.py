"""Check calibration, doubt and int8 on photos that a run never saw, and time each way to predict.

python benchmarks/using.py quality PHOTO_FOLDER OTHER_FOLDER...
python benchmarks/using.py speed RUN IMAGE_FOLDER
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import cnn_lab
from cnn_lab.data.scan import find_images

NEW_SHARE = 0.3
BINS = 15
FROM_SCRATCH = ["data=folder", "augment=flip_shift", "schedule=cosine", "trainer.max_epochs=15"]


def command(*words):
    started = time.perf_counter()
    line = [sys.executable, "-m", "cnn_lab", *map(str, words)]
    printed = subprocess.run(line, check=True, capture_output=True, text=True).stdout
    return printed, time.perf_counter() - started


def calibration_error(chances, right):
    bins = np.minimum(chances * BINS, BINS - 1).astype(int)
    return 100 * np.abs(np.bincount(bins, chances - right)).sum() / len(right)


def check(run, new, others):
    model = cnn_lab.load(run)
    answers = model.predict(new, doubt=True)
    right = np.array([each.label == each.path.parent.name for each in answers])
    chances = np.array([each.probability for each in answers])
    marks = np.array([each.doubt for each in answers])
    kept = np.array([mark is None for mark in marks])
    # What a perfect model would show on so few images.
    draws = np.random.default_rng(0).random((50, len(right))) < chances
    floor = np.mean([calibration_error(chances, draw) for draw in draws])
    print(f"  {len(right)} new photos: accuracy {right.mean():.1%}, {model.calibration}")
    print(f"  calibration error {calibration_error(chances, right):.1f}% (by chance {floor:.1f}%)")
    print(f"  unfamiliar {np.mean(marks == 'unfamiliar'):.1%}")
    print(
        f"  answered {kept.mean():.1%}, of which right {right[kept].sum() / max(1, kept.sum()):.1%}"
    )
    for other in others:
        marks = [each.doubt == "unfamiliar" for each in model.predict(other, doubt=True)]
        print(f"  {other}: {np.mean(marks):.1%} of {len(marks)} unfamiliar")
    file = run.path.with_suffix(".onnx")
    print(command("export", run.path, file, "--int8", f"data.root={new}")[0])


def quality(photos, *others, scratch):
    random = np.random.default_rng(1)
    for file in find_images(Path(photos)):
        side = "new" if random.random() < NEW_SHARE else "known"
        (folder := scratch / side / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder)
    known, new = scratch / "known", scratch / "new"
    check(cnn_lab.learn(known, f"hydra.run.dir={scratch / 'learn'}"), new, others)
    words = [*FROM_SCRATCH, f"data.root={known}", f"hydra.run.dir={scratch / 'scratch'}"]
    check(cnn_lab.train(*words), new, others)


def speed(run, images, scratch):
    sort, embeddings = ["--sort", scratch / "sorted"], ["--embeddings", scratch / "features.npz"]
    for options in ([], ["--doubt"], sort, embeddings):
        _, seconds = command("predict", run, images, *options)
        print(f"predict {' '.join(options[:1]):14}{seconds:6.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"quality": quality, "speed": speed}[sys.argv[1]](*sys.argv[2:], scratch=Path(folder))
