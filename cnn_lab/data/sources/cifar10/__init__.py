"""`data=cifar10`: CIFAR-10's binary files, downloaded if need be."""

from typing import TYPE_CHECKING

from cnn_lab.data.sources.cifar10.settings import Cifar10
from cnn_lab.settings.size import Size

if TYPE_CHECKING:
    from cnn_lab.data.dataset import Dataset


def read(data: Cifar10, size: Size) -> "Dataset":
    from cnn_lab.data.sources.cifar10 import archive, records

    return records.load(archive.locate(data), size)
