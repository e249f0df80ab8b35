"""L-BFGS for the blocks after the frozen ones. Each step is a whole fit, and keeps no state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cnn_lab.network.layers import Block, Dense

HISTORY = 10
TOLERANCE = 3e-5  # of the loss, between iterations


class Lbfgs(torch.optim.Optimizer):
    """Torch's L-BFGS, with a penalty, and with the first block's inputs whitened.

    Whitening changes the path and not the minimum. It saves most of the iterations.
    """

    def __init__(
        self, groups: list[dict[str, Any]], iterations: int, first: Block, moments: Tensor | None
    ) -> None:
        super().__init__(groups, {"lr": 1.0})
        self.iterations = iterations
        self.whitened: list[Tensor] = []
        if isinstance(first, Dense) and first.lr_scale and moments is not None:
            self.whitened = [p for p in (first.weight, first.bias) if p is not None]
            decay = max(group["weight_decay"] for group in groups)
            inputs = first.weight.shape[1] + (first.bias is not None)
            self.basis = _whitening(moments[:inputs, :inputs], len(first.weight), decay)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        assert closure is not None
        decays = {p: group["weight_decay"] for group in self.param_groups for p in group["params"]}
        others = [p for p in decays if not any(p is whitened for whitened in self.whitened)]
        starts = {parameter: parameter.detach().clone() for parameter in decays}
        moves = [torch.zeros(p.shape, device=p.device) for p in others]
        if self.whitened:
            self.basis = self.basis.to(self.whitened[0].device)
            moves.append(self.basis.new_zeros(len(self.whitened[0]), len(self.basis)))

        @torch.no_grad()
        def apply_moves() -> None:
            changes = moves[: len(others)]
            if self.whitened:
                changes += (moves[-1] @ self.basis).split(self.whitened[0].shape[1], 1)
            for parameter, change in zip(others + self.whitened, changes, strict=False):
                parameter.copy_(starts[parameter] + change.reshape(parameter.shape))

        def objective() -> Tensor:
            apply_moves()
            loss = closure().detach()
            with torch.no_grad():
                gradients = {p: p.grad + decay * p for p, decay in decays.items()}
                for move, parameter in zip(moves, others, strict=False):
                    move.grad = gradients[parameter].contiguous()
                if self.whitened:
                    columns = [gradients[p].view(len(p), -1) for p in self.whitened]
                    moves[-1].grad = torch.cat(columns, 1) @ self.basis.T
                return loss + sum(decay / 2 * p.square().sum() for p, decay in decays.items())

        group = self.param_groups[-1]
        solver = torch.optim.LBFGS(
            moves,
            lr=float(group["lr"]) / group["lr_scale"],
            max_iter=self.iterations,
            tolerance_change=TOLERANCE,
            history_size=HISTORY,
            line_search_fn="strong_wolfe",
        )
        loss = solver.step(objective)
        apply_moves()  # the last point that was tried need not be the best
        return loss


def _whitening(moments: Tensor, outputs: int, decay: float) -> Tensor:
    """The inverse root of a guess at the loss's curvature along each output's weights."""
    curvature = moments.nan_to_num() * 0.2 / outputs
    ridge = decay + 1e-6 * float(curvature.diagonal().mean()) + 1e-12
    identity = torch.eye(len(moments), dtype=moments.dtype)
    root = torch.linalg.cholesky(curvature + ridge * identity)
    return torch.linalg.solve_triangular(root, identity, upper=False).float()
