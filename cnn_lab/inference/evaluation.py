"""Score a stored run: on its own data as it was split, or on other data whole."""

import math
from dataclasses import dataclass

from torch import Tensor

from cnn_lab.data.dataset import Dataset
from cnn_lab.data.listing import class_key
from cnn_lab.data.sources import load_dataset, load_for_scoring
from cnn_lab.data.table import list_table
from cnn_lab.errors import UserError
from cnn_lab.inference.model import Model
from cnn_lab.runs import RunFolder, Scores, SplitName, SplitRow
from cnn_lab.settings import Settings
from cnn_lab.settings.data import AnyData, Cifar10, Csv, DataSettings

SCORED: tuple[SplitName, ...] = ("val", "test")
SAME_LOSS = 1e-4  # relative; another processor's rounding is far smaller


@dataclass
class Evaluation:
    dataset: Dataset
    is_own: bool
    scores: dict[SplitName, Scores]
    logits: dict[SplitName, Tensor]


def evaluate(run: RunFolder, model: Model, settings: Settings) -> Evaluation:
    """`settings` are the run's with the user's changes, and the model takes them on."""
    data, size = settings.data, settings.model.image_size
    is_own = _source(data) == _source(model.settings.data) or _has_moved(run, model, data)
    if is_own:
        dataset = _own_data(run, data, size)
    else:
        dataset = load_for_scoring(data, size, model.classes, model.multi_label)
    model.classifier.settings = settings
    evaluation = Evaluation(dataset, is_own, {}, {})
    for split in SCORED:
        if dataset.counts[split]:
            evaluation.scores[split], evaluation.logits[split] = model.evaluate(dataset, split)
    return evaluation


def _own_data(run: RunFolder, data: AnyData, size: int) -> Dataset:
    recorded, result = run.read_split(), run.result
    if recorded is None and not isinstance(data, Cifar10):
        raise UserError(
            f"{run.split_file} is missing, so the run's validation images are unknown. "
            "Restore it, or score other data with data=folder data.root=DIR."
        )
    # Training images are not scored, so one that has gone since is no obstacle.
    scored = recorded and [row for row in recorded if row.split != "train"]
    if isinstance(data, Csv):  # the scored images alone may happen to have one label each
        data = data.model_copy(update={"multi_label": result.metric == "map"})
    dataset = load_dataset(data, size, scored or recorded, result.classes)
    dataset.require_counts({split: result.counts[split] for split in SCORED})
    return dataset


def _source(data: AnyData, *ignored: str) -> dict[str, object]:
    """The keys that say which images and labels are meant."""
    return data.model_dump(exclude={*DataSettings.model_fields, *ignored} - {"type"})


def _has_moved(run: RunFolder, model: Model, data: AnyData) -> bool:
    """Whether `data` is the run's own in a new place.

    Two sets often share names such as `cat/1.jpg`, so the run's recorded loss must come out too.
    """
    stored, result = model.settings.data, run.result
    split = next((split for split in SCORED if getattr(result, split)), None)
    if split is None or isinstance(data, Cifar10) != isinstance(stored, Cifar10):
        return False
    if (
        isinstance(data, Csv)
        and _source(data, "root") != _source(stored, "root")  # another table
        and not _labelled(run.read_split() or []) <= _labelled(list_table(data).files)
    ):
        return False
    try:
        as_trained = data.model_copy(update={"resize": stored.resize})
        dataset = _own_data(run, as_trained, model.settings.model.image_size)
    except UserError:
        return False
    losses = model.evaluate(dataset, split)[0]["loss"], getattr(result, split)["loss"]
    return math.isclose(losses[0] or 0, losses[1] or 0, rel_tol=SAME_LOSS, abs_tol=1e-7)


def _labelled(files: list[SplitRow]) -> set[tuple[str, frozenset[str]]]:
    return {(file.path, frozenset(map(class_key, file.labels))) for file in files}
