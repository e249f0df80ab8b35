"""Replay a whole training step as one CUDA graph, which spares the host a launch for each kernel.

The step is still the one in `module.py`. It is recorded once, while Lightning runs it.
"""

import copy
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.optim import Optimizer

from cnn_lab.data.batches import Batch
from cnn_lab.settings import Settings
from cnn_lab.settings.training import Lbfgs
from cnn_lab.settings.validation import imported_code
from cnn_lab.system.console import stderr

EAGER_STEPS = 2  # they make the optimiser's state and cuDNN's plans


def can_replay(settings: Settings) -> bool:
    """A replay runs no Python, so it would freeze whatever a user's own code draws or counts."""
    trainer = settings.trainer
    return (
        trainer.cuda_graph
        and trainer.fast_kernels
        and trainer.world_size == 1
        and trainer.accumulate_grad_batches == 1
        and not isinstance(settings.optimizer, Lbfgs)
        and not imported_code(settings.model_copy(update={"loggers": {}}))
    )


class Recording(NamedTuple):
    """A step, and the tensors that each replay reads and writes."""

    replay: Callable[[], None]
    batch: Batch
    outputs: dict[str, Any]
    gradients: dict[Tensor, Tensor | None]


class GraphStrategy(SingleDeviceStrategy):
    """Records a step for the usual size of batch. Batches of another size run eagerly."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.recording: Recording | None = None
        self._sizes: Counter[int] = Counter()
        self._tried = self._replayed = False

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self._batch, self._replayed = batch, False
        self._sizes[batch.size] += 1

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **options: Any
    ) -> Any:
        step = partial(super().optimizer_step, optimizer, closure, model, **options)
        if not self._tried and self._sizes[self._batch.size] > EAGER_STEPS:
            self._tried = True
            self.recording = self._record(step, optimizer)
        recording = self.recording
        if recording is None or recording.batch.size != self._batch.size:
            return step()
        torch._foreach_copy_(recording.batch.tensors(), self._batch.tensors())
        self._batch.seed_torch()  # a replay reads the generator afresh
        recording.replay()
        self._outputs, self._replayed = recording.outputs, True
        loss = closure()  # Lightning insists; it only collects the outputs and drops the gradients
        for parameter, gradient in recording.gradients.items():
            parameter.grad = gradient  # for the summaries
        return loss

    def training_step(self, batch: Batch, index: int) -> dict[str, Any]:
        if self._replayed:
            return self._outputs
        outputs: Any = super().training_step(self._batch, index)  # a copy, while recording
        self._outputs = outputs | {"loss": outputs["loss"].detach()}
        return outputs

    def backward(self, closure_loss: Tensor, *args: Any, **options: Any) -> Tensor:
        return closure_loss if self._replayed else super().backward(closure_loss, *args, **options)

    def teardown(self) -> None:
        self.recording = None  # frees the graph's memory
        super().teardown()

    def _record(self, step: Callable[[], Any], optimizer: Optimizer) -> Recording | None:
        given, groups = self._batch, optimizer.param_groups
        self._batch = fixed = copy.deepcopy(given)
        fixed.seed = None  # the generator cannot be seeded during a capture
        try:
            replay = capture(step, optimizer)
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            stderr.print(f"Training without a CUDA graph: {cause}")
            return None
        finally:
            self._batch = given
        gradients = {p: p.grad for group in groups for p in group["params"]}
        return Recording(replay, fixed, self._outputs, gradients)


def capture(step: Callable[[], Any], optimizer: Optimizer) -> Callable[[], None]:
    """Record the kernels that `step` launches, without running them."""
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    # The graph keeps its memory to itself, and an eager step may need as much again.
    held = torch.cuda.memory_allocated()
    if 3 * (torch.cuda.max_memory_allocated() - held) > free:
        raise RuntimeError("too little GPU memory is free.")
    graph = torch.cuda.CUDAGraph()
    with ExitStack() as afterwards, warnings.catch_warnings(action="ignore"):
        for group in optimizer.param_groups:
            afterwards.callback(group.update, capturable=False)
            group["capturable"] = True  # fused Adam always is, but it checks
        # Another thread of the user's process may be using the GPU.
        afterwards.enter_context(torch.cuda.graph(graph, capture_error_mode="thread_local"))
        # Let torch refuse a read by the host. CUDA's own refusal would spoil the generator.
        afterwards.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("error")
        step()
    return graph.replay
