"""The settings of each data source."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, model_validator

from cnn_lab.errors import UserError
from cnn_lab.settings.base import AbsolutePath, Count, Fraction, Index, Section

Resize = Literal["crop", "stretch"]


class DataSettings(Section):
    type: str
    batch_size: Count = 64
    """Images in a batch, over all devices together."""
    val_fraction: Fraction = 0.1
    """The share held out for validation, unless the data has a validation split of its own."""
    split_seed: Index = 0
    """Chooses the validation images; `seed` does not."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """Cross-validation: cut the training data into this many parts, in place of `val_fraction`."""
    fold: Index = 0
    """The part that is held out, from 0."""
    resize: Resize = "crop"
    """`crop` scales the short side and keeps the centre; `stretch` keeps the whole image."""

    @property
    def selection(self) -> str:
        """Equal for settings that have the same images, split in the same way or into folds."""
        return self.model_dump_json(exclude={"batch_size", "resize", "fold", "url"})

    @model_validator(mode="after")
    def _check_fold(self) -> "DataSettings":
        if self.fold >= (self.folds or 1):
            raise UserError(f"data.fold={self.fold} counts from 0, so set data.folds above it.")
        return self


class Cifar10(DataSettings):
    type: Literal["cifar10"] = "cifar10"
    root: AbsolutePath | None = None
    """The folder of `.bin` files, its parent, or the archive; the data home when null."""
    url: str = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
    """Where to download the archive from, when the data home lacks it."""
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = None
    """The checksum of another archive at `url`; when null, it must hold the official files."""


class Folder(DataSettings):
    type: Literal["folder"] = "folder"
    root: AbsolutePath
    """A folder that holds one folder of images per class."""


class Csv(DataSettings):
    type: Literal["csv"] = "csv"
    table: AbsolutePath
    """A table of file names and labels."""
    root: AbsolutePath | None = None
    """The folder of images; the table's own folder when null."""
    file_column: str | None = None
    """The heading, or number from 1, of the column of file names; found when null."""
    label_columns: str | tuple[str, ...] | None = None
    """The column of labels, or the 0/1 columns of the classes; found when null."""
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    """What parts the labels in a cell: a character, `space` or `none`; found when null."""
    multi_label: bool = False
    """Treat as multi-label even where no cell has two labels; a file's rows are then merged."""
    skip_missing: bool = False
    """Skip the rows whose file is missing, instead of stopping."""
    encoding: str = "utf-8-sig"
    """The table's text encoding, such as `cp1252`, `gbk` or `utf-16`."""

    @property
    def image_root(self) -> Path:
        return self.root or self.table.parent


class Demo(DataSettings):
    type: Literal["demo"] = "demo"
    images: Annotated[int, Field(ge=22, le=100_000)] = 4400
    """How many pictures to draw."""
    multi_label: bool = False
    """Draw several shapes to a picture, some of them rare."""


AnyData = Annotated[Cifar10 | Folder | Csv | Demo, Field(discriminator="type")]
