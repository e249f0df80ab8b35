"""The fast path: the declared network, rewritten from its shapes and the hardware."""

from collections.abc import Callable

import torch
from torch import Tensor

from cnn_lab import hardware
from cnn_lab.network.network import Network

MIN_MULTIPLICATIONS = 1_000_000  # for one image; a smaller network is not worth compiling for


def accelerate(network: Network) -> Callable[[Tensor], Tensor]:
    """A faster equivalent of `network.forward` that shares its parameters."""
    work = sum(block.multiplications for block in network.leaves().values())
    if work < MIN_MULTIPLICATIONS or hardware.openmp_parallel() is None:
        return network
    from cnn_lab.network.rewrite import rewrite  # imports the compiler

    rewritten = rewrite(network)

    def forward(images: Tensor) -> Tensor:
        suitable = images.is_cpu and network.normalize.mean.dtype == torch.float32
        return rewritten(images) if suitable else network(images)

    return forward
