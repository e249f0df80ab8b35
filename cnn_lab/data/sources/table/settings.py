"""The settings of `data=csv`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from cnn_lab.settings.base import AbsolutePath
from cnn_lab.settings.data import DataSettings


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
    uncertain: Literal["positive", "negative", "skip", "class"] | None = None
    """What −1 means in a column that also has 0 or blanks. `class` makes it a class of its own."""
    split_column: str | None = None
    """The heading or number of the column that gives the split, or `none`; found when null."""
    multi_label: bool = False
    """Treat as multi-label even where no cell has two labels; a file's rows are then merged."""
    skip_missing: bool = False
    """Skip the rows whose file is missing, instead of stopping."""
    encoding: str = "utf-8-sig"
    """The table's text encoding, such as `cp1252`, `gbk` or `utf-16`."""

    @property
    def image_root(self) -> Path:
        return self.root or self.table.parent
