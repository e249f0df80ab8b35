"""The settings that all data sources share, and the registry of sources."""

import functools
import importlib
import operator
import pkgutil
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    model_validator,
)

from cnn_lab.settings.base import AbsolutePath, Count, Fraction, Index, Number, Section
from cnn_lab.system.errors import UserError

Resize = Literal["stretch", "pad", "crop"]
DECODING_KEYS = ("resize", "range", "bands")
_ONE_OR_MORE = BeforeValidator(lambda given: [given] if isinstance(given, int) else given)


class DataSettings(Section):
    type: str
    batch_size: Count = 64
    """Images in a batch, over all devices together."""
    val_fraction: Fraction = 0.1
    """The share held out for validation, unless the data has a validation split of its own."""
    split_seed: Index = 0
    """Chooses the validation images; `seed` does not."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """Cut the training data into this many parts and hold one out, in place of `val_fraction`."""
    fold: Index = 0
    """The part that is held out, from 0."""
    group: Annotated[str, Field(min_length=1)] | None = None
    """Which images stay in one split: a column, `folder`, a regular expression or `none`."""
    train_on_val: bool = False
    """Add your own validation split to the training images."""
    drop_leaks: bool = False
    """Leave out training images whose copies or group are in your own validation or test split."""
    split_from: AbsolutePath | None = None
    """A run whose split to keep. `model.init_from` implies it."""
    cross_validation: Annotated[int, Field(ge=2, le=100)] | None = None
    """Score and audit every training image out of fold, with this many folds, within one run."""
    corrections: AbsolutePath | tuple[AbsolutePath, ...] | None = None
    """A table of `path` and `correction` (a label or `skip`), such as `audit.csv`; or a list."""
    resize: Resize = "stretch"
    """`stretch` and `pad` keep the whole picture; `crop` keeps its centre."""
    range: tuple[Number, Number] | Literal["per_image"] | None = None
    """`[low,high]`: black and white in images of more than 8 bits. Measured when null."""
    bands: Annotated[tuple[Count, ...], Field(min_length=1, max_length=3), _ONE_OR_MORE] | None = (
        None
    )
    """One to three bands or pages of a TIFF, counted from 1."""

    @property
    def correction_tables(self) -> tuple[Path, ...]:
        """Later tables win."""
        return (self.corrections,) if isinstance(self.corrections, Path) else self.corrections or ()

    @property
    def selection(self) -> str:
        """Equal for settings that have the same images, split in the same way or into folds."""
        return repr(self.model_dump(exclude={"batch_size", "fold", "url", *DECODING_KEYS}))

    @model_validator(mode="after")
    def _check(self) -> "DataSettings":
        if self.fold >= (self.folds or 1):
            raise UserError(f"data.fold={self.fold} counts from 0, so set data.folds above it.")
        if isinstance(self.range, tuple) and self.range[0] >= self.range[1]:
            raise UserError("data.range goes from black up to white, as in data.range=[0,4095].")
        return self


@functools.cache
def sources() -> dict[type[DataSettings], ModuleType]:
    """The registry: each module of `data/sources/`, under the settings class that it reads.

    The modules are plug-ins, so they are found when first needed and never imported by name. The
    annotation of `data` in a module's `read` names its class, so it must not be a string.
    """
    package = importlib.import_module("cnn_lab.data.sources")
    found = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    modules = [importlib.import_module(each.name) for each in found]
    return {module.read.__annotations__["data"]: module for module in modules}


def _any_source(_: Any, handler: GetCoreSchemaHandler) -> Any:
    union = functools.reduce(operator.or_, sources())
    return handler.generate_schema(Annotated[union, Field(discriminator="type")])


AnyData = Annotated[DataSettings, GetPydanticSchema(_any_source)]
