"""Optimisers. Each parameter group carries `lr_scale`, its share of `optimizer.lr`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cnn_lab.data.features import FeatureTable
from cnn_lab.fast.accelerate import Backend
from cnn_lab.network import Network
from cnn_lab.settings import training as spec
from cnn_lab.system.hardware import native_bf16
from cnn_lab.training.lbfgs import Lbfgs


def build_optimizer(
    settings: spec.AnyOptimizer,
    network: Network,
    backend: Backend,
    table: FeatureTable | None = None,
) -> torch.optim.Optimizer:
    groups = _groups(network, settings.weight_decay or 0)
    match settings:
        case spec.Adam() | spec.AdamW():
            decoupled = settings.type == "adamw"
            return backend.adam(
                groups, lr=settings.lr, betas=settings.betas, decoupled_weight_decay=decoupled
            )
        case spec.Sgd(lr=lr, momentum=momentum, nesterov=nesterov):
            nesterov = nesterov and momentum > 0
            return torch.optim.SGD(groups, lr, momentum, nesterov=nesterov, fused=True)
        case spec.Muon():
            return Muon(groups, settings.model_dump())
        case spec.Lbfgs():
            first = network.part(table.blocks if table else 0)[0]
            return Lbfgs(groups, settings.iterations, first, table.moments if table else None)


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

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            self._update(group)
        return loss

    @torch.no_grad()
    def _update(self, group: dict[str, Any]) -> None:
        hidden = group["role"] == "hidden"
        momentum = self.defaults["momentum" if hidden else "sgd_momentum"]
        # Biases decay too, and at one pace for all: their rates may be hundreds of times apart.
        decay = 1 - self.defaults["weight_decay"] * group["lr"] / group["lr_scale"]
        rate = torch.as_tensor(group["lr"])
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            if not (state := self.state[parameter]):
                state["velocity"] = torch.zeros_like(parameter)
            update = gradient.add(state["velocity"].mul_(momentum).add_(gradient), alpha=momentum)
            if hidden and self.defaults["normalize"]:
                parameter.mul_(len(parameter) ** 0.5 / parameter.norm())
            else:
                parameter.mul_(decay)
            if hidden:  # as rows with the input channel last, which is how filters lie in memory
                rows = update.movedim(1, -1)
                update = orthogonalise(rows.flatten(1)).view(rows.shape).movedim(-1, 1)
            parameter.addcmul_(update, rate, value=-1)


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
