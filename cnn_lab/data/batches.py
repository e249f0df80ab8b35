"""The DataModule. It draws each batch on the host, from the seed and the batch's number alone."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor

from cnn_lab.data.augment import Augment, Draws, apply_draws, draw
from cnn_lab.data.dataset import Dataset
from cnn_lab.data.features import Features, FeatureTable
from cnn_lab.data.prepare import prepare
from cnn_lab.runs.split import SplitName
from cnn_lab.settings import Settings
from cnn_lab.settings.training import Lbfgs

Device = torch.device
CPU = Device("cpu")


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
    """What the host drew for a training step: tensors, beside the data that `rows` points into.

    It is no dataclass, because Lightning's precision plugins would round its fields.
    """

    def __init__(
        self,
        dataset: Dataset,
        rows: Tensor,
        draws: Draws | None,
        seed: Tensor,
        table: FeatureTable | None = None,
        device: Device = CPU,
    ) -> None:
        self.dataset, self.rows, self.draws, self.seed = dataset, rows, draws, seed
        self.table, self.device = table, device

    def to(self, device: Device, non_blocking: bool = False) -> "Batch":
        """Lightning calls this. Only the draws move: the host reads the rows and the seed."""
        if device == self.device:
            return self
        draws = move_data_to_device(self.draws, device)
        return Batch(self.dataset, self.rows, draws, self.seed, self.table, device)

    def apply(self, augment: Augment = apply_draws) -> Examples:
        """Seed torch for dropout, fetch the rows' images and labels, and augment them."""
        # Seeding each batch leaves a checkpoint no random state to keep.
        torch.default_generator.manual_seed(seed := int(self.seed))
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        rows = self.rows.numpy()
        labels = torch.from_numpy(self.dataset.labels[rows]).to(self.device)
        if self.table:
            return self._features(self.table, rows, labels)
        images = torch.from_numpy(self.dataset.pixels[rows]).to(self.device)
        if self.draws is None:
            return images, labels
        return augment(images, labels, self.draws, len(self.dataset.classes))

    def _features(self, table: FeatureTable, rows: np.ndarray, labels: Tensor) -> Examples:
        if self.draws is None:  # every view of every image
            values = torch.from_numpy(table.values).index_select(1, self.rows).flatten(0, 1)
            labels = torch.cat([labels] * len(table.values))
        else:
            mirrored = self.draws.xs[:, 0] > self.draws.xs[:, -1]
            values = table.take(rows, mirrored.int().numpy(force=True)).values
        return Features(values.to(self.device), table.blocks), labels

    def __iter__(self) -> Iterator[Inputs]:
        """Any other LightningModule can write `images, labels = batch`."""
        return iter(self.apply())

    def __getitem__(self, index: int) -> Inputs:
        return self.apply()[index]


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
        seed, draws = torch.tensor(int(random.integers(2**63))), None
        if not settings.augment.is_off and not isinstance(settings.optimizer, Lbfgs):
            draws = draw(self.dataset.pixels, rows, settings.augment, random, epoch)
        return Batch(self.dataset, torch.from_numpy(rows), draws, seed, self.table)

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

    def _take(self, rows: np.ndarray) -> Examples:
        labels = torch.from_numpy(self.dataset.labels[rows])
        if self.table:
            return self.table.take(rows), labels
        return torch.from_numpy(self.dataset.pixels[rows]), labels
