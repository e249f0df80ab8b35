"""The settings of `data=cifar10`."""

from typing import Annotated, Literal

from pydantic import Field

from cnn_lab.settings.base import AbsolutePath
from cnn_lab.settings.data import DataSettings


class Cifar10(DataSettings):
    type: Literal["cifar10"] = "cifar10"
    root: AbsolutePath | None = None
    """The folder of `.bin` files, its parent, or the archive; the data home when null."""
    url: str = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
    """Where to download the archive from, when the data home lacks it."""
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = None
    """The checksum of another archive at `url`; when null, it must hold the official files."""
