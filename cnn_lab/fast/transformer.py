"""A frozen vision transformer, on oneDNN's products with weights that are packed once.

Each product also does what follows it: the GELU, or the layer scale and the residual sum.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cnn_lab.fast.operations import precision, to_channels_first
from cnn_lab.network.pretrained import Pretrained

USUAL_ROWS = 2048  # oneDNN picks the weights' layout for about this many tokens in a batch

Packed = tuple[Tensor, Tensor]


class Layer(NamedTuple):
    block: Any
    qkv: Packed
    projection: Packed
    expansion: Packed
    contraction: Packed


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
            and getattr(attention, "gate", None) is None
            and type(mlp.act) in (nn.GELU, layers.GELU)
            and getattr(mlp.act, "approximate", "none") == "none"
        )

    model: Any = backbone.module
    return (
        backbone.lr_scale == 0
        and torch.backends.mkldnn.is_available()
        and type(model) is VisionTransformer
        and all(type(block) is Block and is_usual(block) for block in model.blocks)
    )


class FrozenTransformer:
    def __init__(self, backbone: Pretrained) -> None:
        self.backbone = backbone
        self._packed: dict[object, list[Layer]] = {}

    def __call__(self, pixels: Tensor) -> Tensor:
        model: Any = self.backbone.module
        pixels, dtype = to_channels_first(pixels), precision()
        weights = list(model.parameters())
        if any(weight.requires_grad for weight in weights) or not _has_products(dtype):
            return self.backbone(pixels)
        # The packed weights are copies, so they are made again if a weight changes.
        key = (dtype, sum(weight._version for weight in weights))
        if key not in self._packed:
            self._packed = {key: [_pack(block, dtype) for block in model.blocks]}
        x = model.norm_pre(model._pos_embed(model.patch_embed(self.backbone.standardise(pixels))))
        *body, last = self._packed[key]
        with torch.autocast("cpu", enabled=False):
            x = x.to(dtype)
            for layer in body:
                x = _apply(layer, x, tokens=x.shape[1])
            class_token_only = model.global_pool == "token" and model.attn_pool is None
            x = _apply(last, x, tokens=1 if class_token_only else x.shape[1])
            return model.forward_head(model.norm(x.float()))


def _has_products(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _pack(block: Any, dtype: torch.dtype) -> Layer:
    def pack(linear: nn.Linear, factors: Tensor | None = None) -> Packed:
        weight: Tensor = linear.weight
        bias: Tensor = torch.zeros(len(weight)) if linear.bias is None else linear.bias
        if factors is not None:
            weight, bias = weight * factors[:, None], bias * factors
        return torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), USUAL_ROWS), bias.to(dtype)

    attention, mlp = block.attn, block.mlp
    scales = torch.tensor([attention.scale, 1, 1]).repeat_interleave(attention.proj.in_features)
    return Layer(
        block,
        qkv=pack(attention.qkv, scales),
        projection=pack(attention.proj, getattr(block.ls1, "gamma", None)),
        expansion=pack(mlp.fc1),
        contraction=pack(mlp.fc2, getattr(block.ls2, "gamma", None)),
    )


def _apply(layer: Layer, x: Tensor, tokens: int) -> Tensor:
    """One block on (batch, token, channel). Only the first `tokens` are given back."""
    linear, block = torch.ops.mkldnn._linear_pointwise, layer.block
    qkv = linear(block.norm1(x), *layer.qkv, "none", [], "")
    queries, keys, values = qkv.unflatten(2, (3, block.attn.num_heads, -1)).permute(2, 0, 3, 1, 4)
    # On a few hundred tokens, two plain products are faster than torch's fused attention.
    attended = (queries[:, :, :tokens] @ keys.mT).softmax(-1) @ values
    attended = attended.transpose(1, 2).flatten(2).contiguous()
    x = linear.binary(attended, x[:, :tokens].contiguous(), *layer.projection, "add")
    hidden = linear(block.norm2(x), *layer.expansion, "gelu", [], "none")
    return linear.binary(hidden, x, *layer.contraction, "add")
