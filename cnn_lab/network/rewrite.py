"""Turn a chain of blocks into steps, joining neighbours that one kernel can do together."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cnn_lab.kernels import batch_norm, convolution, functions, norms, pooling
from cnn_lab.network import chains, layers
from cnn_lab.network.network import Network, Normalize

Step = Callable[[Tensor], Tensor]
Part = tuple[str, Any]  # what is done, and the module or setting that says how

MONOTONIC = ("relu", "leaky_relu")  # these commute with a max pool, after which they cost less
MAX_POOL_KERNEL = 5
MAX_LRN_CHANNELS = 512
MAX_LRN_RADIUS = 8


def rewrite(network: Network) -> Step:
    steps = list(_steps(network.blocks))
    # Autocast would round the input of a first convolution anyway.
    rounded = isinstance(network.blocks[0], layers.Conv)
    return partial(_run, [partial(_normalize, network.normalize, rounded), *steps])


def _run(steps: list[Step], x: Tensor) -> Tensor:
    for step in steps:
        x = step(x)
    return x


def _parts(chain: nn.Module) -> Iterator[Part]:
    """Each block as the smallest things it does."""
    for block in chain.children():
        is_map = len(getattr(block, "out_shape", ())) == 3
        match block:
            case chains.Repeat():
                for copy in block.copies:
                    yield from _parts(copy)
                continue
            case chains.Residual():
                yield "residual", block
            case layers.Conv():
                yield "conv", block
                if block.norm is not None:
                    yield "batch_norm", block.norm
            case layers.BatchNorm() if is_map:
                yield "batch_norm", block.norm
            case layers.Pool(kind="max_pool") if block.kernel <= MAX_POOL_KERNEL:
                yield (
                    "pool",
                    pooling.Window(block.kernel, block.stride, block.before, block.out_shape[1]),
                )
            case layers.Lrn(settings=lrn) if (
                lrn.beta == 0.75
                and lrn.radius <= MAX_LRN_RADIUS
                and block.in_shape[0] <= MAX_LRN_CHANNELS
            ):
                yield "lrn", lrn
            case layers.Activation():
                pass
            case _:
                yield "plain", block
                continue
        if block.activation != "none":
            yield "activation", block.activation


def _steps(chain: nn.Module) -> Iterator[Step]:
    parts = list(_parts(chain))
    while parts:
        match parts:
            case [("conv", _), ("activation", name), ("pool", _), *_] if name in MONOTONIC:
                parts[1], parts[2] = parts[2], parts[1]
                continue
            case [("conv", block), ("pool", window), *parts]:
                yield partial(_conv, block, window)
            case [("conv", block), *parts]:
                yield partial(_conv, block, None)
            case [("pool", window), *parts]:
                yield partial(_on_maps, pooling.MaxPool.apply, (window,))
            case [("batch_norm", norm), ("activation", name), *parts] if (
                name in functions.ACTIVATIONS
            ):
                yield partial(_batch_norm, norm, name)
            case [("batch_norm", norm), *parts]:
                yield partial(_batch_norm, norm, "none")
            case [("activation", name), ("lrn", lrn), *parts] if name in functions.ACTIVATIONS:
                yield _lrn(name, lrn)
            case [("lrn", lrn), *parts]:
                yield _lrn("none", lrn)
            case [("activation", name), *parts]:
                yield layers.ACTIVATIONS[name]
            case [("residual", block), *parts]:
                yield partial(_residual, list(_steps(block.blocks)), block.projection)
            case [(_, block), *parts]:
                yield block


def _precision() -> torch.dtype:
    return torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32


def _on_maps(function: Any, arguments: tuple[Any, ...], x: Tensor) -> Tensor:
    """Kernels take and give (batch, y, x, channel), which is how the maps are stored."""
    return function(x.permute(0, 2, 3, 1).contiguous(), *arguments).permute(0, 3, 1, 2)


def _normalize(normalize: Normalize, rounded: bool, images: Tensor) -> Tensor:
    if normalize.mode != "per_image":
        return normalize(images)
    dtype = _precision() if rounded else torch.float32
    return norms.standardise(images.contiguous(), dtype).permute(0, 3, 1, 2)


def _conv(block: layers.Conv, window: pooling.Window | None, x: Tensor) -> Tensor:
    geometry = block.out_shape[1], block.before
    method = None
    if block.stride == block.groups == 1:
        method = convolution.choose(x.shape, block.weight.shape, *geometry, _precision())
    if method is None:
        x = block.convolve(x)
        return _on_maps(pooling.MaxPool.apply, (window,), x) if window else x
    filters = block.weight.permute(0, 2, 3, 1)
    return _on_maps(method, (filters, block.bias, *geometry, window), x.to(_precision()))


def _batch_norm(norm: nn.BatchNorm2d, activation: str, x: Tensor) -> Tensor:
    if x.numel() == x.shape[1]:  # one value has no variance, and torch knows what to say
        return layers.ACTIVATIONS[activation](norm(x))
    return _on_maps(batch_norm.BatchNorm.apply, (norm.weight, norm.bias, norm, activation), x)


def _lrn(activation: str, lrn: Any) -> Step:
    response = norms.Response(activation, lrn.radius, lrn.bias, lrn.alpha)
    return partial(_on_maps, norms.Lrn.apply, (response,))


def _residual(steps: list[Step], projection: nn.Module | None, x: Tensor) -> Tensor:
    return _run(steps, x) + (x if projection is None else projection(x))
