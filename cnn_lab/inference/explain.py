"""Grad-CAM: which parts of an image spoke for a class."""

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from cnn_lab.inference.model import Model, Prediction
from cnn_lab.monitor.probe import watching

FINEST_MAP = 16  # finer ones are speckled
SAVED_SIDE = 256


def grad_cam(model: Model, images: np.ndarray, classes: Sequence[int]) -> np.ndarray:
    """A coarse map in 0–1 for each image and its class, from the network's last feature map.

    That map may lie inside a nested block or a backbone; with only dense blocks it is the input.
    """
    maps: list[Tensor] = []

    def keep(_: str, output: object) -> None:
        if not isinstance(output, Tensor) or output.dim() != 4 or not output.requires_grad:
            return
        # A transformer's attention and channels-last maps have four dimensions too.
        height, width = output.shape[2:]
        skew = abs(height * model.size.width - width * model.size.height)
        if (skew < max(model.size) and height * width > 1) or not maps:
            maps[:] = [output]

    with watching(model.network.named_modules(), keep), torch.enable_grad():
        # The input asks for gradients, since frozen weights do not.
        logits = model.network(model.tensor(images).float().requires_grad_())
        chosen = logits[torch.arange(len(images)), list(classes)].sum()
    (features,) = maps
    (gradients,) = torch.autograd.grad(chosen, features)
    # Each place keeps its own gradient. Under global average pooling that changes nothing; under a
    # dense block, whose weights differ by place, their mean would often leave the map blank.
    heat = (gradients * features.detach()).sum(1).nan_to_num()
    height, width = (min(FINEST_MAP, side) for side in heat.shape[1:])
    heat = F.adaptive_avg_pool2d(heat, (height, width)).relu()
    return (heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-30)).cpu().numpy()


def overlay(pixels: np.ndarray, heat: np.ndarray, side: int) -> Image.Image:
    """The image beside a grey copy that glows where `heat` is high, each `side` pixels long."""
    height, width = (max(1, length * side // max(pixels.shape[:2])) for length in pixels.shape[:2])
    size, smooth = (width, height), Image.Resampling.BICUBIC
    picture = Image.fromarray(pixels).resize(size, smooth)
    level = Image.fromarray((255 * heat).astype(np.uint8)).resize(size, smooth)
    glow = ImageOps.colorize(level, black="#0b0b3b", mid="#d6336c", white="#ffe94d")
    pair = Image.new("RGB", (2 * width, height))
    pair.paste(picture)
    pair.paste(Image.blend(picture.convert("L").convert("RGB"), glow, 0.6), (width, 0))
    return pair


def save_explanation(
    model: Model, prediction: Prediction, pixels: np.ndarray, folder: Path
) -> None:
    """Write `NAME.LABEL.png` for each label of a file's prediction, overwriting nothing."""
    assert prediction.path is not None
    folder.mkdir(parents=True, exist_ok=True)
    for label in prediction.labels:
        (heat,) = grad_cam(model, pixels[None], [model.classes.index(label)])
        # Letters only, and few enough for a file name in any script.
        words = (prediction.path.stem[:36], label[:20])
        stem = ".".join(re.sub(r"[^\w-]", "_", word) for word in words)
        for number in itertools.count(1):
            name = f"{stem}.png" if number == 1 else f"{stem}.{number}.png"
            with suppress(FileExistsError), (folder / name).open("xb") as file:
                overlay(pixels, heat, SAVED_SIDE).save(file, "PNG", compress_level=1)
                break
