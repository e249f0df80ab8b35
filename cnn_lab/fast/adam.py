"""Adam with less overhead on a CPU."""

from collections.abc import Callable
from typing import Any

import torch


class CpuAdam(torch.optim.Adam):
    """Torch's fused update, without the checks around it, which take as long as it does."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            if any(parameter.grad is not None for parameter in group["params"]):
                self._update(group)
        return loss

    @torch.no_grad()
    def _update(self, group: dict[str, Any]) -> None:
        tensors: list[Any] = [[] for _ in range(6)]  # parameters, gradients, moments, steps
        self._init_group(group, *tensors)
        torch._foreach_add_(tensors[-1], 1)
        update = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        options = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        update(*tensors, beta1=group["betas"][0], beta2=group["betas"][1], **options)
