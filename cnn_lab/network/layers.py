"""The plain module of each simple block. These define the network; faster paths must equal them.

A feature map is (batch, channels, height, width), stored channels-last. A `Shape` omits the batch.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cnn_lab.network.convolution import Pair, conv2d
from cnn_lab.settings import blocks as spec
from cnn_lab.settings.size import Size
from cnn_lab.system.errors import UserError

Shape = tuple[int, ...]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "elu": F.elu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "none": lambda x: x,
}
BYTES_PER_VALUE = 4


class Sliding(NamedTuple):
    """How a window moves over a map: the output's size, and the padding of each axis."""

    out: Size
    before: Pair
    odd: Pair
    """1 where the padding is uneven. That extra pixel goes at the end."""


class Block(nn.Module):
    """A module that knows its shapes. Making one reserves memory; `initialise` first touches it."""

    def __init__(self, settings: spec.BlockSettings, in_shape: Shape) -> None:
        super().__init__()
        self.name = settings.name
        self.kind = settings.type
        self.activation: str = getattr(settings, "activation", "none")
        self.lr_scale: float = getattr(settings, "lr_scale", 1.0)
        self.in_shape = self.out_shape = in_shape
        self.multiplications = 0  # for one image

    @property
    def output(self) -> str:
        """`out_shape` as people write it: height × width × channels."""
        return "×".join(map(str, (*self.out_shape[1:], self.out_shape[0])))

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def initialise(self) -> None:
        """Set the starting weights."""

    def train(self, mode: bool = True) -> Self:
        # A frozen block keeps its batch statistics too.
        return super().train(mode and self.lr_scale > 0)

    def activate(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](x)

    def refuse(self, problem: str) -> UserError:
        return UserError(f"model.blocks.{self.name}: {problem}")

    def require_map(self) -> None:
        if len(self.in_shape) != 3:
            raise self.refuse(
                f"a {self.kind} block needs a feature map, not {self.in_shape[0]} flat values. "
                "Move it before the first dense or global_pool block."
            )

    def slide(self, kernel: int, stride: int, padding: spec.Padding) -> Sliding:
        self.require_map()
        size = Size.of(self.in_shape[1:])
        if padding == "same":
            out = Size(*(math.ceil(side / stride) for side in size))
            down, across = (
                max(0, (o - 1) * stride + kernel - i) for o, i in zip(out, size, strict=True)
            )
            return Sliding(out, (down // 2, across // 2), (down % 2, across % 2))
        if kernel > min(size):
            raise self.refuse(
                f"kernel {kernel} does not fit its {size} input. "
                "Use a smaller kernel, padding: same, or a larger model.image_size."
            )
        return Sliding(Size(*((side - kernel) // stride + 1 for side in size)), (0, 0), (0, 0))


class Layer(Block):
    """What conv and dense blocks share: weights, an optional batch norm, the activation."""

    def reserve(self, settings: spec.Layer, *shape: int) -> None:
        if math.prod(shape) * BYTES_PER_VALUE > psutil.virtual_memory().total:
            raise self.refuse(
                f"its {math.prod(shape):,} weights do not fit in this machine's memory. "
                "Make it narrower, or pool before it."
            )
        layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        self.weight = nn.Parameter(torch.empty(shape, memory_format=layout))
        has_bias = settings.bias and not settings.batch_norm  # the norm brings its own
        self.bias = nn.Parameter(torch.empty(shape[0])) if has_bias else None
        self.norm = _batch_norm(self.out_shape) if settings.batch_norm else None
        self.init = settings.init
        self.multiplications = math.prod(shape) * math.prod(self.out_shape[1:])

    @torch.no_grad()
    def initialise(self) -> None:
        gain = 1 if self.activation == "none" else 2
        std = self.init.std or math.sqrt(gain / self.weight[0].numel())
        nn.init.trunc_normal_(self.weight, std=std, a=-2 * std, b=2 * std)
        if self.init.type == "identity":
            first = self.weight[: self.weight.shape[1]]
            nn.init.dirac_(first) if first.dim() == 4 else nn.init.eye_(first)
        if (bias := self.bias if self.norm is None else self.norm.bias) is not None:
            bias.fill_(self.init.bias)

    def finish(self, x: Tensor) -> Tensor:
        return self.activate(x if self.norm is None else self.norm(x))


class Conv(Layer):
    def __init__(self, settings: spec.Conv, in_shape: Shape) -> None:
        super().__init__(settings, in_shape)
        self.kernel, self.stride = settings.kernel, settings.stride
        self.sliding = self.slide(self.kernel, self.stride, settings.padding)
        self.groups = in_shape[0] if settings.groups == "depthwise" else settings.groups
        if in_shape[0] % self.groups or settings.channels % self.groups:
            raise self.refuse(
                f"{self.groups} groups must divide both its {in_shape[0]} input channels and its "
                f"{settings.channels} channels. Change groups or channels."
            )
        self.out_shape = (settings.channels, *self.sliding.out)
        self.reserve(
            settings, settings.channels, in_shape[0] // self.groups, self.kernel, self.kernel
        )

    @torch.no_grad()
    def whiten(self, x: Tensor) -> None:
        """Make the filters the scaled eigenvectors of the patches of `x`, and their negatives."""
        _, (top, left), (down, right) = self.sliding
        patches = F.unfold(x, self.kernel, padding=(top + down, left + right), stride=self.kernel)
        patches = patches.mT.flatten(0, 1).double()
        variances, axes = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (axes / (variances + 5e-4).sqrt()).T.flip(0)  # the strongest first
        filters = torch.stack([filters, -filters], 1).reshape(-1, *self.weight.shape[1:])
        self.weight[: len(filters)] = filters[: len(self.weight)]

    def convolve(self, x: Tensor) -> Tensor:
        _, before, (down, right) = self.sliding
        if down or right:
            x = F.pad(x, (0, right, 0, down))
        return conv2d(x, self.weight, self.bias, self.stride, before, groups=self.groups)

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(self.convolve(x))


class Dense(Layer):
    def __init__(self, settings: spec.Dense, in_shape: Shape) -> None:
        super().__init__(settings, in_shape)
        assert settings.units is not None
        self.out_shape = (settings.units,)
        self.reserve(settings, settings.units, math.prod(in_shape))

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(F.linear(flatten(x), self.weight, self.bias))


def flatten(x: Tensor) -> Tensor:
    """A map's values by height, width and channel, which costs nothing in this layout."""
    return x.permute(0, 2, 3, 1).flatten(1) if x.dim() == 4 else x


class Pool(Block):
    def __init__(self, settings: spec.Pool, in_shape: Shape) -> None:
        super().__init__(settings, in_shape)
        self.kernel, self.stride = settings.kernel, settings.stride or settings.kernel
        self.sliding = self.slide(self.kernel, self.stride, settings.padding)
        self.out_shape = (in_shape[0], *self.sliding.out)

    def forward(self, x: Tensor) -> Tensor:
        # Torch pads both ends alike. Ceil mode adds the odd pixel, except at stride 1, where
        # padding more and dropping the first window does.
        _, (top, left), odd = self.sliding
        rows, columns = odd if self.stride == 1 else (0, 0)
        window = (self.kernel, self.stride, (top + rows, left + columns))
        if self.kind == "max_pool":
            x = F.max_pool2d(x, *window, ceil_mode=any(odd))
        else:
            x = F.avg_pool2d(x, *window, ceil_mode=any(odd), count_include_pad=False)
        return x[:, :, rows:, columns:] if rows or columns else x


class GlobalPool(Block):
    def __init__(self, settings: spec.GlobalPool, in_shape: Shape) -> None:
        super().__init__(settings, in_shape)
        self.require_map()
        self.mode = settings.mode
        self.out_shape = in_shape[:1]

    def forward(self, x: Tensor) -> Tensor:
        if self.mode == "max":
            return F.max_pool2d(x, self.in_shape[1:]).flatten(1)
        return x.permute(0, 2, 3, 1).mean((1, 2))  # so that its gradient is channels-last too


class Lrn(Block):
    band: Tensor
    MAX_CHANNELS = 8192

    def __init__(self, settings: spec.Lrn, in_shape: Shape) -> None:
        super().__init__(settings, in_shape)
        self.require_map()
        if in_shape[0] > self.MAX_CHANNELS:
            raise self.refuse(f"lrn takes at most {self.MAX_CHANNELS} channels. Use fewer.")
        self.settings = settings
        # The sum over a window of channels is a product with a band matrix.
        ones = torch.ones(in_shape[0], in_shape[0])
        band = ones.triu_(-settings.radius).tril_(settings.radius)
        self.register_buffer("band", band, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1)
        total = self.settings.bias + self.settings.alpha * (x.square() @ self.band)
        return (x * total.pow(-self.settings.beta)).permute(0, 3, 1, 2)


def _batch_norm(shape: Shape, momentum: float = 0.1) -> nn.BatchNorm1d | nn.BatchNorm2d:
    return (nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(shape[0], momentum=momentum)


class BatchNorm(Block):
    def __init__(self, settings: spec.BatchNorm, in_shape: Shape) -> None:
        super().__init__(settings, in_shape)
        self.norm = _batch_norm(in_shape, settings.momentum)
        self.norm.weight.requires_grad_(settings.scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.activate(self.norm(x))


class GroupNorm(Block):
    def __init__(self, settings: spec.GroupNorm, in_shape: Shape) -> None:
        super().__init__(settings, in_shape)
        if in_shape[0] % settings.groups:
            raise self.refuse(
                f"{settings.groups} groups do not divide its {in_shape[0]} channels. Change groups."
            )
        self.norm = nn.GroupNorm(settings.groups, in_shape[0])

    def forward(self, x: Tensor) -> Tensor:
        return self.activate(self.norm(x))


class Activation(Block):
    def forward(self, x: Tensor) -> Tensor:
        return self.activate(x)


class Dropout(Block):
    def __init__(self, settings: spec.Dropout, in_shape: Shape) -> None:
        super().__init__(settings, in_shape)
        self.rate = settings.rate

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.rate, self.training)
