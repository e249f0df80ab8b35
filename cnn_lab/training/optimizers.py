"""Optimisers. Each parameter group carries `lr_scale`, its share of `optimizer.lr`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cnn_lab.hardware import native_bf16
from cnn_lab.network import Network
from cnn_lab.settings import training as spec


def build_optimizer(settings: spec.AnyOptimizer, network: Network) -> torch.optim.Optimizer:
    groups = _groups(network, settings.weight_decay)
    match settings:
        case spec.Adam() | spec.AdamW():
            kind = torch.optim.Adam if settings.type == "adam" else torch.optim.AdamW
            return kind(groups, settings.lr, settings.betas, fused=True)
        case spec.Sgd(lr=lr, momentum=momentum, nesterov=nesterov):
            return torch.optim.SGD(
                groups, lr, momentum, nesterov=nesterov and momentum > 0, fused=True
            )
        case spec.Muon():
            return Muon(groups, settings)


def _groups(network: Network, weight_decay: float) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    *_, last = blocks = network.leaves().values()
    for block in blocks:
        for parameter in block.parameters():
            if parameter.requires_grad:
                role = "bias" if parameter.dim() < 2 else "last" if block is last else "hidden"
                groups[block.lr_scale, role].append(parameter)
    return [
        {
            "params": parameters,
            "lr_scale": scale,
            "role": role,
            "weight_decay": 0.0 if role == "bias" else weight_decay,
        }
        for (scale, role), parameters in groups.items()
    ]


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each hidden block's update orthogonalised (Jordan et al., 2024).

    Torch's own takes neither convolution filters nor the other parameters of a network.
    """

    def __init__(self, groups: list[dict[str, Any]], settings: spec.Muon) -> None:
        super().__init__(groups, {"lr": settings.lr})
        self.settings = settings

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        settings, hidden = self.settings, group["role"] == "hidden"
        momentum = settings.momentum if hidden else settings.sgd_momentum
        if not (state := self.state[parameter]):
            state["velocity"] = torch.zeros_like(parameter)
        update = gradient.add(state["velocity"].mul_(momentum).add_(gradient), alpha=momentum)
        if hidden and settings.normalize:
            parameter.mul_(len(parameter) ** 0.5 / parameter.norm())
        else:
            # Biases too, and at one pace for all: their rates may be hundreds of times apart.
            parameter.mul_(1 - settings.weight_decay * group["lr"] / group["lr_scale"])
        if hidden:  # as rows with the input channel last, which is how filters lie in memory
            rows = update.movedim(1, -1)
            update = orthogonalise(rows.flatten(1)).view(rows.shape).movedim(-1, 1)
        parameter.sub_(update, alpha=group["lr"])


def orthogonalise(matrix: Tensor, steps: int = 3) -> Tensor:
    """Push the singular values towards 1 with a quintic Newton-Schulz iteration."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / (x.norm() + 1e-12)
    if x.is_cuda or (x.is_cpu and native_bf16()):
        x = x.bfloat16()
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.T if tall else x).to(matrix.dtype).contiguous()
