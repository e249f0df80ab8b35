"""At the end of a run, learn from its held-out images how far its answers can be trusted."""

import numpy as np
import torch

from cnn_lab.data.dataset import Dataset
from cnn_lab.inference.doubt import directions, least_sureness, similarity
from cnn_lab.inference.model import Model, Scored
from cnn_lab.runs.doubt import Experience, write_experience
from cnn_lab.runs.result import Calibration
from cnn_lab.runs.split import SplitName
from cnn_lab.task.calibration import fit_temperature, fit_thresholds

STATED_PRECISIONS = (95, 99)
MOST_KNOWN_IMAGES, MOST_KNOWN_VALUES = 4096, 2**22
LEAST_IMAGES = 512
TRAINED_PER_KNOWN = 20  # so computing the features takes about 2% of the training's time


def calibrate(model: Model, dataset: Dataset) -> dict[SplitName, Scored]:
    """Give the model its calibration, store what `--doubt` needs, and score the run."""
    dataset = model.regrouped(dataset)
    logits = model.held_out_logits(dataset)
    if "val" not in logits or not logits["val"].isfinite().all():
        return model.evaluate(dataset, logits)
    leaked = dataset.leaked("val")
    clean = ~leaked if leaked.any() and not leaked.all() else slice(None)  # a slice copies nothing
    rows, held_out = dataset.rows_of("val")[clean], logits["val"][clean]
    labels = dataset.labels[rows]
    calibration = model.calibration = Calibration(
        temperature=fit_temperature(model.loss, held_out, torch.from_numpy(labels))
    )
    if model.task.multi_label:
        calibration.thresholds = fit_thresholds(held_out.numpy(), labels).tolist()
    scored = model.evaluate(dataset, logits)

    leads = scored["val"].leads[clean]
    sureness = model.sureness(leads).numpy()
    right = model.task.disagreement(leads.numpy(), labels) < 0
    for percent in STATED_PRECISIONS:
        answered = sureness >= least_sureness(sureness, right, percent / 100)
        calibration.answered[percent] = round(100 * float(answered.mean()), 1)
    write_experience(model.run, Experience(*_familiarity(model, dataset, rows), sureness, right))
    return scored


def _familiarity(
    model: Model, dataset: Dataset, held_out: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    result = model.run.result
    seen = result.epochs * dataset.counts["train"]
    count = MOST_KNOWN_IMAGES if result.cached_blocks else seen // TRAINED_PER_KNOWN
    count = min(max(count, LEAST_IMAGES), MOST_KNOWN_IMAGES)
    rows = _evenly(dataset, min(count, max(32, MOST_KNOWN_VALUES // model.feature_count)))
    features = model.features_of(dataset, rows).nan_to_num()
    known = directions(features, centre := features.mean(0)).half()

    held_out = np.random.default_rng(0).permutation(held_out)[: max(count // 2, LEAST_IMAGES)]
    cosines = directions(model.features_of(dataset, held_out), centre) @ known.float().T
    # Out of fold, a held-out image is also a training image. A new picture has no copy there.
    _, groups = np.unique(dataset.group_names(np.append(held_out, rows)), return_inverse=True)
    cosines[torch.from_numpy(groups[: len(held_out), None] == groups[len(held_out) :])] = -1
    return centre.numpy(), known.numpy(), similarity(cosines).numpy()


def _evenly(dataset: Dataset, count: int) -> np.ndarray:
    """Training images from each class in turn, so that a rare class is familiar too."""
    rows = dataset.sample_rows(dataset.counts["train"])
    strata = dataset.task.strata(dataset.labels[rows])
    order = strata.argsort(kind="stable")
    turns = np.arange(len(rows)) - np.searchsorted(strata[order], strata[order])
    return rows[order][turns.argsort(kind="stable")[:count]]
