"""The state of a run: all that changes while it trains. Only its own methods change it."""

import time
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cnn_lab.data.features import FeatureTable
from cnn_lab.data.split import unusual_validation
from cnn_lab.inference.frozen import FrozenBlocks, cacheable_blocks
from cnn_lab.inference.views import VIEWS
from cnn_lab.runs import checkpoints
from cnn_lab.runs.checkpoints import Best, Folds, Progress
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.result import Calibration, CrossValidation, Health, Result, Resume, Scores, Status
from cnn_lab.runs.split import SplitName
from cnn_lab.system.console import stderr
from cnn_lab.system.devices import own_device
from cnn_lab.system.errors import DamagedFile, UserError
from cnn_lab.training.checks import check_trainable
from cnn_lab.training.module import Classifier
from cnn_lab.training.plan import Plan
from cnn_lab.training.rehearsal import rehearse
from cnn_lab.training.repair import without_copy


class CrossValidated(NamedTuple):
    folds: Folds
    weight_decay: float
    scores: Scores
    """Of all the training images, each out of fold."""
    fold_scores: list[float]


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
        self.logged: dict[str, bytes] = {}
        """What each log held at the checkpoint."""
        if stored and checkpoint:
            self._check_checkpoints(stored)
            self.logged = _logged(stored, checkpoint, self.progress.log_sizes)
            self.progress.log_sizes |= {name: len(log) for name, log in self.logged.items()}
            dataset.require_counts(stored.result.counts)
            task = dataset.task
            self.classifier = Classifier(plan.settings, task.classes, task.multi_label, **options)
            checkpoints.load_weights(self.classifier, checkpoint["state_dict"], stored)
        else:
            self.classifier = _new_classifier(plan, **options)
        cached_blocks = cacheable_blocks(self.classifier.network, plan.settings, len(dataset.rows))
        check_trainable(self.classifier.network, plan, cached_blocks)
        rehearse(self.classifier, plan)
        self._plan = plan
        self.out_of_fold: Scores = {}
        """The validation scores, once cross-validation has given them."""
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
            held_out=unusual_validation(dataset, plan.settings.data),
            range_given=earlier.range_given
            if earlier and earlier.classes
            else bool(plan.settings.data.range and not dataset.measured_range),
            skipped=(earlier and earlier.skipped) or dataset.skipped,
            notes=(earlier and earlier.notes) or dataset.notes,
            cached_blocks=cached_blocks,
            exact_features=bool(earlier and earlier.exact_features),
            cross_validation=earlier.cross_validation if earlier and checkpoint else None,
            environment=plan.environment,
            resumes=[*earlier.resumes, resumed] if earlier else [],
            log_sizes={name: len(log) for name, log in self.logged.items()},
        )

    def _check_checkpoints(self, run: RunFolder) -> None:
        """The end of the run reads these, and by then a refusal would have cost its result."""
        if run.result.cross_validation and not self.steps:
            checkpoints.read_folds(run)
        if self.progress.best is None or self.is_best:
            return
        if run.best_checkpoint.exists():
            checkpoints.read_best(run)
        else:
            line = f"{run.best_checkpoint} is missing, so the best epoch is chosen from here on."
            stderr.print(line, style="yellow")
            self.progress.best = None

    @cached_property
    def table(self) -> FeatureTable | None:
        """What the frozen first blocks give for the training and validation images."""
        plan, count, network = self._plan, self._result.cached_blocks, self.classifier.network
        if not count:
            return None
        rows = np.concatenate([plan.dataset.splits["train"], plan.dataset.splits["val"]])
        bf16 = plan.environment.precision == "bf16"
        frozen = FrozenBlocks(network.to(own_device(plan.device)), plan.settings, count, bf16)
        if self._result.exact_features or (self.steps and frozen.rounds_too_much(plan.dataset)):
            self._result.exact_features = True
            frozen = FrozenBlocks(network, plan.settings, count, bf16, exact=True)
        views = VIEWS["flip" if plan.settings.augment.flip else "none"]
        table = frozen.table(plan.dataset, rows, views, training=True)
        network.cpu()  # Lightning moves it again
        return table

    def starting_point(self) -> Classifier:
        """A classifier that has taken no step of this run."""
        if self.progress.step == 0:
            return self.classifier
        return _new_classifier(self._plan, precision=self._plan.environment.precision)

    def adopt(self, outcome: CrossValidated) -> None:
        """Go on with the penalty that cross-validation chose."""
        blocks, out_of_fold = self._result.cached_blocks, self._plan.dataset.out_of_fold
        self.classifier = self.classifier.fork(blocks, outcome.weight_decay, self.steps)
        self.out_of_fold = outcome.scores if out_of_fold else {}
        self._result.cross_validation = CrossValidation(
            out_of_fold=out_of_fold,
            scores=outcome.fold_scores,
            weight_decay=outcome.weight_decay,
            suspects=Counter(suspect.problem for suspect in outcome.folds.suspects),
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

    def set_log_sizes(self, sizes: dict[str, int]) -> None:
        self._result.log_sizes = sizes

    def end(
        self,
        status: Status,
        reason: str | None,
        scores: dict[SplitName, Scores],
        calibration: Calibration | None,
    ) -> None:
        result = self._result
        result.status, result.reason, result.calibration = status, reason, calibration
        result.val, result.test = scores.get("val"), scores.get("test")

    def snapshot(self, log_sizes: dict[str, int]) -> Progress:
        """The progress as a checkpoint stores it."""
        now = {"unlogged": self._totals.tolist(), "seconds": self.seconds, "log_sizes": log_sizes}
        return self.progress.model_copy(update=now)


def _last_checkpoint(run: RunFolder | None) -> dict[str, Any] | None:
    if run and run.has_checkpoint:
        return checkpoints.read_last(run)
    if run and run.started and run.result.status == "finished":
        again = f"Restore it from a backup, or train again with: {run.command('repeat')}"
        raise DamagedFile(f"{run.last_checkpoint} is missing. {again}", run.last_checkpoint)
    return None


def _logged(run: RunFolder, checkpoint: dict[str, Any], sizes: dict[str, int]) -> dict[str, bytes]:
    """A checkpoint of release 0.1.0 has only the logs' sizes."""
    copies, logged = checkpoints.records_in(checkpoint), {}
    for file in (run.metrics_file, run.blocks_file):
        size = sizes[file.name]
        logged[file.name] = copies[file.name] if copies else run.read_log(file)[:size]
        if len(logged[file.name]) < size and file.exists():
            raise without_copy(run, file)
    return logged


def _new_classifier(plan: Plan, **options: Any) -> Classifier:
    classifier = Classifier.initialised(plan.settings, plan.dataset, **options)
    if plan.settings.model.init_from:
        _start_from(classifier, RunFolder(plan.settings.model.init_from))
    return classifier


def _start_from(classifier: Classifier, source: RunFolder) -> None:
    """Take another run's best weights. The last block stays new if the classes differ."""
    model = classifier.settings.model
    if source.read_settings(trust_code=True).model.normalize != model.normalize:
        raise UserError(
            f"model.init_from: {source.path} has another model.normalize. Use the same."
        )
    stored, weights = checkpoints.final_weights(source), classifier.network.state_dict()
    if source.result.out_of_fold:
        # Its final head saw every image. The first fold's did not see those that now validate.
        head = checkpoints.read_folds(source).heads[0]
        stored |= {f"network.{key}": value for key, value in head.items()}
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
