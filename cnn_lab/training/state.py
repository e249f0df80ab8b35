"""The state of a run: all that changes while it trains. Only its own methods change it."""

import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cnn_lab.runs import checkpoints
from cnn_lab.runs.checkpoints import Best, Progress
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.result import Health, Result, Resume, Scores, Status
from cnn_lab.runs.split import SplitName
from cnn_lab.system.errors import UserError
from cnn_lab.system.text import shown
from cnn_lab.training.module import Classifier
from cnn_lab.training.plan import Plan


class RunState:
    def __init__(
        self, plan: Plan, stored: RunFolder | None = None, overrides: Sequence[str] = ()
    ) -> None:
        """The starting weights, or with `stored`, that folder's last checkpoint if it has one.

        This refuses a model that cannot be trained, and writes nothing.
        """
        dataset, checkpoint = plan.dataset, _last_checkpoint(stored)
        self.progress = (
            Progress.model_validate(checkpoint["progress"]) if checkpoint else Progress()
        )
        self.steps = range(self.progress.step, plan.length.total_steps)
        """The steps that were left when this state was made."""
        options: dict[str, Any] = {"precision": plan.environment.precision, "steps": self.steps}
        earlier = stored.result if stored and stored.started else None
        if stored and checkpoint:
            dataset.require_counts(stored.result.counts)
            task = dataset.task
            self.classifier = Classifier(plan.settings, task.classes, task.multi_label, **options)
            checkpoints.load_weights(self.classifier, checkpoint["state_dict"], stored)
        else:
            self.classifier = Classifier.initialised(plan.settings, dataset, **options)
            if plan.settings.model.init_from:
                _start_from(self.classifier, RunFolder(plan.settings.model.init_from))
        _check_trainable(self.classifier, plan)
        self._moments = checkpoint["optimizer_states"][0]["state"] if checkpoint else {}
        self._totals = torch.tensor(self.progress.unlogged)
        self._started = time.perf_counter() - self.progress.seconds
        resumed = Resume(step=self.progress.step, overrides=list(overrides))
        self._result = Result(
            metric=dataset.task.metric,
            multi_label=dataset.task.multi_label,
            classes=dataset.classes,
            counts=dataset.counts,
            fingerprint=dataset.fingerprint,
            skipped=(earlier and earlier.skipped) or dataset.skipped,
            environment=plan.environment,
            resumes=[*earlier.resumes, resumed] if earlier else [],
        )

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    @property
    def health(self) -> Health:
        return self._result.health

    @property
    def result(self) -> Result:
        progress = self.progress
        rate = progress.images / (progress.training_seconds or 1)
        counters = {
            "steps": progress.step,
            "epochs": progress.epoch,
            "best_epoch": progress.best.epoch if progress.best else None,
            "seconds": round(self.seconds, 2),
            "images_per_second": round(rate, 1),
        }
        return self._result.model_copy(update=counters)

    @property
    def is_best(self) -> bool:
        return self.progress.best is not None and self.progress.best.step == self.progress.step

    def has_finite_weights(self) -> bool:
        sums = torch.stack([p.detach().sum() for p in self.classifier.network.parameters()])
        return bool(sums.isfinite().all())

    def restore_moments(self, optimizer: torch.optim.Optimizer) -> None:
        """Only the moments come from the checkpoint, so that a new rate takes effect."""
        if self._moments:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self._moments})
            self._moments = {}

    def begin_epoch(self, steps_per_epoch: int) -> None:
        self.progress.epoch = self.progress.step // steps_per_epoch + 1

    def add_batch(self, totals: Tensor, images: int, seconds: float) -> None:
        """`totals` holds the batch's loss, right answers and images. It stays on its device."""
        self._totals = self._totals.to(totals.device) + totals
        self.progress.images += images
        self.progress.training_seconds += seconds
        self.progress.step = self.classifier.step

    def take_means(self) -> dict[str, float]:
        """The training loss and accuracy since the last call."""
        loss, right, images = self._totals.tolist()
        self._totals = torch.zeros_like(self._totals)
        return {"loss": loss / images, "accuracy": 100 * right / images}

    def end_epoch(self, validation: dict[str, float]) -> None:
        """Without validation images, the latest epoch counts as the best."""
        progress = self.progress
        score = (validation[self._result.metric], -validation["loss"]) if validation else (0.0, 0.0)
        if not validation or progress.best is None or score > progress.best.score:
            progress.best = Best(step=progress.step, epoch=progress.epoch, score=score)

    def set_health(self, health: Health) -> None:
        self._result.health = health

    def end(self, status: Status, reason: str | None, scores: dict[SplitName, Scores]) -> None:
        result = self._result
        result.status, result.reason = status, reason
        result.val, result.test = scores.get("val"), scores.get("test")

    def snapshot(self, log_sizes: dict[str, int]) -> Progress:
        """The progress as a checkpoint stores it."""
        now = {"unlogged": self._totals.tolist(), "seconds": self.seconds, "log_sizes": log_sizes}
        return self.progress.model_copy(update=now)


def _last_checkpoint(run: RunFolder | None) -> dict[str, Any] | None:
    if run and run.last_checkpoint.exists():
        return checkpoints.read(run.last_checkpoint)
    if run and run.best_checkpoint.exists():
        raise UserError(
            f"{run.last_checkpoint} is missing, so the run cannot go on. Start a new one from "
            f"its best weights with model.init_from={shown(run.path)}."
        )
    return None


def _start_from(classifier: Classifier, source: RunFolder) -> None:
    """Take another run's best weights. The last block stays new if the classes differ."""
    model = classifier.settings.model
    if source.read_settings(trust_code=True).model.normalize != model.normalize:
        raise UserError(
            f"model.init_from: {source.path} has another model.normalize. Use the same."
        )
    stored, weights = checkpoints.final_weights(source), classifier.network.state_dict()
    same_classes = source.result.classes == classifier.classes
    for key, own in weights.items():
        if same_classes or not key.startswith(f"blocks.{model.blocks[-1].name}."):
            theirs = stored.get(f"network.{key}")
            if theirs is None or theirs.shape != own.shape:
                raise UserError(
                    f"model.init_from: {source.path} has no {key} of shape {list(own.shape)}. "
                    "Use the same model and model.image_size as that run."
                )
            weights[key] = theirs
    classifier.network.load_state_dict(weights)
    classifier.restart_average()


def _check_trainable(classifier: Classifier, plan: Plan) -> None:
    """Refuse settings that are each valid, but cannot train together."""
    if not any(parameter.requires_grad for parameter in classifier.network.parameters()):
        raise UserError("Every block has lr_scale 0, so nothing can learn. Raise it for the last.")
    # Batch norm needs two values of each channel.
    normed = [
        block.name
        for block in classifier.network.leaves().values()
        if isinstance(getattr(block, "norm", None), nn.BatchNorm1d | nn.BatchNorm2d)
        and math.prod(block.out_shape[1:]) == 1
    ]
    least = plan.settings.trainer.world_size * (2 if normed else 1)
    if min(plan.settings.data.batch_size, plan.dataset.counts["train"]) < least:
        why = f"two for the batch norm of {normed[0]}" if normed else "one"
        raise UserError(
            f"A batch needs at least {least} images: on each device, {why}. Raise data.batch_size."
        )
