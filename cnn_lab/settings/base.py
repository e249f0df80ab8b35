"""What all settings share. Nothing in this package imports torch, so typos answer at once."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from cnn_lab.system.storage import user_path


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


_NUMBER = BeforeValidator(_not_boolean)
Count = Annotated[int, Field(ge=1), _NUMBER]
Index = Annotated[int, Field(ge=0, lt=2**32), _NUMBER]
Number = Annotated[float, _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Fraction = Annotated[float, Field(ge=0, lt=1), _NUMBER]
AbsolutePath = Annotated[Path, AfterValidator(user_path), PlainSerializer(str, when_used="json")]
