"""The data sources, and the two ways to load one: for training, and for scoring alone.

Every module or package here is a source, so a source's helpers go inside its package. A source has
a settings class, and a function `read(data, size)` that gives `Files` or a whole `Dataset`.
Checking any setting imports all of these modules, so they put off slow imports such as NumPy.
"""

import functools
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from cnn_lab.data.listing import Files
from cnn_lab.runs.split import SplitRow
from cnn_lab.settings.data import DataSettings, sources
from cnn_lab.settings.size import Size
from cnn_lab.system.errors import UserError

if TYPE_CHECKING:
    from cnn_lab.data.dataset import Dataset
    from cnn_lab.task import Task


def load_dataset(
    data: DataSettings,
    size: Size | int | tuple[int, int],
    recorded: list[SplitRow] | None = None,
    task: "Task | None" = None,
    earlier: tuple[Path, ...] = (),
    follow_changes: bool = False,
    left_out: frozenset[str] = frozenset(),
) -> "Dataset":
    """Data to train on. With a run's `recorded` split and `task`, it is exactly that run's data.

    Otherwise the split follows that of the `earlier` runs, as far as they had the same images.
    """
    from cnn_lab.data import corrections, files, split
    from cnn_lab.data.images import Decoding

    source = read_source(data, size := Size.of(size))
    if not isinstance(source, Files):
        if data.group not in (None, "none"):
            raise UserError(
                f"data.group needs image files, and data={data.type} has none. Remove it."
            )
        return split.for_training(source, data, earlier)
    source = corrections.on_files(source, data.correction_tables)
    decoding = Decoding.of(data, size)
    if recorded is None:
        listed = files.load_listed(source, data, decoding._replace(range=data.range or "unknown"))
        dataset = split.for_training(listed, data, earlier)
        return dataset if data.range else files.with_one_scale(dataset, source, decoding)
    dataset = files.load_recorded(source, decoding, recorded, task, follow_changes, left_out)
    return replace(dataset, out_of_fold=split.is_out_of_fold(dataset, data))


def load_shared(data: DataSettings, size: Size, earlier: tuple[Path, ...]) -> "Dataset":
    """For a sweep, whose jobs mostly share their data: it is read again only for other settings."""
    return _load_last(data.model_copy(update={"batch_size": 1}), size, earlier=earlier)


_load_last = functools.lru_cache(maxsize=1)(load_dataset)


def load_for_scoring(data: DataSettings, size: Size, task: "Task") -> "Dataset":
    """Other data than a run's own: all of it in `test`, and labelled for the run's `task`."""
    from cnn_lab.data import corrections, files
    from cnn_lab.data.dataset import encode_labels
    from cnn_lab.data.images import Decoding

    dataset = read_source(data, size)
    if isinstance(dataset, Files):
        source = corrections.on_files(dataset, data.correction_tables)
        dataset = files.load_listed(source, data, Decoding.of(data, size), task.classes)
    else:
        dataset = corrections.on_dataset(dataset, data.correction_tables)
    rows = dataset.rows
    labels = encode_labels(task, map(dataset.label_names, rows), rows, len(dataset.pixels))
    splits = {"train": rows[:0], "val": rows[:0], "test": rows}
    return replace(dataset, task=task, labels=labels, splits=splits)  # type: ignore[arg-type]


def read_source(data: DataSettings, size: Size) -> "Files | Dataset":
    return sources()[type(data)].read(data, size)
