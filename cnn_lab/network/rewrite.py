"""Turn a chain of blocks into steps, joining neighbours that one kernel can do together."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cnn_lab.kernels import batch_norm, convolution, dense, lrn, pixels, pooling
from cnn_lab.kernels.functions import ACTIVATIONS as JOINED
from cnn_lab.kernels.products import paired
from cnn_lab.network import chains, layers
from cnn_lab.network.network import Network, Normalize

Step = Callable[[Tensor], Tensor]
Part = tuple[str, Any]  # what is done, and the module or setting that says how

MONOTONIC = ("relu", "leaky_relu")  # these commute with a max pool, after which they cost less
MAX_POOL_KERNEL = 5
MAX_LRN_CHANNELS = 512
MAX_LRN_RADIUS = 8
MAX_FP32_MULTIPLICATIONS = 2**23  # in a smaller dense layer, bf16 saves less than rounding costs


def rewrite(network: Network) -> Step:
    """Between steps a map is a contiguous (batch, y, x, channel), as it is stored anyway."""
    # Autocast would round the input of a first convolution too.
    rounded = isinstance(network.blocks[0], layers.Conv)
    return partial(_run, [partial(_normalize, network.normalize, rounded), *_steps(network.blocks)])


def _run(steps: list[Step], x: Tensor) -> Tensor:
    for step in steps:
        x = step(x)
    return x


def _parts(chain: Any) -> Iterator[Part]:
    """Each block as the smallest things it does."""
    for block in chain:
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
            case layers.BatchNorm() if len(block.in_shape) == 3:
                yield "batch_norm", block.norm
            case layers.Pool(kind="max_pool") if block.kernel <= MAX_POOL_KERNEL:
                side = block.out_shape[1]
                yield "pool", pooling.Window(block.kernel, block.stride, block.before, side)
            case layers.Lrn(settings=settings) if (
                settings.beta == 0.75
                and settings.radius <= MAX_LRN_RADIUS
                and block.in_shape[0] <= MAX_LRN_CHANNELS
            ):
                yield "lrn", lrn.Response("none", settings.radius, settings.bias, settings.alpha)
            case layers.Dense():
                yield "step", partial(_dense, block)
                continue
            case layers.Activation():
                pass
            case _:
                yield "step", partial(_plain, partial(_as_declared, block))
                continue
        if block.activation != "none":
            yield "activation", block.activation


def _steps(chain: nn.Module) -> Iterator[Step]:
    parts = list(_parts(chain))
    while parts:
        match parts:
            case [("conv", _), ("activation", name), ("pool", _), *_] if name in MONOTONIC:
                parts[1], parts[2] = parts[2], parts[1]
            case [("activation", name), ("lrn", response), *parts] if name in JOINED:
                parts.insert(0, ("lrn", response._replace(activation=name)))
            case [("conv" | "lrn" as kind, first), *parts]:
                window = parts.pop(0)[1] if parts and parts[0][0] == "pool" else None
                yield partial(_conv if kind == "conv" else _lrn_pool, first, window)
            case [("pool", window), *parts]:
                yield partial(_lrn_pool, None, window)
            case [("batch_norm", norm), ("activation", name), *parts] if name in JOINED:
                yield partial(_batch_norm, norm, name)
            case [("batch_norm", norm), *parts]:
                yield partial(_batch_norm, norm, "none")
            case [("activation", name), *parts]:
                yield layers.ACTIVATIONS[name]
            case [("residual", block), *parts]:
                yield partial(_residual, list(_steps(block.blocks)), block.projection)
            case [(_, step), *parts]:
                yield step


def _precision() -> torch.dtype:
    return torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32


def _lrn_pool(response: lrn.Response | None, window: pooling.Window | None, x: Tensor) -> Tensor:
    return pooling.LrnPool.apply(x, response, window)


def _plain(forward: Step, x: Tensor) -> Tensor:
    x = forward(x.permute(0, 3, 1, 2) if x.dim() == 4 else x)
    return x.permute(0, 2, 3, 1).contiguous() if x.dim() == 4 else x


def _as_declared(block: layers.Block, x: Tensor) -> Tensor:
    """The kernels after a block are compiled for its declared shape, and check no bounds."""
    x = block(x)
    if x.shape[1:] != block.out_shape:
        raise block.refuse(
            f"gave shape {block.out_shape} at first, and now {tuple(x.shape[1:])}. "
            "Give it one shape, or set trainer.fast_kernels=false."
        )
    return x


def _normalize(normalize: Normalize, rounded: bool, images: Tensor) -> Tensor:
    dtype = _precision() if rounded else torch.float32
    own = normalize.mode == "per_image"
    given = None if own else torch.stack([normalize.mean, 1 / normalize.std])
    return pixels.standardise(images, given, dtype)


def _conv(block: layers.Conv, window: pooling.Window | None, x: Tensor) -> Tensor:
    geometry = pooling.Geometry(block.kernel, block.out_shape[1], block.before, window)
    if block.stride == block.groups == 1:
        machine = _precision(), torch.get_num_threads()
        if method := convolution.choose(x.shape, len(block.weight), geometry, *machine):
            filters = block.weight.permute(0, 2, 3, 1)
            return method(x.to(_precision()), filters, block.bias, geometry)
    x = _plain(block.convolve, x)
    return _lrn_pool(None, window, x) if window else x


def _dense(block: layers.Dense, x: Tensor) -> Tensor:
    x, dtype = x.flatten(1), torch.bfloat16 if paired(_precision()) else torch.float32
    if dense.suits(len(x), len(block.weight), x.shape[1], dtype):
        x = dense.Dense.apply(x.to(dtype).contiguous(), block.weight)
        return block.finish(x if block.bias is None else x + block.bias)
    if len(x) * block.multiplications > MAX_FP32_MULTIPLICATIONS:
        return block(x)
    with torch.autocast("cpu", enabled=False):
        return block(x.float())


def _batch_norm(norm: nn.BatchNorm2d, activation: str, x: Tensor) -> Tensor:
    # One value has no variance. Weight averaging and fine-tuning callbacks change the settings.
    if x.numel() == x.shape[3] or norm.momentum is None or not norm.track_running_stats:
        return layers.ACTIVATIONS[activation](_plain(norm, x))
    return batch_norm.BatchNorm.apply(x, norm.weight, norm.bias, norm, activation)


def _residual(steps: list[Step], projection: nn.Module | None, x: Tensor) -> Tensor:
    return _run(steps, x) + (x if projection is None else _plain(projection, x))
