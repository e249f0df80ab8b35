"""The LightningModule. A training step reads from `training_step` to `_update_average`."""

import copy
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from cnn_lab.data.batches import Batch, Examples, ImageData, Inputs
from cnn_lab.data.dataset import Dataset
from cnn_lab.data.features import Features
from cnn_lab.fast.accelerate import Backend, accelerate
from cnn_lab.inference.views import mean_over_views
from cnn_lab.network import Network
from cnn_lab.runs.result import Scores
from cnn_lab.settings import Settings
from cnn_lab.settings.validation import imported_code, validate
from cnn_lab.system.errors import UserError
from cnn_lab.task import make_task
from cnn_lab.task.losses import Loss
from cnn_lab.training.optimizers import build_optimizer
from cnn_lab.training.schedules import rate_factor

SAMPLE_PIXELS = 2**22  # enough for statistics of the data, and quick to read
FEW_IMAGES = 256  # so few are validated in fp32: one close call would show in their score


class Classifier(pl.LightningModule):
    """Takes images of 0–255 as (batch, height, width, 3), and gives logits.

    Make a new one with `for_data`. The constructor leaves the weights unset, for a checkpoint.
    """

    newest_share: Tensor
    """The share of the latest weights in their moving average."""

    def __init__(
        self,
        settings: Settings | dict[str, Any],
        classes: list[str],
        multi_label: bool = False,
        precision: str | None = None,
        steps: range | None = None,
    ) -> None:
        """A run gives its `precision` and its remaining `steps`. Otherwise the Trainer decides."""
        super().__init__()
        if isinstance(settings, dict):  # from a checkpoint, which may be a stranger's
            settings = validate(settings)
            if code := imported_code(settings):
                raise UserError(
                    f"The checkpoint names Python code: {code}. Pass settings= to allow it."
                )
        self.hparams.update(
            settings=settings.model_dump(mode="json"), classes=classes, multi_label=multi_label
        )
        self.settings, self.classes, self.steps = settings, classes, steps
        precision = precision or settings.trainer.precision
        self.bf16 = precision == "bf16" and settings.optimizer.type != "lbfgs"  # it compares losses
        self.network = Network(settings.model, len(classes))
        self.average = None
        if settings.trainer.ema is not None:
            self.average = copy.deepcopy(self.network).requires_grad_(False)
            self.register_buffer("newest_share", torch.ones(()), persistent=False)
        self.loss = Loss(settings.loss, make_task(classes, multi_label))
        self.scores: Scores = {}
        """The scores of the latest validation or test pass."""
        self._backends: dict[tuple[Network, int], Backend] = {}
        self._outputs: list[tuple[Tensor, Tensor]] = []

    @classmethod
    def for_data(cls, data: ImageData) -> "Classifier":
        return cls.initialised(data.settings, data.dataset)

    @classmethod
    def initialised(cls, settings: Settings, dataset: Dataset, **options: Any) -> "Classifier":
        """A classifier with its starting weights, which follow from `seed` and the data."""
        images = dataset.counts["train"]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            classifier = cls(settings, dataset.classes, dataset.task.multi_label, **options)
            classifier.network.check_memory(min(settings.data.batch_size, images))
            sample = dataset.sample(1 + SAMPLE_PIXELS // dataset.size.pixels)
            classifier.network.initialise(torch.from_numpy(sample))
        classifier.loss.fit(dataset.class_counts("train"), images)
        classifier.restart_average()
        return classifier

    def fork(self, frozen_blocks: int, weight_decay: float, steps: range) -> "Classifier":
        """A copy to train apart from this one. They share their first blocks."""
        networks = filter(None, (self.network, self.average))
        shared = {id(block): block for each in networks for block in each.part(0, frozen_blocks)}
        fork = copy.deepcopy(self, shared)
        optimizer = self.settings.optimizer.model_copy(update={"weight_decay": weight_decay})
        fork.settings, fork.steps = self.settings.model_copy(update={"optimizer": optimizer}), steps
        return fork

    def head_weights(self, frozen_blocks: int) -> dict[str, Tensor]:
        """The state of the blocks after the frozen ones, under the network's keys."""
        network = self.network if self.average is None else self.average
        return {
            f"blocks.{block.name}.{key}": value
            for block in network.part(frozen_blocks)
            for key, value in block.state_dict().items()
        }

    # One training step, in the order in which Lightning calls its parts.

    def training_step(self, batch: Batch | Examples, index: int) -> dict[str, Any]:
        augment = self._backend(self.network).augment
        images, labels = batch.apply(augment) if isinstance(batch, Batch) else batch
        logits = self._logits(images, self.bf16)
        loss = self.loss(logits, labels)
        if self.trainer.loggers:
            self.log("train/loss", loss, batch_size=len(labels))
        # A mixed image counts as its larger part.
        right = logits.argmax(1) == (labels if labels.dim() == 1 else labels.argmax(1))
        totals = [loss.detach() * len(labels), right.sum(), loss.new_full((), len(labels))]
        return {"loss": loss, "totals": torch.stack(totals), "images": len(labels)}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Lightning has run the backward pass, for each batch of the step."""
        if limit := self.settings.trainer.gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), limit)

    def optimizer_step(self, epoch: int, index: int, optimizer: Any, closure: Any = None) -> None:
        dtype = torch.float64 if self.device.type == "cpu" else torch.float32
        rate = self.learning_rate(self.step)
        # What changes with the step is written into tensors, where a CUDA graph finds it.
        for group in optimizer.param_groups:
            group["lr"] = torch.as_tensor(group["lr"], dtype=dtype, device=self.device)
            group["lr"].fill_(rate * group["lr_scale"])
        if decay := self.settings.trainer.ema:
            # The decay grows with the step, or the starting weights would weigh on a short run.
            self.newest_share.fill_(1 - min(decay, self.step / (self.step + 9)))
        optimizer.step(closure=closure)  # the closure runs the two parts above

    @torch.no_grad()
    def _update_average(self, *_: Any) -> None:
        """The optimiser calls this at the end of its step."""
        assert self.average is not None
        averaged, current = (
            [t for t in (*net.parameters(), *net.buffers()) if t.is_floating_point()]
            for net in (self.average, self.network)
        )
        torch._foreach_lerp_(averaged, current, [self.newest_share] * len(current))

    # What the step draws on.

    @property
    def step(self) -> int:
        """Steps finished since the run began. Lightning counts a resumed run from zero."""
        return (self.steps.start if self.steps else 0) + self.global_step

    def learning_rate(self, step: int) -> float:
        total = self.steps.stop if self.steps else int(self.trainer.estimated_stepping_batches)
        return self.settings.optimizer.lr * rate_factor(self.settings.schedule, step, total)

    def forward(self, images: Inputs) -> Tensor:
        network = self.network if self.training or self.average is None else self.average
        x, start = images if isinstance(images, Features) else (images, 0)
        return self._backend(network, start).forward(x)

    def _logits(self, images: Inputs, bf16: bool) -> Tensor:
        if not bf16:
            return self(images).float()
        with torch.autocast(self.device.type, torch.bfloat16):
            return self(images).float()

    def _backend(self, network: Network, start: int = 0) -> Backend:
        if (key := (network, start)) not in self._backends:
            self._backends[key] = accelerate(network, self.settings.trainer.fast_kernels, start)
        return self._backends[key]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_backends": {}}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        table = getattr(self._trainer and self._trainer.datamodule, "table", None)  # type: ignore[attr-defined]
        backend = self._backend(self.network)
        optimizer = build_optimizer(self.settings.optimizer, self.network, backend, table)
        if self.average is not None:
            optimizer.register_step_post_hook(self._update_average)
        return optimizer

    def restart_average(self) -> None:
        if self.average is not None:
            self.average.load_state_dict(self.network.state_dict())

    # Scoring.

    def validation_step(self, batch: Examples, index: int) -> None:
        images, labels = batch
        many = sum(self.trainer.num_val_batches) * self.settings.data.batch_size > FEW_IMAGES
        if len(labels):  # a device's share of the last batch may be empty
            self._outputs.append((self._logits(images, self.bf16 and many), labels))

    test_step = validation_step

    def predict_step(self, batch: tuple[Tensor, Tensor], index: int) -> Tensor:
        images, *_ = batch
        return self.loss.probabilities(mean_over_views(self, images, self.settings.trainer.tta))

    def on_validation_epoch_end(self) -> None:
        self._score("val")

    def on_test_epoch_end(self) -> None:
        self._score("test")

    def _score(self, split: str) -> None:
        outputs = [(logits.cpu(), labels.cpu()) for logits, labels in self._outputs]
        shares: list[Any] = [outputs] * self.trainer.world_size
        if len(shares) > 1:
            torch.distributed.all_gather_object(shares, outputs)
        self._outputs = []
        logits, labels = zip(*(batch for share in shares for batch in share), strict=True)
        self.scores = self.loss.score(torch.cat(logits), torch.cat(labels))
        self.log_dict({f"{split}/{k}": v for k, v in self.scores.items() if v is not None})

    def on_validation_model_zero_grad(self) -> None:
        """Keep the gradients, because the summaries may still read them."""
