"""Draw the demo data: shapes on soft backgrounds, as class folders or with a table of labels."""

import colorsys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from cnn_lab.data.home import whole_folder, writing
from cnn_lab.system.console import progress_bar
from cnn_lab.system.hardware import available_cores
from cnn_lab.system.storage import data_home, write_csv

VERSION = 1
"""Raise this when the pictures change."""
SIDE = 128
_OVERSAMPLING = 2  # Pillow's polygons have hard edges

_TURN = np.linspace(0, 2 * np.pi, 120, endpoint=False)
_CIRCLE = np.exp(1j * _TURN)


def _corners(*radii: float) -> np.ndarray:
    return -1j * np.array(radii) * np.exp(2j * np.pi * np.arange(len(radii)) / len(radii))


def _repeated(arm: list[complex], times: int) -> np.ndarray:
    return np.concatenate([np.array(arm) * 1j ** (4 * turn / times) for turn in range(times)])


_HEART = np.sin(_TURN) ** 3 - 1j / 16 * np.dot(
    [2, 13, -5, -2, -1], np.cos(np.outer(range(5), _TURN))
)
# Each shape is an outline and any holes, as complex points within about 1 of zero; y points down.
SHAPES: dict[str, list[np.ndarray]] = {
    "arrow": [
        np.array([-1j, 0.8 - 0.1j, 0.28 - 0.1j, 0.28 + 1j, -0.28 + 1j, -0.28 - 0.1j, -0.8 - 0.1j])
    ],
    "bolt": [
        np.array(
            [0.45 - 1.1j, 0.18 - 0.22j, 0.7 - 0.22j, -0.45 + 1.1j, -0.18 + 0.22j, -0.7 + 0.22j]
        )
    ],
    "circle": [0.9 * _CIRCLE],
    "cross": [_repeated([1 - 0.28j, 1 + 0.28j, 0.28 + 0.28j], 4)],
    "flower": [(0.5 + 0.55 * np.abs(np.cos(3 * _TURN))) * _CIRCLE, 0.2 * _CIRCLE],
    "heart": [_HEART],
    "moon": [_CIRCLE, 0.82 * _CIRCLE + 0.5 - 0.15j],
    "ring": [_CIRCLE, 0.6 * _CIRCLE],
    "square": [_repeated([0.78 + 0.78j], 4)],
    "star": [_corners(*[1.1, 0.45] * 5)],
    "triangle": [_corners(1.1, 1.1, 1.1) + 0.15j],
}
LABEL_RATES = {
    "circle": 0.45,
    "cross": 0.35,
    "triangle": 0.35,
    "ring": 0.25,
    "star": 0.08,
    "moon": 0.05,
}
"""The share of multi-label pictures that show each shape."""


def drawn(images: int, multi_label: bool) -> Path:
    root = data_home() / "demo" / f"{'labels' if multi_label else 'shapes'}-{images}-v{VERSION}"
    if not root.is_dir():
        with writing(root):
            if not root.is_dir():
                with whole_folder(root) as partial:
                    _draw_all(partial, images, multi_label)
    return root


def _draw_all(root: Path, images: int, multi_label: bool) -> None:
    for folder in ["images"] if multi_label else SHAPES:
        (root / folder).mkdir()

    def draw(number: int) -> tuple[str, str]:
        rng = np.random.default_rng([multi_label, number])
        if multi_label:
            names = [name for name, rate in LABEL_RATES.items() if rng.random() < rate][-4:]
            corners = rng.permutation(_repeated([0.23 + 0.23j], 4))
            places = [(at + _jitter(rng, 0.04), rng.uniform(0.15, 0.2)) for at in corners]
        else:
            names = [list(SHAPES)[number % len(SHAPES)]]
            places = [(_jitter(rng, 0.1), rng.uniform(0.25, 0.36))]
        path = f"{'images' if multi_label else names[0]}/{number:05}.jpg"
        _picture(rng, names, places).save(root / path, quality=92)
        return path, "|".join(names)

    rows = []
    with (
        ThreadPoolExecutor(available_cores()) as pool,
        progress_bar("Drawing the demo data", images) as advance,
    ):
        for row in pool.map(draw, range(images)):
            rows.append(row)
            advance(1)
    if multi_label:
        write_csv(root / "labels.csv", [("path", "labels"), *rows])


def _picture(
    rng: np.random.Generator, names: list[str], places: list[tuple[complex, float]]
) -> Image.Image:
    """`places` are centres, from the picture's middle, and radii, as shares of its side."""
    hue = rng.random()
    corners = [_colour(rng, hue + rng.uniform(-0.1, 0.1), (0.45, 0.75), (0.2, 0.5)) for _ in "1234"]
    wash = Image.fromarray(np.array(corners, np.uint8).reshape(2, 2, 3))
    picture = wash.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (0.5, 0.5, 1.5, 1.5))
    specks = ImageDraw.Draw(picture, "RGBA")
    for x, y, radius, strength in rng.uniform((0, 0, 1, 30), (SIDE, SIDE, 6, 110), (9, 4)):
        specks.circle((x, y), radius, (*_colour(rng, rng.random(), (0.2, 0.6)), int(strength)))
    for name, (centre, radius) in zip(names, places, strict=False):
        turn = radius * np.exp(1j * rng.uniform(-0.45, 0.45))
        mask = _mask([0.5 + 0.5j + centre + outline * turn for outline in SHAPES[name]])
        picture.paste((10, 10, 25), (2, 3), mask.point(lambda cover: cover // 3))
        picture.paste(_colour(rng, hue + rng.uniform(0.2, 0.8), (0.25, 0.65)), (0, 0), mask)
    return picture


def _mask(outlines: list[np.ndarray]) -> Image.Image:
    side = SIDE * _OVERSAMPLING
    mask = Image.new("L", (side, side))
    pen = ImageDraw.Draw(mask)
    for index, outline in enumerate(outlines):
        pen.polygon((outline * side).view(float).tolist(), fill=0 if index else 255)
    return mask.reduce(_OVERSAMPLING)


def _colour(
    rng: np.random.Generator,
    hue: float,
    saturation: tuple[float, float],
    value: tuple[float, float] = (0.9, 1.0),
) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb(hue % 1, rng.uniform(*saturation), rng.uniform(*value))
    return tuple(int(255 * channel) for channel in rgb)


def _jitter(rng: np.random.Generator, most: float) -> complex:
    return complex(*rng.uniform(-most, most, 2))
