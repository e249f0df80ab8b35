"""Grad-CAM: which parts of an image spoke for a class."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from cnn_lab.inference.answers import Prediction
from cnn_lab.inference.model import Model
from cnn_lab.monitor.probe import watching
from cnn_lab.network import Network

FINEST_MAP = 16  # finer ones are speckled
SAVED_SIDE = 256


def grad_cam(model: Model, images: np.ndarray, classes: Sequence[int]) -> np.ndarray:
    """A coarse map in 0–1 for each image and its class, from the network's last feature map.

    That map may lie inside a nested block or a backbone; with only dense blocks it is the input.
    """
    maps: list[Tensor] = []
    tokens, grid = _last_tokens(model.network)

    def keep(name: str, output: Any) -> None:
        if name == tokens:
            maps[:] = [output.requires_grad_()]
        elif (
            not tokens and isinstance(output, Tensor) and output.dim() == 4 and output.requires_grad
        ):
            # A transformer's attention and channels-last maps have four dimensions too.
            height, width = output.shape[2:]
            skew = abs(height * model.size.width - width * model.size.height)
            if (skew < max(model.size) and height * width > 1) or not maps:
                maps[:] = [output]

    with watching(model.network.named_modules(), keep), torch.enable_grad():
        # The input or the tokens ask for gradients, since frozen weights do not.
        logits = model.network(model.tensor(images).float().requires_grad_(not tokens))
        chosen = logits[torch.arange(len(images)), list(classes)].sum()
    (features,) = maps
    (gradients,) = torch.autograd.grad(chosen, features)
    if tokens:  # the patches come last, after any class tokens
        patches = (each[:, -math.prod(grid) :].mT for each in (features, gradients))
        features, gradients = (each.unflatten(2, grid) for each in patches)
    # Each place keeps its own gradient. Under global average pooling that changes nothing; under a
    # dense block, whose weights differ by place, their mean would often leave the map blank.
    heat = (gradients * features.detach()).sum(1).nan_to_num().cpu()  # MPS pools only evenly
    height, width = (min(FINEST_MAP, side) for side in heat.shape[1:])
    heat = F.adaptive_avg_pool2d(heat, (height, width)).relu()
    return (heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-30)).numpy()


def _last_tokens(network: Network) -> tuple[str | None, tuple[int, ...]]:
    """In a vision transformer, the module that feeds the last attention, and the patches' grid."""
    for name, module in network.named_modules():
        grid = getattr(getattr(module, "patch_embed", None), "grid_size", None)
        blocks = getattr(module, "blocks", None)
        if grid and blocks and hasattr(module, "cls_token") and hasattr(blocks[-1], "norm1"):
            return f"{name}.blocks.{len(blocks) - 1}.norm1", grid
    return None, ()


def glow(heat: np.ndarray) -> Image.Image:
    level = Image.fromarray((255 * heat).astype(np.uint8))
    return ImageOps.colorize(level, black="#0b0b3b", mid="#d6336c", white="#ffe94d")


def overlay(pixels: np.ndarray, heat: np.ndarray, side: int) -> Image.Image:
    """The image beside a grey copy that glows where `heat` is high, each `side` pixels long."""
    height, width = (max(1, length * side // max(pixels.shape[:2])) for length in pixels.shape[:2])
    size, smooth = (width, height), Image.Resampling.BICUBIC
    picture, colours = Image.fromarray(pixels).resize(size, smooth), glow(heat).resize(size, smooth)
    pair = Image.new("RGB", (2 * width, height))
    pair.paste(picture)
    pair.paste(Image.blend(picture.convert("L").convert("RGB"), colours, 0.6), (width, 0))
    return pair


def save_explanation(
    model: Model, prediction: Prediction, pixels: np.ndarray, folder: Path, tried: Counter[str]
) -> None:
    """Write `NAME.LABEL.png` for each label of a file's prediction, overwriting nothing."""
    assert prediction.path is not None
    folder.mkdir(parents=True, exist_ok=True)
    for label in prediction.labels:
        (heat,) = grad_cam(model, pixels[None], [model.classes.index(label)])
        # Letters only, and few enough for a file name in any script.
        words = (prediction.path.stem[:36], label[:20])
        stem = ".".join(re.sub(r"[^\w-]", "_", word) for word in words)
        for number in itertools.count(tried[stem] + 1):
            tried[stem] = number
            name = f"{stem}.png" if number == 1 else f"{stem}.{number}.png"
            with suppress(FileExistsError), (folder / name).open("xb") as file:
                overlay(pixels, heat, SAVED_SIDE).save(file, "PNG", compress_level=1)
                break
