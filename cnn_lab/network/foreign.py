"""Blocks whose code lives elsewhere. Here is what they share, and a user's own module."""

import inspect

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from cnn_lab.network.convolution import SafeConvolutions
from cnn_lab.network.layers import Block, Shape
from cnn_lab.settings import blocks as spec
from cnn_lab.system.own_code import resolve


class Foreign(Block):
    def adopt(self, module: nn.Module) -> None:
        """Learn the output's shape and the arithmetic by running the module once."""
        self.module = module
        try:
            with torch.enable_grad(), FlopCounterMode(display=False) as counter:
                self.out_shape = tuple(self.eval()(torch.zeros(1, *self.in_shape)).shape[1:])
        except Exception as error:
            raise self.refuse(f"fails on an input of shape {self.in_shape}: {error}") from error
        if len(self.out_shape) not in (1, 3):
            raise self.refuse(f"gives shape {self.out_shape}, not flat values or a feature map.")
        self.multiplications = counter.get_total_flops() // 2
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        with SafeConvolutions():
            return self.module(x)


class Module(Foreign):
    def __init__(self, settings: spec.Module, in_shape: Shape) -> None:
        super().__init__(settings, in_shape)
        try:
            factory = resolve(settings.path)
            wanted = inspect.signature(factory).parameters
            sizes = {key: in_shape[0] for key in ("in_channels", "in_features") if key in wanted}
            module = factory(**sizes | settings.args)
        except Exception as error:
            raise self.refuse(
                f"cannot make {settings.path}: {error}. Check the path, args and PYTHONPATH."
            ) from error
        if not isinstance(module, nn.Module):
            raise self.refuse(f"{settings.path} is not a torch.nn.Module.")
        self.adopt(module)
