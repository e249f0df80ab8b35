"""`data=` in Python: arrays with labels, or a torch Dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal

from cnn_lab.data.listing import Files
from cnn_lab.settings.data import DataSettings
from cnn_lab.settings.size import Size
from cnn_lab.system.errors import UserError

if TYPE_CHECKING:
    from cnn_lab.data.sources.arrays.reader import Reader

_reader: "ContextVar[Reader | None]" = ContextVar("reader", default=None)


class Arrays(DataSettings):
    type: Literal["arrays"] = "arrays"


@contextmanager
def given(data: Any) -> Iterator[None]:
    """Meanwhile, `data` is what this source reads. Settings are text, so they cannot hold it."""
    from cnn_lab.data.sources.arrays.reader import Reader

    token = _reader.set(Reader(data))
    try:
        yield
    finally:
        _reader.reset(token)


def read(data: Arrays, size: Size) -> Files:
    if not (reader := _reader.get()):
        raise UserError(
            "The images are given in Python, and no run stores them. To score image files, add "
            "data=folder data.root=DIR. To train, pass the images as data= to cnn_lab.train, "
            "cnn_lab.resume or cnn_lab.repeat."
        )
    return reader.files(data, size)
