"""The declared network: pixels in, logits out."""

import math

import psutil
import torch
from torch import Tensor, nn

from cnn_lab.network.chains import Chain, name_projections_apart
from cnn_lab.network.layers import BYTES_PER_VALUE, Block, Conv, Dropout, flatten
from cnn_lab.settings.model import ModelSettings
from cnn_lab.system.errors import UserError

COPIES_IN_TRAINING = 4  # of each parameter: its value, its gradient and two moments


class Normalize(nn.Module):
    """The one preprocessing step: (batch, height, width, 3) in 0–255 becomes a feature map."""

    mean: Tensor
    std: Tensor

    def __init__(self, mode: str) -> None:
        super().__init__()
        self.mode = mode
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("std", torch.full((3,), 255.0))

    def fit(self, images: Tensor) -> None:
        if self.mode == "dataset":
            std, mean = torch.std_mean(images.float(), dim=(0, 1, 2), correction=0)
            self.mean.copy_(mean)
            self.std.copy_(std.clamp(min=1))

    def forward(self, images: Tensor) -> Tensor:
        x = images.to(self.mean.dtype)
        if self.mode == "per_image":
            x = x - x.mean((1, 2, 3), keepdim=True)
            std = x.square().mean((1, 2, 3), keepdim=True).sqrt()
            x = x / std.clamp(min=math.prod(x.shape[1:]) ** -0.5)
        else:
            x = (x - self.mean) / self.std
        return x.permute(0, 3, 1, 2)


class Network(nn.Module):
    """Built with its weights unset: call `initialise`, or load stored ones."""

    def __init__(self, settings: ModelSettings, classes: int) -> None:
        super().__init__()
        self.image_size = settings.size
        self.inherits = settings.init_from is not None
        self.normalize = Normalize(settings.normalize)
        *body, last = settings.blocks
        self.blocks = Chain(
            [*body, last.model_copy(update={"units": classes})], (3, *settings.size)
        )
        name_projections_apart(self.blocks)
        self.check_memory(batch_size=1, copies=1)
        for block in self.leaves().values():
            if block.lr_scale == 0:
                block.requires_grad_(False).eval()

    def leaves(self, start: int = 0, stop: int | None = None) -> dict[str, Block]:
        """The blocks that hold no others, in order; each parameter belongs to exactly one."""
        modules = (module for block in self.part(start, stop) for module in block.modules())
        blocks = (module for module in modules if isinstance(module, Block))
        return {block.name: block for block in blocks if block.kind not in ("residual", "repeat")}

    @property
    def size(self) -> int:
        return sum(block.size for block in self.leaves().values())

    def initialise(self, images: Tensor) -> None:
        """Set the starting weights; what depends on the data is measured on `images`."""
        self.normalize.fit(images)
        for block in self.leaves().values():
            if not (self.inherits and block.kind == "pretrained"):  # no download is needed then
                block.initialise()
            if isinstance(block, Conv) and block.init.type == "whiten":
                block.whiten(self.normalize(images))

    def check_memory(self, batch_size: int, copies: int = COPIES_IN_TRAINING) -> None:
        values = 3 * self.image_size.pixels + sum(
            math.prod(b.out_shape) for b in self.leaves().values()
        )
        needed = BYTES_PER_VALUE * (self.size * copies + values * batch_size)
        present = psutil.virtual_memory().total
        if needed > present:
            raise UserError(
                f"The model needs at least {needed / 1e9:,.0f} GB, and this machine has "
                f"{present / 1e9:,.0f} GB. Lower data.batch_size or model.image_size, or narrow "
                "model.blocks."
            )

    def frozen_blocks(self) -> int:
        """How many of the first blocks give an image the same output at every step."""
        for count, block in enumerate(self.blocks):
            learns = any(parameter.requires_grad for parameter in block.parameters())
            if learns or any(isinstance(part, Dropout) for part in block.modules()):
                return count
        return len(self.blocks)

    def part(self, start: int = 0, stop: int | None = None) -> list[Block]:
        """A slice of the outermost blocks."""
        return [block for block in self.blocks if isinstance(block, Block)][start:stop]

    def features(self, images: Tensor) -> Tensor:
        """What the last block is given for each image, as (batch, values)."""
        return flatten(self(images, stop=-1))

    def head(self, features: Tensor) -> Tensor:
        return self.blocks[-1](features)

    def forward(self, x: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        """From images to logits, or through a slice of the blocks."""
        if start == 0:
            x = self.normalize(x)
        for block in self.part(start, stop):
            x = block(x)
        return x
