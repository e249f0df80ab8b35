"""Torch's convolution, kept away from two cases in which oneDNN goes wrong.

- A map narrower than the stride: in bf16, the weight gradient holds uninitialised memory.
- A strided 1×1 convolution on fewer than 8 channels: with only AVX2, the weight gradient writes
  past its workspace (uxlfoundation/oneDNN#6035).
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

Pair = tuple[int, int]
SAFE_CHANNELS = 8


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """Takes and gives what `F.conv2d` does."""
    x, (down, across) = input, _pair(stride)
    if weight.shape[2:] == (1, 1) and weight.shape[1] < SAFE_CHANNELS and down * across > 1:
        # A 1×1 filter reads one pixel, so dropping the skipped pixels first gives the same sums.
        top, left = (0, 0) if isinstance(padding, str) else _pair(padding)
        if top or left:
            x = F.pad(x, (left, left, top, top))
        return F.conv2d(x[..., ::down, ::across], weight, bias, groups=groups)
    if x.shape[-1] < across:
        # On so narrow a map, it costs little to compute every column and drop the skipped ones.
        return F.conv2d(x, weight, bias, (down, 1), padding, dilation, groups)[..., ::across]
    return F.conv2d(x, weight, bias, stride, padding, dilation, groups)


def _pair(value: int | Sequence[int]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


class SafeConvolutions(TorchFunctionMode):
    """Sends other people's convolutions through `conv2d`, whichever class or function runs them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (conv2d if func is torch.conv2d else func)(*args, **kwargs or {})
