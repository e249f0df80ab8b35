"""The fast path: the declared network, rewritten from its shapes and the hardware."""

from collections.abc import Callable

from torch import Tensor

from cnn_lab.network.network import Network


def accelerate(network: Network) -> Callable[[Tensor], Tensor]:
    """A faster equivalent of `network.forward` that shares its parameters."""
    return network
