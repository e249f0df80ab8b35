"""The findings that need a finished run: they read its data and its predictions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from cnn_lab.data.dataset import Dataset
from cnn_lab.data.neighbours import centred
from cnn_lab.data.notes import leak_sentence
from cnn_lab.inference.model import Model, Scored
from cnn_lab.monitor.health import GOOD_SCORE, Evidence, to_start_learning
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.result import Finding, Scores
from cnn_lab.runs.split import SplitName
from cnn_lab.settings import Settings
from cnn_lab.settings.overrides import data_words
from cnn_lab.system.text import command, some

RARE = 8  # times fewer training images than the largest class
ENOUGH_TO_MISS = 20  # validation images of a class that is not rare
GOOD_SCORE_IN_GREY = 97
LEAST_LEAK = 0.005  # of a split; as many simple pictures match by chance
FLAT_RANGE = 4  # levels of 255
MIRROR_SAMPLE, MIRROR_PIXELS = 1000, 2**24
MIRROR_GAP = 0.1  # the share of images whose look-alike changes class in a mirror


@dataclass
class Outcome:
    run: RunFolder
    model: Model
    dataset: Dataset
    scored: dict[SplitName, Scored]
    evidence: Evidence

    @property
    def settings(self) -> Settings:
        return self.model.settings

    @property
    def scores(self) -> Scores:
        """Of the validation images or, without any, of the test images."""
        return next((each.scores for each in self.scored.values()), {})

    @property
    def score(self) -> float:
        return self.scores.get(self.dataset.task.metric, math.nan)

    def new_run(self, experiment: str, *words: str) -> dict[str, Any]:
        """A finding's `fix` and `command`, for another experiment on the same data."""
        words = (f"experiment={experiment}", *data_words(self.settings.data), *words)
        if self.settings.data.type == "arrays":
            call = f"cnn_lab.train({', '.join(map(repr, words))}, data=data)"
            return {"fix": command(*words), "command": call}
        return {"fix": command(*words), "command": command("cnn-lab", *words)}


def review(outcome: Outcome, findings: list[Finding]) -> list[Finding]:
    """The `findings` of training, with those of the data before them and the rest after."""
    causes = [*_flat_input(outcome), *_harmful_augmentation(outcome)]
    findings = causes + findings
    if not any(finding.kind in ("not_learning", "rate_too_high") for finding in findings):
        findings += _class_ignored(outcome)
    if not causes:
        findings += _weak_features(outcome)
    return [*_leak(outcome), *(findings or _no_better_than_constant(outcome))]


def _warning(kind: Any, evidence: str, block: str | None = None, **remedy: Any) -> Finding:
    return Finding(kind=kind, block=block, evidence=evidence, serious=False, **remedy)


def _leak(outcome: Outcome) -> Iterator[Finding]:
    dataset = outcome.dataset
    share = max((dataset.leaked(split).mean() for split in outcome.scored), default=0)
    if share >= LEAST_LEAK:
        lost = dataset.shares_scored_group().mean()
        # Where most groups are on both sides, only a new cut leaves enough to train on.
        cut_anew = lost > 0.5 and not dataset.leaked("test").any()
        fix = "data.folds=5" if cut_anew else "data.drop_leaks=true"
        yield _warning("leak", f"{leak_sentence(dataset)} That flatters the score.", fix=fix)


def _flat_input(outcome: Outcome) -> Iterator[Finding]:
    images, model = outcome.dataset.sample(32), outcome.settings.model
    flat = np.ptp(images, axis=(1, 2)).max(1) <= FLAT_RANGE
    if flat.mean() <= 0.5 or outcome.score >= GOOD_SCORE:
        return
    evidence = (
        f"{flat.mean():.0%} of the images are blank as the network sees them: "
        f"all their values lie within {FLAT_RANGE} levels of 255."
    )
    if np.ptp(images) and model.normalize != "dataset" and not outcome.evidence.backbone:
        yield _warning("flat_input", evidence, fix="model.normalize=dataset")
    else:
        look = command("cnn-lab", "describe", *data_words(outcome.settings.data))
        evidence += " Set data.range to their values, or save them with more contrast."
        yield _warning("flat_input", evidence, fix="", command=look)


def _harmful_augmentation(outcome: Outcome) -> Iterator[Finding]:
    settings = outcome.settings
    flips = {"augment.flip": "false"} if settings.augment.flip else {}
    flips |= {"trainer.tta": "none"} if settings.trainer.tta != "none" else {}
    if flips and not outcome.score > 98 and _mirrors_mislead(outcome.dataset):
        evidence = (
            f"A mirrored image tends to look like another class, so the flips of "
            f"{' and '.join(flips)} mix the classes up."
        )
        fix = " ".join(f"{key}={value}" for key, value in flips.items())
        yield _warning("harmful_augmentation", evidence, fix=fix)
    elif "trainer.tta" in flips and "val" in outcome.scored:
        yield from _harmful_views(outcome)


def _mirrors_mislead(dataset: Dataset) -> bool:
    """Whether an image's nearest look-alike shares its class more often than its mirror's does."""
    rows = dataset.sample_rows(min(MIRROR_SAMPLE, max(200, MIRROR_PIXELS // dataset.size.pixels)))
    chunks = (
        torch.from_numpy(dataset.pixels[chunk])
        for chunk in np.array_split(rows, 1 + len(rows) // 16)
    )
    small = torch.cat([F.adaptive_avg_pool2d(chunk.float().mean(3), 12) for chunk in chunks])
    small -= small.mean((1, 2), keepdim=True)
    plain, mirrored = centred(torch.cat([small, small.flip(2)])).chunk(2)
    _, groups = np.unique(dataset.group_names(rows), return_inverse=True)
    related, strata = (
        torch.from_numpy(groups[:, None] == groups),
        dataset.task.strata(dataset.labels[rows]),
    )
    nearest = (
        (view @ plain.T).masked_fill_(related, -2).argmax(1).numpy() for view in (plain, mirrored)
    )
    same, same_mirrored = (strata[places] == strata for places in nearest)
    return _clearly_more(same, same_mirrored, MIRROR_GAP, errors=4)


def _harmful_views(outcome: Outcome) -> Iterator[Finding]:
    dataset, task = outcome.dataset, outcome.dataset.task
    rows = dataset.rows_of("val")
    labels, averaged = dataset.labels[rows], outcome.scored["val"].logits.numpy()
    plain = outcome.model.logits_of(dataset, rows, dataset.out_of_fold, "none").numpy()
    right, right_with_views = (task.disagreement(each, labels) < 0 for each in (plain, averaged))
    if _clearly_more(right, right_with_views, 0.02, errors=2):
        evidence = (
            f"trainer.tta={outcome.settings.trainer.tta} lowers {task.metric} from "
            f"{task.score(plain, labels)[task.metric]:.1f}% to {outcome.score:.1f}%."
        )
        yield _warning("harmful_augmentation", evidence, fix="trainer.tta=none")


def _clearly_more(one: np.ndarray, other: np.ndarray, share: float, errors: float) -> bool:
    """McNemar's test: `one` is true more often, by this share and this many standard errors."""
    lead = int(one.sum()) - int(other.sum())
    return lead > max(share * len(one), errors * math.sqrt((one != other).sum()))


def _class_ignored(outcome: Outcome) -> Iterator[Finding]:
    dataset, loss = outcome.dataset, outcome.settings.loss
    counts = dataset.class_counts("train")
    scored = next((len(each.logits) for each in outcome.scored.values()), 0)

    def is_ignored(count: int, figures: dict[str, Any]) -> bool:
        images, predicted = figures["images"], figures["predicted"]
        if dataset.task.multi_label:
            # A label's own threshold gives it to some images, even if it was never learnt.
            by_chance = predicted * images / scored
            return (figures["recall"] or 0) / 100 * images <= by_chance + math.sqrt(by_chance)
        # A class that is not rare must be missed often, or chance would explain it.
        is_rare = RARE * count <= counts.max()
        return not figures["recall"] and (is_rare or (not predicted and images >= ENOUGH_TO_MISS))

    classes = zip(counts, outcome.scores.get("classes", {}).items(), strict=False)
    ignored = {
        name: figures["images"]
        for count, (name, figures) in classes
        if count > 1 and figures["images"] and is_ignored(count, figures)
    }
    if sum(ignored.values()) < 2:
        return
    found = "no more than chance would" if dataset.task.multi_label else "none"
    evidence = (
        f"The model finds {found} of the {sum(ignored.values()):,} images of {some(ignored, 8)}."
    )
    if dataset.task.multi_label and getattr(loss, "pos_weight", None) != "balanced":
        yield _warning("class_ignored", evidence, fix="loss=weighted loss.pos_weight=balanced")
    elif not (dataset.task.multi_label or loss.class_weights):
        yield _warning("class_ignored", evidence, fix="loss.class_weights=balanced")
    else:
        yield _warning(
            "class_ignored",
            f"{evidence} More images of them would help most.",
            **_stronger(outcome),
        )


def _weak_features(outcome: Outcome) -> Iterator[Finding]:
    backbone, scores = outcome.evidence.backbone, outcome.scores
    if not (backbone and outcome.model.folds and scores):
        return
    # The backbone learnt from colour photos. On grey pictures, fine-tuning tends to gain more.
    is_grey = not np.ptp(outcome.dataset.sample(8), axis=3).any()
    if outcome.score + scores["margin"] < (GOOD_SCORE_IN_GREY if is_grey else GOOD_SCORE):
        evidence = (
            f"Frozen features are not enough here: {outcome.dataset.task.metric} is "
            f"{outcome.score:.1f}%. That is usual for scans, textures and drawings. "
            "Check audit.csv for wrong labels, and then fine-tune."
        )
        yield _warning("weak_features", evidence, backbone.name, **_stronger(outcome))


def _no_better_than_constant(outcome: Outcome) -> Iterator[Finding]:
    scores, evidence = outcome.scores, outcome.evidence
    if evidence.stuck or (scores and outcome.score <= scores["baseline"] + scores["margin"] / 2):
        sentence = "The run is not clearly better than a constant answer"
        if scores:
            sentence += (
                f": {outcome.score:.1f}% ± {scores['margin']:.1f} against {scores['baseline']:.1f}%"
            )
        can_go_on = evidence.stuck and outcome.settings.optimizer.type != "lbfgs"
        remedy = {"fix": to_start_learning(evidence)} if can_go_on else _stronger(outcome)
        yield _warning("not_learning", f"{sentence}.", **remedy)


def _stronger(outcome: Outcome) -> dict[str, Any]:
    """Frozen features for a run without them, and fine-tuning for a run with them."""
    backbone, settings = outcome.evidence.backbone, outcome.settings
    if not (backbone and outcome.model.folds):
        return outcome.new_run("photos")
    words = [f"model.init_from={outcome.run.path}"]
    words += [f"model.blocks.backbone.model={backbone.settings.model}"]
    words += [f"model.image_size={settings.model.size.typed}"]
    words += [] if settings.loss.picks_one_class else ["loss=sigmoid"]
    # Scans and drawings often have a left and a right.
    return outcome.new_run("finetune", *words, "augment=shift", "trainer.tta=none")
