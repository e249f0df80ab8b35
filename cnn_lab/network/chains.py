"""A block list becomes a chain of modules; `residual` and `repeat` nest chains."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from cnn_lab.network import foreign, layers, pretrained
from cnn_lab.network.layers import Block, Shape
from cnn_lab.settings import blocks as spec
from cnn_lab.settings.model import walk
from cnn_lab.settings.size import Size


class Chain(nn.Sequential):
    """Blocks in order. The copies that `repeat` makes are named `conv1.1`, `conv1.2` and so on."""

    def __init__(self, blocks: Sequence[spec.BlockSettings], in_shape: Shape) -> None:
        super().__init__()
        self.out_shape = in_shape
        for settings in blocks:
            block = BLOCKS[type(settings)](settings, self.out_shape)
            # Not add_module, which refuses names that nn.Module has, such as `training`.
            self._modules[settings.name] = block
            self.out_shape = block.out_shape


class Repeat(Block):
    def __init__(self, settings: spec.Repeat, in_shape: Shape) -> None:
        super().__init__(settings, in_shape)
        self.copies = nn.Sequential()
        for number in range(1, settings.times + 1):
            chain = Chain(settings.blocks, self.out_shape)
            for block in chain.modules():
                if isinstance(block, Block):
                    name, dot, inner_numbers = block.name.partition(".")
                    block.name = f"{name}.{number}{dot}{inner_numbers}"
            self.copies.append(chain)
            self.out_shape = chain.out_shape

    def forward(self, x: Tensor) -> Tensor:
        return self.copies(x)


class Residual(Block):
    def __init__(self, settings: spec.Residual, in_shape: Shape) -> None:
        super().__init__(settings, in_shape)
        self.blocks = Chain(settings.blocks, in_shape)
        self.out_shape = self.blocks.out_shape
        self.projection = self._project() if self.out_shape != in_shape else None
        scales = {b.lr_scale for b in walk(settings.blocks) if isinstance(b, spec.Trainable)}
        if scales == {0}:  # a projection has no settings, so it is frozen with the blocks beside it
            for layer in self.modules():
                if isinstance(layer, layers.Layer):
                    layer.lr_scale = 0

    def _project(self) -> Block:
        name, width = f"{self.name}_projection", self.out_shape[0]
        if len(self.out_shape) == 1:
            return layers.Dense(
                spec.Dense(name=name, units=width, activation="none"), self.in_shape
            )
        size, out = Size.of(self.in_shape[1:]), Size.of(self.out_shape[1:])
        stride = max(math.ceil(size.height / out.height), math.ceil(size.width / out.width))
        if tuple(math.ceil(side / stride) for side in size) != out:
            raise self.refuse(
                f"no projection turns its {size} input into the {out} that its blocks give. "
                "Use padding: same inside a residual."
            )
        conv = spec.Conv(name=name, channels=width, kernel=1, stride=stride, activation="none")
        return layers.Conv(conv, self.in_shape)

    def forward(self, x: Tensor) -> Tensor:
        return self.activate(
            self.blocks(x) + (x if self.projection is None else self.projection(x))
        )


def name_projections_apart(chain: Chain) -> None:
    """Put `_` before a projection's name where the user has given a block the same one."""
    blocks = [module for module in chain.modules() if isinstance(module, Block)]
    for block in blocks:
        if isinstance(block, Residual) and (projection := block.projection) is not None:
            taken = {other.name for other in blocks if other is not projection}
            while projection.name in taken:
                projection.name = f"_{projection.name}"


BLOCKS: dict[type[spec.BlockSettings], Callable[[Any, Shape], Block]] = {
    spec.Conv: layers.Conv,
    spec.Dense: layers.Dense,
    spec.Pool: layers.Pool,
    spec.GlobalPool: layers.GlobalPool,
    spec.Lrn: layers.Lrn,
    spec.BatchNorm: layers.BatchNorm,
    spec.GroupNorm: layers.GroupNorm,
    spec.Activation: layers.Activation,
    spec.Dropout: layers.Dropout,
    spec.Residual: Residual,
    spec.Repeat: Repeat,
    spec.Pretrained: pretrained.Pretrained,
    spec.Module: foreign.Module,
}
