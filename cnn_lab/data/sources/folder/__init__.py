"""`data=folder`: the classes and the splits follow from the folders' names."""

from functools import partial

from cnn_lab.data.listing import Files
from cnn_lab.data.sources.folder.layout import list_folders
from cnn_lab.data.sources.folder.settings import Folder
from cnn_lab.settings.size import Size


def read(data: Folder, size: Size) -> Files:
    return Files(data.root, f"data.root={data.root}", partial(list_folders, data))
