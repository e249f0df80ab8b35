"""Blocks whose code lives elsewhere: a timm backbone, or a user's own module."""

import inspect
import pkgutil
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from cnn_lab.network.convolution import make_safe
from cnn_lab.network.layers import Block, Shape
from cnn_lab.settings import blocks as spec
from cnn_lab.system.errors import import_extra, suggest


class Foreign(Block):
    def adopt(self, module: nn.Module) -> None:
        """Learn the output's shape and the arithmetic by running the module once."""
        self.module = module
        make_safe(module)
        try:
            with torch.no_grad(), FlopCounterMode(display=False) as counter:
                self.out_shape = tuple(module.eval()(torch.zeros(1, *self.in_shape)).shape[1:])
        except Exception as error:
            raise self.refuse(f"fails on an input of shape {self.in_shape}: {error}") from error
        if len(self.out_shape) not in (1, 3):
            raise self.refuse(f"gives shape {self.out_shape}, not flat values or a feature map.")
        self.multiplications = counter.get_total_flops() // 2
        self.train()

    def train(self, mode: bool = True) -> Self:
        # A frozen block keeps its batch statistics too.
        return super().train(mode and self.lr_scale > 0)

    def forward(self, x: Tensor) -> Tensor:
        return self.module(x)


class Module(Foreign):
    def __init__(self, settings: spec.Module, in_shape: Shape) -> None:
        super().__init__(settings, in_shape)
        try:
            factory = pkgutil.resolve_name(settings.path)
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


class Pretrained(Foreign):
    mean: Tensor
    std: Tensor

    def __init__(self, settings: spec.Pretrained, in_shape: Shape) -> None:
        super().__init__(settings, in_shape)
        self.settings = settings
        backbone = self._create(pretrained=False)  # stored runs open without the hub
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(backbone.pretrained_cfg[key]).view(3, 1, 1))
        self.adopt(backbone.to(memory_format=torch.channels_last))

    def _create(self, pretrained: bool) -> Any:
        timm = import_extra("timm", "pretrained")
        name = self.settings.model
        if not timm.is_model(name):
            raise self.refuse(f"timm has no model {name}. {suggest(name, timm.list_models())}")
        try:
            # Transformers are built for one size, and timm resamples their position embeddings.
            fixed = getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False)
            size = {"img_size": self.in_shape[1:]} if fixed else {}
            return timm.create_model(name, pretrained=pretrained, num_classes=0, **size)
        except Exception as error:
            raise self.refuse(
                f"cannot load {name}: {error}\nCheck the name, and access to huggingface.co."
            ) from error

    def initialise(self) -> None:
        if self.settings.download:
            self.module.load_state_dict(self._create(pretrained=True).state_dict())

    def forward(self, x: Tensor) -> Tensor:
        return self.module((x - self.mean) / self.std)
