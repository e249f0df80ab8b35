"""`data=demo`: pictures that are drawn once, and then read as a folder or a table."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from cnn_lab.data.listing import Files
from cnn_lab.data.sources import folder, table
from cnn_lab.settings.data import DataSettings
from cnn_lab.settings.size import Size


class Demo(DataSettings):
    type: Literal["demo"] = "demo"
    images: Annotated[int, Field(ge=22, le=100_000)] = 4400
    """How many pictures to draw."""
    multi_label: bool = False
    """Draw several shapes to a picture, some of them rare."""

    @property
    def root(self) -> Path:
        """The pictures' folder. They are drawn first if they are not there."""
        from cnn_lab.data.sources.demo.shapes import drawn

        return drawn(self.images, self.multi_label)


def read(data: Demo, size: Size) -> Files:
    if data.multi_label:
        labels = table.Csv(table=data.root / "labels.csv", multi_label=True, label_separator="|")
        return replace(table.read(labels, size), distinct=True)
    return replace(
        folder.read(folder.Folder(root=data.root, side_files="keep"), size), distinct=True
    )
