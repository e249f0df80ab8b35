"""The operations of a rewritten network. Between them, a map is (batch, y, x, channel)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cnn_lab.fast.kernels import batch_norm, convolution, dense, pixels, pooling
from cnn_lab.fast.kernels.lrn import Response
from cnn_lab.fast.kernels.pooling import Geometry, Window
from cnn_lab.fast.kernels.products import paired
from cnn_lab.fast.kernels.tiles import Sliding
from cnn_lab.network import layers, network

Operation = Callable[[Tensor], Tensor]

MAX_POOL_KERNEL = 5
MAX_FP32_MULTIPLICATIONS = 2**23  # in a smaller dense layer, bf16 saves less than rounding costs


@dataclass(frozen=True)
class Sequence:
    operations: list[Operation]

    def __call__(self, x: Tensor) -> Tensor:
        for operation in self.operations:
            x = operation(x)
        return x


@dataclass(frozen=True)
class Normalize:
    module: network.Normalize
    rounded: bool
    """True before a convolution, which would round its input under autocast anyway."""

    def __call__(self, images: Tensor) -> Tensor:
        given = None
        if self.module.mode != "per_image":
            given = torch.stack([self.module.mean, 1 / self.module.std])
        return pixels.standardise(images, given, precision() if self.rounded else torch.float32)


@dataclass(frozen=True)
class Conv:
    """A block's convolution alone, and then any max pool."""

    block: layers.Conv
    window: Window | None = None

    def __call__(self, x: Tensor) -> Tensor:
        block, dtype = self.block, precision()
        (out, before, _), filters = block.sliding, block.weight.permute(0, 2, 3, 1)
        if block.stride == block.groups == 1:
            geometry = Geometry(block.kernel, out, before[0], self.window)
            threads = torch.get_num_threads()
            if method := convolution.choose(x.shape, len(block.weight), geometry, dtype, threads):
                return method(x.to(dtype), filters, block.bias, geometry)
        sliding, given = Sliding(block.kernel, block.stride, before, out), x.to(native_precision())
        if method := convolution.choose_other(given, len(filters), block.groups, sliding):
            x = method(given, filters.contiguous(), block.bias)
        else:
            x = _channels_first(block.convolve, x)
        return pooling.LrnPool.apply(x, None, self.window) if self.window else x


@dataclass(frozen=True)
class LrnPool:
    """Local response normalisation, a max pool, or the one and then the other."""

    response: Response | None
    window: Window | None

    def __call__(self, x: Tensor) -> Tensor:
        return pooling.LrnPool.apply(x, self.response, self.window)


@dataclass(frozen=True)
class BatchNorm:
    norm: nn.BatchNorm1d | nn.BatchNorm2d
    activation: str = "none"

    def __call__(self, x: Tensor) -> Tensor:
        norm = self.norm
        if not batch_norm.suits(x, norm):
            return layers.ACTIVATIONS[self.activation](_channels_first(norm, x))
        return batch_norm.BatchNorm.apply(x, norm.weight, norm.bias, norm, self.activation, None)


@dataclass(frozen=True)
class Activation:
    name: str

    def __call__(self, x: Tensor) -> Tensor:
        return layers.ACTIVATIONS[self.name](x)


@dataclass(frozen=True)
class Dense:
    """A whole dense block, with its norm and its activation."""

    block: layers.Dense

    def __call__(self, x: Tensor) -> Tensor:
        block, x = self.block, x.flatten(1)
        dtype = native_precision()
        if dense.suits(len(x), len(block.weight), x.shape[1], dtype):
            x = dense.Dense.apply(x.to(dtype).contiguous(), block.weight)
            return block.finish(x if block.bias is None else x + block.bias)
        if len(x) * block.multiplications > MAX_FP32_MULTIPLICATIONS:
            return block(x)
        with torch.autocast("cpu", enabled=False):
            return block(x.float())


@dataclass(frozen=True)
class Dropout:
    """Takes four 16-bit draws from each random number, which is seven times as fast as torch."""

    block: layers.Dropout

    def __call__(self, x: Tensor) -> Tensor:
        if not self.block.training:
            return x
        dropped = min(round(self.block.rate * 2**16), 2**16 - 1)
        numbers = x.new_empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        kept = numbers.view(torch.int16)[: x.numel()].view(x.shape) >= dropped - 2**15
        return x * kept.view(torch.uint8).to(x.dtype).mul_(2**16 / (2**16 - dropped))


@dataclass(frozen=True)
class Residual:
    body: Operation
    projection: nn.Module | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.body(x) + (
            x if self.projection is None else _channels_first(self.projection, x)
        )


@dataclass(frozen=True)
class Plain:
    """A block that has no faster equivalent."""

    block: layers.Block

    def __call__(self, x: Tensor) -> Tensor:
        return _channels_first(self._checked, x)

    def _checked(self, x: Tensor) -> Tensor:
        # The kernels after this block are compiled for its declared shape, and check no bounds.
        x = self.block(x)
        if x.shape[1:] != self.block.out_shape:
            raise self.block.refuse(
                f"gave shape {self.block.out_shape} at first, and now {tuple(x.shape[1:])}. "
                "Give it one shape, or set trainer.fast_kernels=false."
            )
        return x


def precision() -> torch.dtype:
    return torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32


def native_precision() -> torch.dtype:
    """fp32 also where bf16 is asked for, but would have to be emulated."""
    return torch.bfloat16 if paired(precision()) else torch.float32


def _channels_first(forward: Operation, x: Tensor) -> Tensor:
    """Call plain code, which indexes a map as (batch, channel, y, x)."""
    return to_channels_last(forward(to_channels_first(x)))


def to_channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2) if x.dim() == 4 else x


def to_channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous() if x.dim() == 4 else x
