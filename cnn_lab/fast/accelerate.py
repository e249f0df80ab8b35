"""The one place that chooses between the plain code and its faster equivalents."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cnn_lab.data.augment import Augment, Draws, apply_draws
from cnn_lab.fast.adam import CpuAdam
from cnn_lab.network import Network
from cnn_lab.system import hardware

MIN_MULTIPLICATIONS = 1_000_000  # for one image; a smaller network is not worth compiling for

_plain_adam = partial(torch.optim.Adam, fused=True)


@dataclass(frozen=True)
class Backend:
    """The parts of a step that have a faster equivalent."""

    forward: Callable[[Tensor], Tensor]
    augment: Augment = apply_draws
    adam: Callable[..., torch.optim.Optimizer] = _plain_adam


def accelerate(
    network: Network,
    enabled: bool = True,
    start: int = 0,
    stop: int | None = None,
    quantise: bool = False,
) -> Backend:
    """The fastest way to run `network` on this machine, or with `enabled` false, the plain way.

    It shares the network's parameters. A call that it was not written for runs the plain code.
    `start` and `stop` limit it to a slice of the blocks. `quantise` lets a frozen transformer
    compute in integers, as autocast does.
    """
    hardware.match_threads_to_openmp()  # training and scoring all pass here, fast or not
    plain = network if (start, stop) == (0, None) else partial(network, start=start, stop=stop)
    if not enabled:
        return Backend(plain)
    if not hardware.runs_kernels():
        return Backend(plain, adam=_adam)
    work = sum(block.multiplications for block in network.leaves(start, stop).values())
    forward = plain if work < MIN_MULTIPLICATIONS else _forward(network, start, stop, quantise)
    return Backend(forward, _augment, _adam)


def _adam(groups: list[dict[str, Any]], **options: Any) -> torch.optim.Optimizer:
    return (CpuAdam if groups[0]["params"][0].is_cpu else _plain_adam)(groups, **options)


def _augment(images: Tensor, labels: Tensor, draws: Draws, classes: int) -> tuple[Tensor, Tensor]:
    if not images.is_cpu or torch.compiler.is_compiling():
        return apply_draws(images, labels, draws, classes)
    from cnn_lab.fast.kernels import augment as kernels  # imports the compiler

    return kernels.augment(images, labels, draws, classes)


def _forward(
    network: Network, start: int, stop: int | None, quantise: bool
) -> Callable[[Tensor], Tensor]:
    from cnn_lab.fast.passes import rewrite  # imports the compiler

    rewritten = rewrite(network, start, stop, quantise)
    modules = {module: dict(module._modules) for module in network.modules()}
    shape = network.part(start)[0].in_shape if start else network.image_size.shape

    def forward(images: Tensor) -> Tensor:
        # The rewrite calls no hooks, and would not notice that a block was replaced.
        usual = _is_usual(network, images, shape) and all(
            m._modules == children
            and not (m._forward_hooks or m._forward_pre_hooks or m._backward_hooks)
            for m, children in modules.items()
        )
        return rewritten(images) if usual else network(images, start, stop)

    return forward


def _is_usual(network: Network, images: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether this is a call that the kernels were written for."""
    mean = network.normalize.mean
    return (
        not (torch.jit.is_tracing() or torch.compiler.is_compiling())
        and images.is_cpu
        and images.dtype in (torch.uint8, torch.float32)
        and images.shape[1:] == shape
        and images.numel() > 0
        and not images.requires_grad
        and (mean.is_cpu and mean.dtype == torch.float32)
        and torch.get_autocast_dtype("cpu") == torch.bfloat16
    )
