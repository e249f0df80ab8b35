"""Torch's convolution, kept away from a case that corrupts memory.

On CPUs with only AVX2, oneDNN writes past its workspace in the weight gradient of a strided 1×1
convolution on fewer than 8 channels (uxlfoundation/oneDNN#6035).
"""

import torch.nn.functional as F
from torch import Tensor, nn

Pair = tuple[int, int]
SAFE_CHANNELS = 8


def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, groups: int
) -> Tensor:
    if _is_unsafe(weight, stride):
        # A 1×1 filter reads one pixel, so dropping the skipped pixels first gives the same sums.
        if any(padding):
            x = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
        x, stride, padding = x[:, :, :: stride[0], :: stride[1]], (1, 1), (0, 0)
    return F.conv2d(x, weight, bias, stride, padding, groups=groups)


def make_safe(module: nn.Module) -> None:
    """Send the unsafe convolutions inside other people's modules through `conv2d`."""
    for conv in module.modules():
        if type(conv) is not nn.Conv2d or conv.padding_mode != "zeros":
            continue
        if _is_unsafe(conv.weight, conv.stride):
            conv.__class__ = _SafeConv2d


def _is_unsafe(weight: Tensor, stride: tuple[int, ...]) -> bool:
    return weight.shape[2:] == (1, 1) and max(stride) > 1 and weight.shape[1] < SAFE_CHANNELS


class _SafeConv2d(nn.Conv2d):
    stride: Pair
    padding: Pair

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(x, self.weight, self.bias, self.stride, self.padding, self.groups)
