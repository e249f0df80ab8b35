"""Optimisers. Each parameter group carries `lr_scale`, its share of `optimizer.lr`."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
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
            on_cpu = network.normalize.mean.is_cpu
            kind: Any = CpuAdam if on_cpu else partial(torch.optim.Adam, fused=True)
            decoupled = settings.type == "adamw"
            return kind(groups, settings.lr, settings.betas, decoupled_weight_decay=decoupled)
        case spec.Sgd(lr=lr, momentum=momentum, nesterov=nesterov):
            nesterov = nesterov and momentum > 0
            return torch.optim.SGD(groups, lr, momentum, nesterov=nesterov, fused=True)
        case spec.Muon():
            return Muon(groups, settings.model_dump())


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


class _ByGroup(torch.optim.Optimizer):
    _update: Callable[[dict[str, Any]], None]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if any(parameter.grad is not None for parameter in group["params"]):
                    self._update(group)
        return loss


class CpuAdam(_ByGroup, torch.optim.Adam):
    """Torch's fused update, without the checks around it, which take as long as it does."""

    def _update(self, group: dict[str, Any]) -> None:
        tensors: list[Any] = [[] for _ in range(6)]  # parameters, gradients, moments, steps
        self._init_group(group, *tensors)
        torch._foreach_add_(tensors[-1], 1)
        update = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        options = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        update(*tensors, beta1=group["betas"][0], beta2=group["betas"][1], **options)


class Muon(_ByGroup):
    """Nesterov momentum, with each hidden block's update orthogonalised (Jordan et al., 2024).

    Torch's own takes neither convolution filters nor the other parameters of a network.
    """

    def _update(self, group: dict[str, Any]) -> None:
        hidden = group["role"] == "hidden"
        momentum = self.defaults["momentum" if hidden else "sgd_momentum"]
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            if not (state := self.state[parameter]):
                state["velocity"] = torch.zeros_like(parameter)
            update = gradient.add(state["velocity"].mul_(momentum).add_(gradient), alpha=momentum)
            if hidden and self.defaults["normalize"]:
                parameter.mul_(len(parameter) ** 0.5 / parameter.norm())
            else:
                # Biases too, and at one pace for all: their rates may be hundreds of times apart.
                parameter.mul_(1 - self.defaults["weight_decay"] * group["lr"] / group["lr_scale"])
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
