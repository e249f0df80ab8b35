"""Small sets of drawn photos, and a frozen model that needs no download."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

TINTS = {"red": (60, 0, 0), "green": (0, 60, 0), "blue": (0, 0, 60), "grey": (0, 0, 0)}
FROZEN = [
    "model.image_size=16",
    "model.blocks=[{type:conv,channels:48,lr_scale:0},{type:global_pool},{name:logits,type:dense}]",
    "trainer.threads=1",
]
TRANSFORMER = [
    "model.image_size=32",
    "model.blocks.backbone.model=test_vit",
    "model.blocks.backbone.download=false",
    "trainer.threads=1",
]


def scene(rng, tint=(0, 0, 0), side=32):
    """Smooth blobs, so that a resized or recompressed copy still looks the same."""
    blobs = Image.fromarray(rng.integers(20, 190, (6, 6, 3), np.uint8))
    pixels = np.asarray(blobs.resize((side, side), Image.Resampling.BICUBIC)).astype(int)
    return Image.fromarray((pixels + tint).clip(0, 255).astype(np.uint8))


def draw_photos(root, counts, seed=0, tints=TINTS):
    rng = np.random.default_rng(seed)
    for name, count in counts.items():
        Path(root, name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            scene(rng, tints.get(name, (0, 0, 0))).save(Path(root, name, f"{seed}-{number}.png"))
    return Path(root)


def table(file):
    with Path(file).open(encoding="utf-8", newline="") as rows:
        return list(csv.DictReader(rows))
