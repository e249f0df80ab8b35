"""A frozen vision transformer, as four kernels for each block, on weights that are packed once."""

import math
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cnn_lab.fast.kernels.attention import attention
from cnn_lab.fast.kernels.products import paired
from cnn_lab.fast.kernels.quantised import Linear, narrowest, pack
from cnn_lab.fast.kernels.vectors import LANES, NEON
from cnn_lab.fast.operations import precision, to_channels_first
from cnn_lab.network.pretrained import Pretrained


class Layer(NamedTuple):
    qkv: Linear
    projection: Linear
    expansion: Linear
    contraction: Linear
    activation: str | None
    heads: int


class Packed(NamedTuple):
    version: object
    patches: Linear
    layers: list[Layer]


_packed: "weakref.WeakKeyDictionary[Pretrained, Packed]" = weakref.WeakKeyDictionary()


def suits(backbone: Pretrained) -> bool:
    """Whether it is frozen, and made of timm's usual transformer blocks with nothing added."""
    from timm import layers
    from timm.models.vision_transformer import Block, VisionTransformer

    def is_usual(block: Any) -> bool:
        attention, mlp = block.attn, block.mlp
        if (type(attention), type(mlp)) != (layers.Attention, layers.Mlp):
            return False
        extras = [attention.q_norm, attention.k_norm, attention.norm, mlp.norm]
        return (
            all(isinstance(extra, nn.Identity) for extra in extras)
            and {type(block.norm1), type(block.norm2)} <= {nn.LayerNorm, layers.LayerNorm}
            and getattr(attention, "gate", None) is None
            and attention.head_dim % LANES == 0
            and _activation(mlp.act) is not None
        )

    model: Any = backbone.module
    return (
        backbone.lr_scale == 0
        and not NEON  # it has no integer kernels, and in floats Apple's matrix units are faster
        and type(model) is VisionTransformer
        and type(model.patch_embed) is layers.PatchEmbed
        and not model.patch_embed.dynamic_img_pad
        and all(type(block) is Block and is_usual(block) for block in model.blocks)
    )


def _activation(module: nn.Module) -> str | None:
    name = type(module).__name__ + getattr(module, "approximate", "").title().replace("None", "")
    return {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu"}.get(name)


@dataclass(frozen=True)
class FrozenTransformer:
    """It computes in integers if `quantise` is set, or under autocast."""

    backbone: Pretrained
    quantise: bool = False

    def __call__(self, pixels: Tensor) -> Tensor:
        weights = list(self.backbone.parameters())
        if any(weight.requires_grad for weight in weights):
            return self.backbone(to_channels_first(pixels))
        bits = narrowest() if self.quantise or precision() == torch.bfloat16 else 32
        # The packed weights are copies, so they are made again if a weight changes.
        version = bits, [(weight.data_ptr(), weight._version) for weight in weights]
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if (packed := _packed.get(self.backbone)) is None or packed.version != version:
                packed = _packed[self.backbone] = Packed(version, *_pack(self.backbone, bits))
            return _run(self.backbone.module, packed, pixels)


def _pack(backbone: Pretrained, bits: int) -> tuple[Linear, list[Layer]]:
    def layer(linear: Any, norm: Any = None, factors: Tensor | None = None) -> Linear:
        return pack(linear.weight, linear.bias, bits, norm, factors)

    def block(block: Any) -> Layer:
        attention, mlp = block.attn, block.mlp
        factors = torch.ones_like(attention.qkv.weight[:, 0])
        factors[: len(factors) // 3] = attention.scale * math.log2(math.e)
        return Layer(
            qkv=layer(attention.qkv, block.norm1, factors),
            projection=layer(attention.proj, factors=getattr(block.ls1, "gamma", None)),
            expansion=layer(mlp.fc1, block.norm2),
            contraction=layer(mlp.fc2, factors=getattr(block.ls2, "gamma", None)),
            activation=_activation(mlp.act),
            heads=attention.num_heads,
        )

    model: Any = backbone.module
    conv = model.patch_embed.proj
    filters = conv.weight / backbone.std  # so that the first product standardises the pixels too
    bias = (0 if conv.bias is None else conv.bias) - (filters * backbone.mean).sum((1, 2, 3))
    patches = pack(filters.permute(0, 2, 3, 1).flatten(1), bias, max(bits, 16))
    return patches, [block(each) for each in model.blocks]


def _run(model: Any, packed: Packed, pixels: Tensor) -> Tensor:
    x = _embed(model, packed.patches, pixels)
    batch, tokens, width = x.shape
    x, first = x.flatten(0, 1), packed.layers[0]
    rough = first.qkv.bits == 8
    dtype = torch.bfloat16 if rough and paired(torch.bfloat16) else torch.float32
    qkv = x.new_empty(
        batch, tokens, 3, first.heads, first.qkv.units // 3 // first.heads, dtype=dtype
    )
    attended, halfway = torch.empty_like(qkv[:, :, 0]), torch.empty_like(x)
    for layer in packed.layers:
        layer.qkv(x, out=qkv.view(len(x), -1))
        attention(qkv, attended, rough)
        if layer is packed.layers[-1] and model.global_pool == "token" and model.attn_pool is None:
            attended, x = attended[:, 0].contiguous(), x[::tokens].contiguous()  # the class token
            halfway = halfway[:batch]
        layer.projection(attended.view(len(x), -1), out=halfway, residual=x)
        layer.expansion(halfway, x, halfway, layer.activation, then=layer.contraction)
    return model.forward_head(model.norm(x.view(batch, -1, width)))


def _embed(model: Any, linear: Linear, pixels: Tensor) -> Tensor:
    embed, (height, width) = model.patch_embed, model.patch_embed.patch_size
    patches = pixels.unfold(1, height, height).unfold(2, width, width).permute(0, 1, 2, 4, 5, 3)
    x = pixels.new_empty(*patches.shape[:3], linear.units)
    linear(patches.flatten(3).flatten(0, 2).contiguous(), out=x.view(-1, linear.units))
    x = embed.norm(x.flatten(1, 2) if embed.flatten else x)
    return model.norm_pre(model._pos_embed(x)).contiguous()
