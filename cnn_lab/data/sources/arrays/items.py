"""Whatever is given as `data=`, as images and the names of their labels."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from cnn_lab.data.images import Source
from cnn_lab.data.images.arrays import channels_last
from cnn_lab.data.listing import SPLIT_WORDS
from cnn_lab.runs.split import SplitName
from cnn_lab.system.errors import UserError
from cnn_lab.system.own_code import described, seeded

FORMS = "Give (images, labels), a Dataset of (image, label), or a dict of train, val and test."


class Items:
    """The images of one split."""

    def __init__(self, data: Any, split: SplitName) -> None:
        self.split, self.classes = split, _classes(data)
        if isinstance(data, DataLoader):
            raise UserError(
                "data= is a DataLoader. Give its .dataset: a run makes its own batches."
            )
        if isinstance(data, str | os.PathLike | np.ndarray | Tensor | Mapping):
            raise UserError(f"data= is {described(data)}. {FORMS}")
        if "Normalize(" in repr(_inherited(data, "transform")):
            raise UserError(
                "The transform of data= has Normalize, so the model would misread image files. "
                "Leave it out: the network does that itself."
            )
        if isinstance(data, tuple | list) and len(data) == 2:
            data = _paired(*data)
        elif isinstance(data, IterableDataset) or not hasattr(data, "__len__"):
            if not isinstance(data, Iterable):
                raise UserError(f"data= is {described(data)}, which has no length. {FORMS}")
            with seeded(0):
                data = list(data)
        self.pairs: Sequence[Any] = data
        self._row_length: int | None = None

    def __len__(self) -> int:
        return len(self.pairs)

    def __iter__(self) -> Iterator[tuple[str, Source, tuple[str, ...]]]:
        return map(self.item, range(len(self)))

    def item(self, index: int) -> tuple[str, Source, tuple[str, ...]]:
        """Its name in tables and messages, its image and its labels."""
        name = f"{self.split} image {index}".removeprefix("train ")
        try:
            pair = self.pairs[index]
        except Exception as error:
            raise UserError(f"data= fails on {name}: {type(error).__name__}: {error}") from error
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UserError(f"data= gives {described(pair)} for {name}, not (image, label).")
        image = channels_last(pair[0])
        if isinstance(image, np.ndarray) and image.dtype.kind == "f" and np.isnan(image).any():
            raise UserError(f"data= has NaN in {name}. Replace it, as with numpy.nan_to_num.")
        try:
            return name, image, self._names(pair[1])
        except ValueError as error:
            raise UserError(
                f"data= gives {name} the label {pair[1]!r:.60}: {error}. Give a class's name or "
                "number; for several labels, a list of names or a row of 0 and 1."
            ) from error

    def is_random(self) -> bool:
        draws = set()
        for seed in range(8):
            with seeded(seed):
                image = self.item(0)[1]
            draws.add(image.tobytes() if isinstance(image, np.ndarray | Image.Image) else None)
        return len(draws) > 1

    def _names(self, label: Any) -> tuple[str, ...]:
        label = list(label) if isinstance(label, set | frozenset) else label
        values = np.asarray(label.numpy(force=True) if isinstance(label, Tensor) else label)
        each = values.ravel().tolist()
        if all(isinstance(name, str) for name in each):
            if not all(map(str.strip, each)):
                raise ValueError("it is empty")
            return tuple(sorted(set(each)))
        if values.dtype.kind not in "buif" or not all(float(n).is_integer() for n in each):
            raise ValueError("it is neither a name nor a whole number")
        self._row_length = self._row_length or len(each)
        if len(each) != self._row_length or (len(each) > 1 and set(each) - {0, 1}):
            raise ValueError("it is no row of 0 and 1 of the same length as the others")
        numbers = np.flatnonzero(each).tolist() if len(each) > 1 else [int(each[0])]
        if self.classes is None:
            return tuple(map(str, numbers))
        if not all(0 <= number < len(self.classes) for number in numbers):
            raise ValueError(f"the Dataset has {len(self.classes)} classes, counted from 0")
        return tuple(str(self.classes[number]) for number in numbers)


def splits_of(data: Any) -> list[Items]:
    named = data if isinstance(data, Mapping) else {"train": data}
    sides = [SPLIT_WORDS.get(str(word).lower()) for word in named]
    if "train" not in sides or None in sides or len(set(sides)) < len(sides):
        raise UserError(f"data= has the keys {', '.join(map(str, named))}. {FORMS}")
    parts = [Items(part, side) for part, side in zip(named.values(), sides, strict=True) if side]
    known = next((part.classes for part in parts if part.classes is not None), None)
    for part in parts:
        if not len(part):
            raise UserError(f"data= has no {part.split} images.")
        part.classes = known if part.classes is None else part.classes
    return parts


def _paired(images: Any, labels: Any) -> list[tuple[Any, Any]]:
    try:
        # Through NumPy, since a pandas table would give its column names.
        labels = labels.to_numpy() if hasattr(labels, "to_numpy") else labels
        images, labels = list(images), list(labels)
        return list(zip(images, labels, strict=True))
    except ValueError as error:
        raise UserError(
            f"data= has {len(images):,} images and {len(labels):,} labels. Give one for each."
        ) from error
    except TypeError as error:
        raise UserError(f"data= is {described(images)} and {described(labels)}. {FORMS}") from error


def _classes(data: Any) -> Any:
    """The names of the labels' numbers, unless a transform has changed those."""
    first: Any
    first, *others = _inherited(data, "classes") or [None]
    if any(list(other) != list(first) for other in others):
        raise UserError("The parts of data= have different classes. Give each label as a name.")
    return None if _inherited(data, "target_transform") else first


def _inherited(data: Any, name: str) -> list[Any]:
    """A `Subset` or a `ConcatDataset` has what its Datasets have."""
    if (own := getattr(data, name, None)) is not None:
        return [own]
    parts = getattr(data, "datasets", [getattr(data, "dataset", None)])
    return [found for part in parts if part is not None for found in _inherited(part, name)]
