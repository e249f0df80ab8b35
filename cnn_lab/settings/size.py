"""The size of an image or a feature map."""

from collections.abc import Sequence
from typing import NamedTuple, Self


class Size(NamedTuple):
    height: int
    width: int

    @classmethod
    def of(cls, given: int | Sequence[int]) -> Self:
        """One number stands for a square."""
        return cls(given, given) if isinstance(given, int) else cls(*given)

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of an RGB image's array."""
        return self.height, self.width, 3

    @property
    def pillow(self) -> tuple[int, int]:
        """Pillow puts the width first."""
        return self.width, self.height

    @property
    def typed(self) -> str:
        """As a value of `model.image_size`."""
        return str(self.height) if self.height == self.width else f"[{self.height},{self.width}]"

    def __str__(self) -> str:
        return f"{self.height}×{self.width}"
