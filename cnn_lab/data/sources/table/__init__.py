"""`data=csv`: a table names the files and gives their labels."""

from cnn_lab.data.listing import Files
from cnn_lab.data.sources.table.reader import list_table
from cnn_lab.data.sources.table.settings import Csv
from cnn_lab.settings.size import Size


def read(data: Csv, size: Size) -> Files:
    origin = f"data.table={data.table}"
    return Files(data.image_root, origin, lambda _: list_table(data), data.multi_label)
