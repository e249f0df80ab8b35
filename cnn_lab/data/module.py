"""The DataModule: whole batches by indexing, in an order that the seed and step decide."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from cnn_lab.data.augment import augment
from cnn_lab.data.dataset import Dataset
from cnn_lab.data.sources import load_dataset
from cnn_lab.runs import SplitName
from cnn_lab.settings import Settings

Batch = tuple[Tensor, Tensor]


@dataclass
class Batches:
    """Stands in for a DataLoader. `numbers` is asked afresh each epoch."""

    numbers: Callable[[], range]
    make: Callable[[int], Batch]

    def __len__(self) -> int:
        return len(self.numbers())

    def __iter__(self) -> Iterator[Batch]:
        yield from map(self.make, self.numbers())


class ImageData(pl.LightningDataModule):
    """Batches of uint8 images (batch, height, width, 3) and their labels."""

    def __init__(self, settings: Settings, dataset: Dataset | None = None) -> None:
        super().__init__()
        self.settings = settings
        self.dataset = dataset or load_dataset(settings.data, settings.model.image_size)
        self.steps: range | None = None
        """The steps that the next fit takes; whole epochs from the start when None."""
        self._shuffled: tuple[int, np.ndarray] | None = None

        # Batch norm needs two images on each device, so a smaller remainder joins the last batch.
        trainer = settings.trainer
        full, rest = divmod(self.dataset.counts["train"], settings.data.batch_size)
        self.batches_per_epoch = max(1, full + (rest >= 2 * trainer.devices * trainer.num_nodes))
        self.steps_per_epoch = math.ceil(self.batches_per_epoch / trainer.accumulate_grad_batches)
        self.total_steps = min(
            limit
            for limit in (trainer.max_steps, (trainer.max_epochs or 0) * self.steps_per_epoch)
            if limit
        )

    def sample(self, count: int) -> Tensor:
        """The same few training images on every call, unaugmented."""
        rows = np.random.default_rng(0).permutation(self.dataset.splits["train"])
        return self._take(rows[:count])[0]

    def train_dataloader(self) -> Batches:
        return Batches(self._epoch_numbers, self._train_batch)

    def val_dataloader(self) -> Batches:
        return self._in_order("val")

    def test_dataloader(self) -> Batches:
        return self._in_order("test")

    def _epoch_numbers(self) -> range:
        """This epoch's batches that lie within `steps`, numbered from the start of the run."""
        epoch = self.trainer.current_epoch if self.trainer else 0
        start, stop = 0, self.batches_per_epoch
        if self.steps is not None:
            epoch += self.steps.start // self.steps_per_epoch
            before = epoch * self.steps_per_epoch
            per_step = self.settings.trainer.accumulate_grad_batches
            start = max(start, (self.steps.start - before) * per_step)
            stop = min(stop, (self.steps.stop - before) * per_step)
        return range(epoch * self.batches_per_epoch + start, epoch * self.batches_per_epoch + stop)

    def _train_batch(self, number: int) -> Batch:
        seed, size = self.settings.seed, self.settings.data.batch_size
        epoch, index = divmod(number, self.batches_per_epoch)
        if self._shuffled is None or self._shuffled[0] != epoch:
            order = np.random.default_rng([seed, 0, epoch]).permutation(
                self.dataset.splits["train"]
            )
            self._shuffled = epoch, order
        stop = None if index == self.batches_per_epoch - 1 else (index + 1) * size
        rows = self._share(self._shuffled[1][index * size : stop])
        random = np.random.default_rng([seed, 1, number, self._rank])
        # Dropout draws from torch. Seeding each batch leaves a checkpoint no random state to keep.
        torch_seed = int(random.integers(2**63))
        torch.default_generator.manual_seed(torch_seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(torch_seed)
        images, labels = self._take(rows)
        classes = len(self.dataset.classes)
        return augment(images, labels, self.settings.augment, classes, random, epoch)

    def _in_order(self, split: SplitName) -> Batches:
        rows, size = self.dataset.splits[split], self.settings.data.batch_size
        return Batches(
            lambda: range(0, len(rows), size),
            lambda start: self._take(self._share(rows[start : start + size])),
        )

    def _take(self, rows: np.ndarray) -> Batch:
        pixels, labels = self.dataset.pixels[rows], self.dataset.labels[rows]
        return torch.from_numpy(pixels), torch.from_numpy(labels)

    @property
    def _rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    def _share(self, rows: np.ndarray) -> np.ndarray:
        """This device's part of a batch, with no padding: each image is seen once."""
        return rows[self._rank :: self.trainer.world_size if self.trainer else 1]
