"""Train the blocks after the frozen ones once for each fold, to score and audit every image."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from cnn_lab.data import copies
from cnn_lab.data.batches import ImageData, Length
from cnn_lab.data.features import FeatureTable
from cnn_lab.data.groups import joined
from cnn_lab.data.lots import into_folds
from cnn_lab.data.neighbours import nearest
from cnn_lab.inference.frozen import head_logits
from cnn_lab.monitor.audit import audit
from cnn_lab.runs.checkpoints import Folds
from cnn_lab.system.console import progress_bar
from cnn_lab.training.loop import fit
from cnn_lab.training.module import Classifier
from cnn_lab.training.plan import Plan
from cnn_lab.training.state import CrossValidated, RunState

STRONGEST_PENALTY = 3.0  # times the features' variance, over the number of classes
PENALTY_STEP = 10**-0.5
MOST_PENALTIES = 9
LEAST_GAIN = 0.005  # in the loss, for which a weaker penalty is still tried


class Trial(NamedTuple):
    """One penalty's heads, and the summed loss of each on the fold that it never saw."""

    penalty: float
    heads: list[dict[str, Tensor]]
    losses: np.ndarray


def cross_validate(plan: Plan, state: RunState, callback: pl.Callback) -> CrossValidated:
    dataset, data, table = plan.dataset, plan.settings.data, state.table
    assert table and data.cross_validation
    rows, count = dataset.splits["train"], data.cross_validation
    keys, labels = dataset.keys[rows].tolist(), dataset.labels[rows]

    # A head that has seen an image's near copy would flatter its score.
    neighbours = nearest(table.values[0, rows], copies.NEIGHBOURS)
    near, before = copies.by_features(neighbours), dataset.group_names(rows)
    groups = joined(before, *near)
    group_of = {old: new for old, new in zip(before, groups, strict=True) if old != new}
    fold_of = into_folds(dataset.task.strata(labels), groups, count, data.split_seed)
    held = [fold_of == fold for fold in range(count)]

    trials = _try_penalties(plan, state.starting_point(), table, held, callback)
    losses = np.nan_to_num([trial.losses for trial in trials], nan=1e30)
    # The other folds choose a fold's penalty, so that its own labels cannot flatter its score.
    choices = [np.delete(losses, fold, 1).sum(1).argmin() for fold in range(count)]
    heads = [trials[choice].heads[fold] for fold, choice in enumerate(choices)]

    logits = torch.empty(len(rows), len(dataset.classes))
    for head, mask in zip(heads, held, strict=True):
        logits[mask] = head_logits(state.classifier.network, table, rows[mask], head)
    task, answers = dataset.task, logits.numpy()
    suspects = audit(dataset, answers, neighbours, near)
    return CrossValidated(
        Folds(dict(zip(keys, fold_of.tolist(), strict=True)), group_of, heads, suspects),
        weight_decay=trials[losses.sum(1).argmin()].penalty,
        scores=state.classifier.loss.score(logits, torch.from_numpy(labels)),
        fold_scores=[task.score(answers[mask], labels[mask])[task.metric] for mask in held],
    )


def _try_penalties(
    plan: Plan,
    start: Classifier,
    table: FeatureTable,
    held: list[np.ndarray],
    callback: pl.Callback,
) -> list[Trial]:
    """From strong to weak, while the loss falls. Each fit goes on from its fold's last."""
    dataset, trials = plan.dataset, list[Trial]()
    rows, classifiers = dataset.splits["train"], [start] * len(held)
    strata = dataset.task.strata(dataset.labels[rows])
    with progress_bar("Cross-validating", None) as advance:
        for penalty in _penalties(plan, table):
            heads, losses = [], np.zeros(len(held))
            for fold, mask in enumerate(held):
                splits = {"train": rows[~mask], "val": rows[:0], "test": rows[:0]}
                others = replace(dataset, splits=splits)  # type: ignore[arg-type]
                steps = range(Length.of(plan.settings, others).total_steps)
                trained = classifiers[fold] = classifiers[fold].fork(table.blocks, penalty, steps)
                fit(plan, trained, ImageData(plan.settings, others, steps, table), callback)
                heads.append(trained.head_weights(table.blocks))
                # No penalty helps an image whose class the other folds lack.
                if len(judged := rows[mask & np.isin(strata, strata[~mask])]):
                    logits = head_logits(trained.network, table, judged, heads[-1])
                    labels = torch.from_numpy(dataset.labels[judged])
                    losses[fold] = len(judged) * float(trained.loss(logits, labels))
                advance(1)
            trials.append(Trial(penalty, heads, losses))
            if len(trials) > 1 and not (trials[-2].losses - losses).sum() > LEAST_GAIN * len(rows):
                break
    return trials


def _penalties(plan: Plan, table: FeatureTable) -> list[float]:
    if (given := plan.settings.optimizer.weight_decay) is not None:
        return [given]
    variance = float(table.sample.var(0).mean())
    strongest = STRONGEST_PENALTY * variance / len(plan.dataset.classes)
    return [float(f"{strongest * PENALTY_STEP**n:.2g}") for n in range(MOST_PENALTIES)]
