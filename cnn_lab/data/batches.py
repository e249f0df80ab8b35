"""The DataModule. It draws each batch on the host, from the seed and the batch's number alone."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from cnn_lab.data.augment import Augment, Draws, apply_draws, draw
from cnn_lab.data.dataset import Dataset
from cnn_lab.data.features import Features, FeatureTable
from cnn_lab.data.own_augment import OwnAugment
from cnn_lab.data.prepare import prepare
from cnn_lab.data.transfer import DeviceArray, send
from cnn_lab.runs.split import SplitName
from cnn_lab.settings import Settings
from cnn_lab.settings.training import Lbfgs

Inputs = Tensor | Features
Examples = tuple[Inputs, Tensor]


def batch_size(settings: Settings, dataset: Dataset) -> int:
    whole = isinstance(settings.optimizer, Lbfgs)
    return dataset.counts["train"] if whole else settings.data.batch_size


class Length(NamedTuple):
    batches_per_epoch: int
    steps_per_epoch: int
    total_steps: int

    @classmethod
    def of(cls, settings: Settings, dataset: Dataset) -> "Length":
        trainer = settings.trainer
        # Batch norm needs two images on each device, so a smaller remainder joins the last batch.
        full, rest = divmod(dataset.counts["train"], batch_size(settings, dataset))
        batches = max(1, full + (rest >= 2 * trainer.world_size))
        steps = math.ceil(batches / trainer.accumulate_grad_batches)
        limits = (trainer.max_steps, (trainer.max_epochs or 0) * steps)
        return cls(batches, steps, min(filter(None, limits)))

    @property
    def epochs(self) -> int:
        return math.ceil(self.total_steps / self.steps_per_epoch)


class Batch:
    """A training step's examples, and what the host drew for them.

    It is no dataclass, because Lightning's precision plugins would round its fields.
    """

    def __init__(
        self, inputs: Inputs, labels: Tensor, draws: Draws | None, seed: int | None, classes: int
    ) -> None:
        self.inputs, self.labels, self.draws = inputs, labels, draws
        self.seed, self.classes = seed, classes

    @property
    def size(self) -> int:
        return len(self.labels)

    def tensors(self) -> list[Tensor]:
        return list(_tensors((self.inputs, self.labels, self.draws)))

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        """Lightning calls this."""
        inputs, labels = send(self.inputs, device), send(self.labels, device)
        return Batch(inputs, labels, send(self.draws, device), self.seed, self.classes)

    def seed_torch(self) -> None:
        """For dropout. Seeding each batch leaves a checkpoint no random state to keep."""
        if self.seed is None:
            return
        torch.default_generator.manual_seed(self.seed)
        if self.labels.is_cuda:
            torch.cuda.manual_seed(self.seed)
        elif self.labels.is_mps:
            torch.mps.manual_seed(self.seed)

    def apply(self, augment: Augment = apply_draws) -> Examples:
        """Seed torch, and augment the images on their device."""
        self.seed_torch()
        if self.draws is None or isinstance(self.inputs, Features):
            return self.inputs, self.labels
        return augment(self.inputs, self.labels, self.draws, self.classes)

    def __iter__(self) -> Iterator[Inputs]:
        """Any other LightningModule can write `images, labels = batch`."""
        return iter(self.apply())

    def __getitem__(self, index: int) -> Inputs:
        return self.apply()[index]


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for part in value:
            yield from _tensors(part)


@dataclass
class Loader:
    """Stands in for a DataLoader. `numbers` is asked afresh for each epoch."""

    numbers: Callable[[], range]
    make: Callable[[int], Batch | Examples]

    def __len__(self) -> int:
        return len(self.numbers())

    def __iter__(self) -> Iterator[Batch | Examples]:
        yield from map(self.make, self.numbers())


class ImageData(pl.LightningDataModule):
    """Batches of uint8 images (batch, height, width, 3) and their labels."""

    def __init__(
        self,
        settings: Settings,
        dataset: Dataset | None = None,
        steps: range | None = None,
        table: FeatureTable | None = None,
    ) -> None:
        """It gives the batches of `steps`, or without them, whole epochs.

        With a `table`, batches hold its features in place of the images.
        """
        super().__init__()
        self.settings, self.dataset = (settings, dataset) if dataset else prepare(settings)
        self.steps, self.table = steps, table
        self.length = Length.of(settings, self.dataset)
        self._inputs: DeviceArray | None = None

    def teardown(self, stage: str) -> None:
        self._inputs = None  # frees the device's copy

    def train_dataloader(self) -> Loader:
        order = functools.lru_cache(maxsize=1)(self._order)
        return Loader(self._epoch_numbers, lambda number: self._draw(number, order))

    def val_dataloader(self) -> Loader:
        return self._in_order("val")

    def test_dataloader(self) -> Loader:
        return self._in_order("test")

    def _epoch_numbers(self) -> range:
        """This epoch's batches that lie within `steps`, numbered from the start of the run."""
        batches, steps_per_epoch, _ = self.length
        epoch = self.trainer.current_epoch if self.trainer else 0
        start, stop = 0, batches
        if self.steps is not None:
            epoch += self.steps.start // steps_per_epoch
            before = epoch * steps_per_epoch
            per_step = self.settings.trainer.accumulate_grad_batches
            start = max(start, (self.steps.start - before) * per_step)
            stop = min(stop, (self.steps.stop - before) * per_step)
        return range(epoch * batches + start, epoch * batches + stop)

    def _order(self, epoch: int) -> np.ndarray:
        random = np.random.default_rng([self.settings.seed, 0, epoch])
        return random.permutation(self.dataset.splits["train"])

    def _draw(self, number: int, order: Callable[[int], np.ndarray]) -> Batch:
        settings, size = self.settings, batch_size(self.settings, self.dataset)
        epoch, index = divmod(number, self.length.batches_per_epoch)
        stop = None if index == self.length.batches_per_epoch - 1 else (index + 1) * size
        rows = self._share(order(epoch)[index * size : stop])
        random = np.random.default_rng([settings.seed, 1, number, self._rank])
        seed, classes = int(random.integers(2**63)), len(self.dataset.classes)
        if self.table and isinstance(settings.optimizer, Lbfgs):  # every view of every image
            views = np.arange(len(self.table.values)).repeat(len(rows))
            examples = self._take(np.resize(rows, len(views)), views)
            return Batch(*examples, None, seed, classes)
        if settings.augment.is_off:
            return Batch(*self._take(rows), None, seed, classes)
        draws = draw(self.dataset.pixels, rows, settings.augment, random, epoch)
        if self.table:
            mirrored = draws.xs[:, 0] > draws.xs[:, -1]
            return Batch(*self._take(rows, mirrored.numpy()), None, seed, classes)
        images, labels = self._take(rows)
        if self._own_augment:
            own = self._own_augment(self.dataset.pixels[rows], int(random.integers(2**63)))
            images = send(own, labels.device)
        return Batch(images, labels, draws, seed, classes)

    @functools.cached_property
    def _own_augment(self) -> OwnAugment | None:
        augment = self.settings.augment
        return OwnAugment(augment.path, augment.args) if augment.path else None

    def _in_order(self, split: SplitName) -> Loader:
        rows, size = self.dataset.splits[split], self.settings.data.batch_size
        return Loader(
            lambda: range(0, len(rows), size),
            lambda start: self._take(self._share(rows[start : start + size])),
        )

    @property
    def _rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    def _share(self, rows: np.ndarray) -> np.ndarray:
        """This device's part of a batch. Nothing is padded, so each image is seen once."""
        return rows[self._rank :: self.trainer.world_size if self.trainer else 1]

    def _take(self, rows: np.ndarray, views: np.ndarray | int = 0) -> Examples:
        """The rows' examples on the Trainer's device. Only a table has more `views` than one."""
        table = self.table
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        if self._inputs is None or self._inputs.device != device:
            array = table.flat if table else self.dataset.pixels
            self._inputs = DeviceArray(array, device)
        inputs = self._inputs.take(rows + views * len(self.dataset.pixels))
        labels = send(torch.from_numpy(self.dataset.labels[rows]), device)
        return (Features(inputs, table.blocks) if table else inputs), labels
