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
    vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if work < MIN_MULTIPLICATIONS or not vectors or hardware.openmp() is None:
        return network
    from cnn_lab.network.rewrite import rewrite  # imports the compiler

    rewritten = rewrite(network)
    modules = {module: dict(module._modules) for module in network.modules()}

    def forward(images: Tensor) -> Tensor:
        # The rewrite calls no hooks, and would not notice that a block was replaced.
        usual = _usual(network, images) and all(
            m._modules == children
            and not (m._forward_hooks or m._forward_pre_hooks or m._backward_hooks)
            for m, children in modules.items()
        )
        return rewritten(images) if usual else network(images)

    return forward


def _usual(network: Network, images: Tensor) -> bool:
    """Whether this is a call that the kernels were written for."""
    mean, side = network.normalize.mean, network.image_size
    return (
        not (torch.jit.is_tracing() or torch.compiler.is_compiling())
        and images.is_cpu
        and images.dtype in (torch.uint8, torch.float32)
        and images.shape[1:] == (side, side, 3)
        and images.numel() > 0
        and not images.requires_grad
        and (mean.is_cpu and mean.dtype == torch.float32)
        and torch.get_autocast_dtype("cpu") == torch.bfloat16
    )
