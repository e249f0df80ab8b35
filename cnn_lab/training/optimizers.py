"""Optimisers. Each parameter group carries `lr_scale`, its share of `optimizer.lr`."""

from typing import Any

import torch
from torch import nn

from cnn_lab.network import Network
from cnn_lab.settings.training import Adam, AdamW, AnyOptimizer, Sgd


def build_optimizer(settings: AnyOptimizer, network: Network) -> torch.optim.Optimizer:
    groups = _groups(network, settings.weight_decay)
    match settings:
        case Adam() | AdamW():
            kind = torch.optim.Adam if settings.type == "adam" else torch.optim.AdamW
            return kind(groups, settings.lr, settings.betas, fused=True)
        case Sgd():
            nesterov = settings.nesterov and settings.momentum > 0
            return torch.optim.SGD(
                groups, settings.lr, settings.momentum, nesterov=nesterov, fused=True
            )
    raise NotImplementedError


def _groups(network: Network, weight_decay: float) -> list[dict[str, Any]]:
    """Biases and norms' factors are not decayed."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for block in network.leaves().values():
        for parameter in block.parameters():
            if parameter.requires_grad:
                groups.setdefault((block.lr_scale, parameter.dim() > 1), []).append(parameter)
    return [
        {"params": parameters, "lr_scale": scale, "weight_decay": weight_decay * decayed}
        for (scale, decayed), parameters in groups.items()
    ]
