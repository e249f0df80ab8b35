"""Load a run's data, and make the choices that its settings leave to the data."""

from dataclasses import replace

import numpy as np

from cnn_lab.data.dataset import Dataset
from cnn_lab.data.listing import Files
from cnn_lab.data.sources import load_dataset, load_shared, read_source
from cnn_lab.data.split import with_validation
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.split import SplitRow
from cnn_lab.settings import Settings
from cnn_lab.settings.data import DataSettings
from cnn_lab.settings.size import Size
from cnn_lab.settings.training import AutoLoss, CustomLoss
from cnn_lab.system.errors import UserError

# A backbone's time grows with the pixels, so fewer images can afford more.
SIDES = {640: 280, 1280: 224}
"""By the most training images, the side that `model.image_size=auto` gives them."""
SMALLEST_SIDE = 140


def prepare(
    settings: Settings, stored: RunFolder | None = None, in_sweep: bool = False
) -> tuple[Settings, Dataset]:
    """The data, in the split of `stored`, and settings with nothing left on `auto`."""
    if settings.model.image_size == "auto":
        model = settings.model.model_copy(update={"image_size": _side_for(settings)})
        settings = settings.model_copy(update={"model": model})
    if stored and stored.started and stored.result.classes:
        dataset = load_stored(stored, settings.data, settings.model.size, stored.read_split())
    else:
        dataset = _load_new(settings, stored.read_split() if stored else None, in_sweep)
        counts = dataset.task.counts(
            dataset.labels[np.concatenate([dataset.splits["train"], dataset.splits["val"]])]
        )
        dataset = replace(dataset, task=dataset.task.ranked_by(settings.trainer.metric, counts))
    if dataset.measured_range:
        data = settings.data.model_copy(update={"range": dataset.measured_range})
        settings = settings.model_copy(update={"data": data})
    if settings.model.normalize == "auto":
        model = settings.model.model_copy(update={"normalize": _normalize_for(settings, dataset)})
        settings = settings.model_copy(update={"model": model})
    if isinstance(settings.loss, AutoLoss):
        settings = settings.model_copy(update={"loss": dataset.task.choose_loss(settings.loss)})
    if isinstance(settings.loss, CustomLoss) and settings.loss.activation == "auto":
        activation = "sigmoid" if dataset.task.multi_label else "softmax"
        loss = settings.loss.model_copy(update={"activation": activation})
        settings = settings.model_copy(update={"loss": loss})
    return settings, dataset


def _normalize_for(settings: Settings, dataset: Dataset) -> str:
    """In a measurement, such as a temperature, the level itself may tell the class."""
    if settings.model.init_from:
        return RunFolder(settings.model.init_from).read_settings(trust_code=True).model.normalize
    return "dataset" if dataset.extents and settings.data.range != "per_image" else "per_image"


def listed_for_training(data: DataSettings) -> int:
    """The training images before any is opened or set aside for validation."""
    source = read_source(data, Size.of(32))
    if isinstance(source, Files):
        return source.training_images or sum(f.split == "train" for f in source.list(()).files)
    return source.counts["train"]


def _side_for(settings: Settings) -> int:
    images = listed_for_training(settings.data)
    side = next((side for most, side in SIDES.items() if images <= most), SMALLEST_SIDE)
    return round(side / settings.model.patch_side) * settings.model.patch_side


def _load_new(settings: Settings, recorded: list[SplitRow] | None, in_sweep: bool) -> Dataset:
    """A sweep's job that has not started has its `recorded` split already."""
    data, size = settings.data, settings.model.size
    dataset = (load_shared if in_sweep else load_dataset)(data, size, earlier=settings.earlier_runs)
    # A file that was cut short at the end of a line agrees as far as it goes.
    drawn = dataset.split_rows()[: len(recorded)] if recorded else []
    if recorded and [row[:3] for row in recorded] != [row[:3] for row in drawn]:
        # The data changed after the sweep's check.
        found = dataset.measured_range
        followed = load_dataset(
            data.model_copy(update={"range": data.range or found}), size, recorded
        )
        return replace(followed, skipped=dataset.skipped, measured_range=found)
    return dataset


def load_stored(
    run: RunFolder,
    data: DataSettings,
    size: Size,
    recorded: list[SplitRow] | None,
    follow_changes: bool = False,
) -> Dataset:
    """The `recorded` files of a run, or its data that is not files, split as it was."""
    result = run.result
    dataset = load_dataset(
        data, size, recorded, result.task, follow_changes=follow_changes, left_out=result.left_out
    )
    if dataset.paths is None:
        dataset = replace(dataset, task=result.task)
        if result.fingerprint not in (None, dataset.fingerprint):
            raise UserError(
                f"The images or labels of {dataset.origin} have changed since the run began. "
                "Restore them, or start a new run with model.init_from=RUN."
            )
    if result.held_out is None:
        return dataset
    rows = np.concatenate([dataset.splits["train"], dataset.splits["val"]])
    return with_validation(dataset, np.sort(rows), np.isin(np.sort(rows), result.held_out), data)
