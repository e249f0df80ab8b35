"""The settings of `data=folder`."""

from typing import Literal

from cnn_lab.settings.base import AbsolutePath, Count
from cnn_lab.settings.data import DataSettings


class Folder(DataSettings):
    type: Literal["folder"] = "folder"
    root: AbsolutePath
    """A folder that holds one folder of images per class."""
    class_depth: Count | None = None
    """How far below the root the class folders lie, counted from 1; found when null."""
    side_files: Literal["skip", "keep"] = "skip"
    """What to do with masks and thumbnails that are named after an image of their class."""
