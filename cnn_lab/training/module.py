"""The LightningModule."""

import copy
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from cnn_lab.data.augment import mean_over_views
from cnn_lab.data.module import Batch, ImageData
from cnn_lab.errors import UserError
from cnn_lab.network import Network
from cnn_lab.network.fast import accelerate
from cnn_lab.runs import Scores
from cnn_lab.settings import Settings
from cnn_lab.settings.validation import imported_code, validate
from cnn_lab.training.losses import Loss
from cnn_lab.training.optimizers import build_optimizer
from cnn_lab.training.schedules import rate_factor
from cnn_lab.training.scores import score

SAMPLE_PIXELS = 2**22  # enough for statistics of the data, and quick to read
FEW_IMAGES = 256  # so few are validated in fp32: one close call would show in their score


class Classifier(pl.LightningModule):
    """Takes images of 0–255 as (batch, height, width, 3), and gives logits.

    Make a new one with `for_data`; the constructor leaves the weights unset, for a checkpoint.
    """

    def __init__(
        self, settings: Settings | dict[str, Any], classes: list[str], multi_label: bool = False
    ) -> None:
        super().__init__()
        if isinstance(settings, dict):  # from a checkpoint, which may be a stranger's
            settings = validate(settings)
            if code := imported_code(settings):
                raise UserError(
                    f"The checkpoint names Python code: {code}. Pass settings= to allow it."
                )
        self.settings, self.classes, self.multi_label = settings, classes, multi_label
        self.hparams.update(
            settings=settings.model_dump(mode="json"), classes=classes, multi_label=multi_label
        )
        self.network = Network(settings.model, len(classes))
        self.average = None
        if settings.trainer.ema is not None:
            self.average = copy.deepcopy(self.network).requires_grad_(False)
        self.loss = Loss(settings.loss, classes, multi_label)
        self.bf16 = settings.trainer.precision == "bf16"
        self.scores: Scores = {}
        """Of the latest validation or test pass."""
        # Set by a run that resumes, since Lightning's own counters start again at zero.
        self.first_step = 0
        self.total_steps: int | None = None
        self.optimizer_state: dict[int, Any] = {}
        self._fast: dict[Network, Callable[[Tensor], Tensor]] = {}
        self._outputs: list[Batch] = []

    @classmethod
    def for_data(cls, data: ImageData) -> "Classifier":
        """A classifier with its starting weights, which follow from `seed` and the data."""
        settings, dataset = data.settings, data.dataset
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            classifier = cls(settings, dataset.classes, dataset.multi_label)
            classifier.network.check_memory(min(settings.data.batch_size, dataset.counts["train"]))
            classifier.network.initialise(
                data.sample(1 + SAMPLE_PIXELS // settings.model.image_size**2)
            )
        classifier.loss.fit(dataset.class_counts("train"), dataset.counts["train"])
        classifier.restart_average()
        return classifier

    def restart_average(self) -> None:
        if self.average is not None:
            self.average.load_state_dict(self.network.state_dict())

    @property
    def metric(self) -> str:
        return "map" if self.multi_label else "accuracy"

    @property
    def step(self) -> int:
        """Optimiser steps finished since the run began."""
        return self.first_step + self.global_step

    def forward(self, images: Tensor) -> Tensor:
        network = self.network if self.training or self.average is None else self.average
        if not self.settings.trainer.fast_kernels:
            return network(images)
        if network not in self._fast:
            self._fast[network] = accelerate(network)
        return self._fast[network](images)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_fast": {}}

    def _logits(self, images: Tensor, bf16: bool) -> Tensor:
        if not bf16:
            return self(images).float()
        with torch.autocast(self.device.type, torch.bfloat16):
            return self(images).float()

    def training_step(self, batch: Batch, index: int) -> Tensor:
        images, labels = batch
        logits = self._logits(images, self.bf16)
        loss = self.loss(logits, labels)
        self.last_batch = (images, labels, logits.detach(), loss.detach())
        if self.trainer.loggers:
            self.log("train/loss", loss, batch_size=len(labels))
        return loss

    def validation_step(self, batch: Batch, index: int) -> None:
        images, labels = batch
        many = sum(self.trainer.num_val_batches) * self.settings.data.batch_size > FEW_IMAGES
        if len(labels):  # a device's share of the last batch may be empty
            self._outputs.append((self._logits(images, self.bf16 and many).cpu(), labels.cpu()))

    test_step = validation_step

    def predict_step(self, batch: Batch, index: int) -> Tensor:
        return self.loss.probabilities(mean_over_views(self, batch[0], self.settings.trainer.tta))

    def on_validation_epoch_end(self) -> None:
        self._score("val")

    def on_test_epoch_end(self) -> None:
        self._score("test")

    def _score(self, split: str) -> None:
        shares: list[Any] = [self._outputs] * self.trainer.world_size
        if len(shares) > 1:
            torch.distributed.all_gather_object(shares, self._outputs)
        self._outputs = []
        logits, labels = (
            torch.cat(parts).to(self.device)
            for parts in zip(*(batch for share in shares for batch in share), strict=True)
        )
        self.scores = score(self.loss, logits, labels)
        self.log_dict({f"{split}/{k}": v for k, v in self.scores.items() if v is not None})

    def on_validation_model_zero_grad(self) -> None:
        """Keep the gradients: the summaries may still read them."""

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = build_optimizer(self.settings.optimizer, self.network)
        if self.optimizer_state:
            # Only the moments come from the checkpoint, so that a new rate takes effect.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self.optimizer_state})
            self.optimizer_state = {}
        return optimizer

    def learning_rate(self, step: int) -> float:
        total = self.total_steps or int(self.trainer.estimated_stepping_batches)
        return self.settings.optimizer.lr * rate_factor(self.settings.schedule, step, total)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if limit := self.settings.trainer.gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), limit, foreach=True)

    def optimizer_step(self, epoch: int, index: int, optimizer: Any, closure: Any = None) -> None:
        rate = self.learning_rate(self.step)
        for group in optimizer.param_groups:
            group["lr"] = rate * group["lr_scale"]
        optimizer.step(closure=closure)
        if self.average is not None:
            self._update_average(self.average)

    @torch.no_grad()
    def _update_average(self, average: Network) -> None:
        # The decay grows with the step, or the starting weights would weigh on a short run.
        decay = min(self.settings.trainer.ema or 0, self.step / (self.step + 9))
        averaged, current = (
            [t for t in (*net.parameters(), *net.buffers()) if t.is_floating_point()]
            for net in (average, self.network)
        )
        torch._foreach_lerp_(averaged, current, 1 - decay)
