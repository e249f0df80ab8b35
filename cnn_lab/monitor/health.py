"""Read the measurements as a careful person would, and say whether the network is healthy.

Networks do well with many dead units, so a finding is serious only if the run fails to learn.
"""

import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from cnn_lab.data.dataset import Dataset
from cnn_lab.network.pretrained import Pretrained
from cnn_lab.runs.measurements import BlockMeasurement, Measurement
from cnn_lab.runs.result import Finding
from cnn_lab.runs.split import SplitName
from cnn_lab.settings import Settings
from cnn_lab.settings.blocks import Layer
from cnn_lab.settings.model import walk

STEPS_TO_JUDGE = 100  # after warm-up, for a fault with a visible cause
STEPS_TO_LEARN = 400  # after warm-up, for a run that merely has not started learning
EPOCHS_TO_WARN = 3  # a small data set may never take that many steps
DEAD_SHARE = 0.95
DEAD_SHARE_WHEN_STUCK = 0.8
WEIGHT_SHRINKAGE = 0.05  # of the starting size
WEIGHT_SHRINKAGE_WHEN_STUCK = 0.3
TINY_WEIGHTS = 1e-4
TINY_GRADIENTS = 1e-7
OVERFIT_GAP = 15  # points of accuracy, beyond chance
HIGH_RATE = 5  # times the usual one
GOOD_SCORE = 90  # percent
OVERFIT_RISE = 1.2  # of the validation loss over its lowest


@dataclass
class Evidence:
    settings: Settings
    baselines: dict[str, float]
    """By column of the metrics, the score of always answering the commonest class."""
    counts: dict[SplitName, int]
    rows: list[dict[str, float]]
    measurements: list[Measurement]
    backbone: Pretrained | None = None

    @property
    def step(self) -> int:
        return int(max([self.measurements[-1].step, *(row["step"] for row in self.rows[-1:])]))

    @property
    def epoch(self) -> int:
        return int(self.rows[-1]["epoch"]) if self.rows else 0

    @property
    def blocks(self) -> dict[str, BlockMeasurement]:
        return self.measurements[-1].blocks

    def series(self, column: str) -> list[float]:
        return [row[column] for row in self.rows if column in row]

    @cached_property
    def scores(self) -> dict[str, float]:
        """The latest validation score, and the training score of the last 60 steps or 2 epochs."""
        recent = self.rows[-1:] + [
            row
            for row in self.rows[-60:-1]
            if row["step"] > self.step - 60 and row["epoch"] > self.epoch - 2
        ]
        return {
            column: statistics.mean(row[column] for row in recent)
            if "train" in column
            else values[-1]
            for column in self.baselines
            if (values := self.series(column))
        }

    @cached_property
    def stuck(self) -> bool:
        """Whether no score beats its baseline by more than chance would."""

        def margin(column: str) -> float:
            share = self.baselines[column] / 100
            seen = min(self.counts["train"], 60 * self.settings.data.batch_size)
            images = self.counts["val"] if "val" in column else seen
            chance = 0.02 * (1 - share) + 2 * math.sqrt(share * (1 - share) / images)
            return 100 * min(chance, (1 - share) / 2)  # a handful of images can still be learnt

        beaten = [
            score > self.baselines[column] + margin(column) for column, score in self.scores.items()
        ]
        return bool(beaten) and not any(beaten)

    def has_had(self, steps: int) -> bool:
        return self.step >= steps + self.settings.schedule.warmup_steps

    @property
    def is_early(self) -> bool:
        """Whether a sound run may still be no better than a constant answer."""
        return not self.has_had(1 if self.epoch >= EPOCHS_TO_WARN else STEPS_TO_JUDGE)

    @property
    def layers(self) -> dict[str, Layer]:
        return {b.name: b for b in walk(self.settings.model.blocks) if isinstance(b, Layer)}

    @property
    def usual_rate(self) -> float:
        return type(self.settings.optimizer).model_fields["lr"].default


def baselines(dataset: Dataset) -> dict[str, float]:
    """The run's metric comes last."""
    task, found = dataset.task, {}
    if task.counts_accuracy:
        found["train/accuracy"] = task.baselines(dataset.labels[dataset.splits["train"]])[
            "accuracy"
        ]
    if dataset.counts["val"]:
        each = task.baselines(dataset.labels[dataset.rows_of("val")])
        found |= {f"val/{name}": each[name] for name in (task.metrics[0], task.metric)}
    return found


def diagnose(evidence: Evidence, diverged: bool = False) -> list[Finding]:
    if diverged:
        return [_diverged(evidence)]
    findings = []
    if evidence.measurements and evidence.measurements[-1].step:
        # Each of these causes the next, so only the first that is found is worth reading.
        for rule in (_vanishing_weights, _dead_units, _vanishing_gradients):
            if findings := list(rule(evidence)):
                break
        findings = [*_rate_too_high(evidence), *findings]
        findings += [*_not_learning(evidence, findings), *_overfitting(evidence)]
    return findings


def _written(name: str) -> str:
    """A block's name in the config, without the numbers that `repeat` adds."""
    return name.partition(".")[0]


def _edit(names: Iterable[str], setting: str) -> str:
    return " ".join(dict.fromkeys(f"model.blocks.{_written(name)}.{setting}" for name in names))


def _lower_rate(evidence: Evidence) -> str:
    return f"optimizer.lr={min(evidence.usual_rate, evidence.settings.optimizer.lr / 10):g}"


def _is_serious(evidence: Evidence) -> bool:
    return evidence.stuck and evidence.has_had(STEPS_TO_JUDGE)


def _diverged(evidence: Evidence) -> Finding:
    step, block, part = evidence.step, None, "loss"
    for name, measured in evidence.blocks.items():
        parts = [p for p in ("weights", "biases", "activations") if getattr(measured, p)]
        if broken := [part for part in parts if getattr(measured, part).rms is None]:
            block, part = name, broken[0]
            break
    if block is None:  # every value is finite, but the loss overflowed
        block = next(reversed(evidence.blocks))
    wide = [name for name, layer in evidence.layers.items() if (layer.init.std or 0) > 1]
    return Finding(
        kind="diverged",
        block=block,
        evidence=f"Its {part} stopped being finite after step {step}, at a rate of "
        f"{evidence.settings.optimizer.lr:g}.",
        fix=_edit(wide, "init.std=null") or _lower_rate(evidence),
        serious=True,
    )


def _vanishing_weights(evidence: Evidence) -> Iterator[Finding]:
    first = evidence.measurements[0].blocks
    sizes = {
        name: (begun.rms, block.weights.rms)
        for name, block in evidence.blocks.items()
        if block.weights and block.weights.rms is not None
        if name in first and (begun := first[name].weights) and begun.rms
    }
    decays = bool(evidence.settings.optimizer.weight_decay)
    # Decay shrinks a sound network's idle weights too, so one that learns is allowed more.
    share = WEIGHT_SHRINKAGE_WHEN_STUCK if evidence.stuck else WEIGHT_SHRINKAGE
    shrunk = [name for name, (start, now) in sizes.items() if decays and now < share * start]
    tiny = [
        name
        for name, (_, now) in sizes.items()
        if now < TINY_WEIGHTS and evidence.stuck and _written(name) in evidence.layers
    ]
    for name in shrunk or tiny:
        start, now = sizes[name]
        yield Finding(
            kind="vanishing_weights",
            block=name,
            evidence=f"The weights' root mean square is {now:.2g}; it began at {start:.2g}.",
            fix="optimizer.weight_decay=0" if shrunk else _edit(tiny, "init.std=null"),
            serious=_is_serious(evidence),
        )


def _dead_units(evidence: Evidence) -> Iterator[Finding]:
    limit = DEAD_SHARE_WHEN_STUCK if evidence.stuck else DEAD_SHARE
    born_dead = [name for name, layer in evidence.layers.items() if layer.init.bias < 0]
    for name, block in evidence.blocks.items():
        if block.dead is not None and block.dead >= limit:
            yield Finding(
                kind="dead_units",
                block=name,
                evidence=f"{block.dead:.0%} of its units gave zero for every image of the sample.",
                fix=_edit(born_dead, "init.bias=0.1") or _lower_rate(evidence),
                serious=_is_serious(evidence),
            )


def _vanishing_gradients(evidence: Evidence) -> Iterator[Finding]:
    sizes = {
        name: block.gradients.rms
        for name, block in evidence.blocks.items()
        if block.gradients and block.gradients.rms is not None
    }
    # A network that has learnt its data by heart has tiny gradients too.
    if not evidence.stuck or not (
        starved := [n for n, size in sizes.items() if size < TINY_GRADIENTS]
    ):
        return
    layers = evidence.layers
    saturating = [name for name, layer in layers.items() if layer.activation in ("sigmoid", "tanh")]
    narrow = [name for name, layer in layers.items() if layer.init.std]
    fix = f"{_edit(saturating, 'activation=relu')} {_edit(narrow, 'init.std=null')}".strip()
    first, last = starved[0], next(reversed(sizes))
    yield Finding(
        kind="vanishing_gradients",
        block=first,
        evidence=f"Its gradients' root mean square is {sizes[first]:.2g}, against "
        f"{sizes[last]:.2g} in {last}.",
        fix=fix or _edit(list(layers)[:-1], "batch_norm=true"),
        serious=_is_serious(evidence),
    )


def _rate_too_high(evidence: Evidence) -> Iterator[Finding]:
    optimizer, backbone = evidence.settings.optimizer, evidence.backbone
    failing = evidence.stuck and not evidence.is_early
    if backbone and backbone.lr_scale and optimizer.type in ("adam", "adamw"):
        rate, usual = optimizer.lr * backbone.lr_scale, backbone.usual_rate
        # A backbone that has forgotten what it knew may still do better than chance.
        poor = all(score < GOOD_SCORE for key, score in evidence.scores.items() if "val" in key)
        if rate > HIGH_RATE * usual and (failing or poor):
            yield Finding(
                kind="rate_too_high",
                block=backbone.name,
                evidence=f"It learns at a rate of {rate:.2g}, which erases what it knew. "
                f"About {usual:.1g} suits this kind of backbone.",
                fix=_edit([backbone.name], f"lr_scale={usual / optimizer.lr:.2g}"),
                serious=_is_serious(evidence),
            )
    elif failing and optimizer.lr > 2 * HIGH_RATE * evidence.usual_rate:
        yield Finding(
            kind="rate_too_high",
            block=None,
            evidence=f"The run does not learn at a rate of {optimizer.lr:g}. "
            f"About {evidence.usual_rate:g} is usual for {optimizer.type}.",
            fix=_lower_rate(evidence),
            serious=_is_serious(evidence),
        )


def to_start_learning(evidence: Evidence) -> str:
    """The override for a run that is stuck with no visible cause."""
    usual, rate = evidence.usual_rate, evidence.settings.optimizer.lr
    if not evidence.has_had(STEPS_TO_LEARN) and usual / 10 < rate < 10 * usual:
        return f"trainer.max_steps={STEPS_TO_LEARN + evidence.settings.schedule.warmup_steps}"
    return _lower_rate(evidence) if usual / 3 < rate < 3 * usual else f"optimizer.lr={usual:g}"


def _not_learning(evidence: Evidence, causes: list[Finding]) -> Iterator[Finding]:
    if evidence.is_early or not evidence.stuck:
        return
    serious = evidence.has_had(STEPS_TO_JUDGE if causes else STEPS_TO_LEARN)
    column, score = list(evidence.scores.items())[-1]
    yield Finding(
        kind="not_learning",
        block=None,
        evidence=f"{column} is {score:.1f}% after {evidence.step} steps; a constant answer gets "
        f"{evidence.baselines[column]:.1f}%.",
        fix=causes[0].fix if causes else to_start_learning(evidence),
        serious=serious,
    )


def _overfitting(evidence: Evidence) -> Iterator[Finding]:
    losses, scores = evidence.series("val/loss"), evidence.scores
    if len(losses) < 3 or losses[-1] < OVERFIT_RISE * min(losses) or evidence.stuck:
        return
    if "train/accuracy" in scores:
        train, val = scores["train/accuracy"], scores["val/accuracy"]
        chance = 100 / math.sqrt(evidence.counts["val"])  # two standard errors, at most
        if train - val < OVERFIT_GAP + chance:
            return
        gap = f"In the last epoch, accuracy was {train - val:.0f} points higher in training"
    else:
        train = evidence.series("train/loss")[-1]
        if losses[-1] < 5 * train:
            return
        gap = f"The training loss is {train:.2g}"
    # Harder examples pay off only over more epochs.
    yield Finding(
        kind="overfitting",
        block=None,
        evidence=f"{gap}; the validation loss rose from {min(losses):.2f} to {losses[-1]:.2f}.",
        fix=f"{_harder_examples(evidence.settings)} trainer.max_epochs={3 * len(losses)}",
        serious=False,
    )


def _harder_examples(settings: Settings) -> str:
    if settings.augment.crop < 1:
        return "augment.mixup=0.4"
    # Strong crops leave too little of a small image.
    gentle = min(settings.model.size) <= 32 and not settings.augment.shift
    return "augment=flip_shift" if gentle else "augment=strong"
