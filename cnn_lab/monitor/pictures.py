"""Inputs, kernels and feature maps as contact sheets, for TensorBoard and the report."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cnn_lab.network.layers import Block

MOST_TILES = 64
LARGEST_TILE = 32


def input_sheet(images: Tensor) -> Image.Image:
    return _sheet(_shrink(images[:8].permute(0, 3, 1, 2).float(), 64) / 255, columns=4)


def kernel_sheet(block: Block) -> Image.Image | None:
    """Filters over three channels in colour; others as their first channel; dense weights whole."""
    weight = next((p.detach() for p in block.parameters() if p.dim() in (2, 4)), None)
    if weight is None:
        return None
    if weight[0, 0].numel() == 1:  # a tile of one value would have no contrast
        return _sheet(_stretch(weight.flatten(1)[None, None, :48, :96]))
    return _sheet(_stretch(weight[:MOST_TILES, : 3 if weight.shape[1] == 3 else 1]))


def feature_sheet(output: Tensor) -> Image.Image:
    """One image's first channels, or its flat values as a strip."""
    if output[0].numel() == 1:
        values = output.flatten()[:512]
        width = min(32, len(values))
        return _sheet(_stretch(F.pad(values, (0, -len(values) % width)).view(1, 1, -1, width)))
    return _sheet(_stretch(_shrink(output[:16, None].float(), LARGEST_TILE)))


def _shrink(tiles: Tensor, side: int) -> Tensor:
    """At most `side` pixels each way, in the same proportions."""
    if (longer := max(tiles.shape[2:])) <= side:
        return tiles
    height, width = (math.ceil(length * side / longer) for length in tiles.shape[2:])
    return F.adaptive_avg_pool2d(tiles.cpu(), (height, width))


def _stretch(tiles: Tensor) -> Tensor:
    tiles = tiles.cpu().double().nan_to_num(0, 0, 0)
    low, high = tiles.amin((1, 2, 3), keepdim=True), tiles.amax((1, 2, 3), keepdim=True)
    return (tiles - low) / (high - low).clamp(min=1e-30)


def _sheet(tiles: Tensor, columns: int | None = None) -> Image.Image:
    """(tiles, 1 or 3, height, width) in 0–1, laid out with white lines between."""
    columns = columns or math.ceil(math.sqrt(len(tiles)))
    tiles = F.pad(tiles.cpu(), (0, 1, 0, 1, 0, 0, 0, -len(tiles) % columns), value=1)
    _, channels, height, width = tiles.shape
    grid = tiles.reshape(-1, columns, channels, height, width).permute(0, 3, 1, 4, 2)
    pixels = (255 * grid).round().to(torch.uint8).reshape(-1, columns * width, channels)[:-1, :-1]
    return Image.fromarray(np.ascontiguousarray(pixels[..., 0] if channels == 1 else pixels))
