"""Time each `augment=` option on a batch of 64, on one thread.

python benchmarks/augmentation.py
"""

import statistics
import timeit

import numpy as np
import torch

import cnn_lab
from cnn_lab.data.augment import apply_draws, draw
from cnn_lab.fast.kernels.augment import augment
from cnn_lab.system import process
from cnn_lab.system.hardware import cpu_name

OPTIONS = ["flip", "shift", "flip_shift", "crop", "colour", "cutout", "mixup", "cutmix", "strong"]
BATCH, CLASSES = 64, 10


def milliseconds(apply, settings, side):
    rng, rows = np.random.default_rng(0), np.arange(BATCH)
    pixels = rng.integers(256, size=(BATCH, side, side, 3), dtype=np.uint8)
    images, labels = torch.from_numpy(pixels), torch.from_numpy(rows % CLASSES)

    def step():
        apply(images, labels, draw(pixels, rows, settings, rng, epoch=0), CLASSES)

    return 1000 * statistics.median(timeit.repeat(step, number=1, repeat=21))


def main():
    torch.set_num_threads(1)
    process.allow_tuning()
    print(f"{cpu_name()}\n\n| `augment=` | 32 px, ms | 128 px | 128 px, in plain torch |")
    print("|---|--:|--:|--:|")
    with process.tuned():
        for option in OPTIONS:
            settings = cnn_lab.configure(f"augment={option}").augment
            cases = (augment, 32), (augment, 128), (apply_draws, 128)
            cells = [f"{milliseconds(apply, settings, side):.2f}" for apply, side in cases]
            print(f"| `{option}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
