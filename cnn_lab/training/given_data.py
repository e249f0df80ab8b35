"""Images that the Python API was given as `data=`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from cnn_lab.data.sources import arrays
from cnn_lab.settings import Settings
from cnn_lab.system.errors import UserError
from cnn_lab.system.ranks import launched


def reading(data: Any, settings: Settings) -> AbstractContextManager[None]:
    """A context in which a plan with these settings finds `data`."""
    if data is None:
        return nullcontext()
    if settings.data.type != "arrays":
        raise UserError(f"The settings say data={settings.data.type}, so leave out data=.")
    if settings.trainer.devices > 1 and not launched():
        raise UserError("Other processes cannot see data=. Start the script with torchrun.")
    return arrays.given(data)
