"""The settings of augmentation. All is off by default; `augment=` options switch parts on."""

from typing import Annotated, Any, Literal

from pydantic import Field

from cnn_lab.settings.base import Fraction, Index, NonNegative, Positive, Section


class AugmentSettings(Section):
    flip: bool | Literal["alternate"] = False
    """Mirror half the images; `alternate` mirrors each image every other epoch."""
    shift: Index = 0
    """Move by up to this many pixels, reflecting at the edges."""
    crop: Annotated[Positive, Field(le=1)] = 1.0
    """The least share of the area that a resized crop keeps."""
    colour: Fraction = 0.0
    """The most that brightness, contrast and saturation change."""
    cutout: Fraction = 0.0
    """The side of a blanked square, as a share of the image's."""
    mixup: NonNegative = 0.0
    """Blend pairs of images, with weights from Beta(mixup, mixup)."""
    cutmix: NonNegative = 0.0
    """Paste a box of another image, with an area from Beta(cutmix, cutmix)."""
    path: str | None = None
    """The import path of a transform of your own, which each image goes through first."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Further arguments for it."""

    @property
    def is_off(self) -> bool:
        return not self.model_dump(exclude_defaults=True)

    @property
    def only_flips(self) -> bool:
        """Whether it shows an image in no more than two ways."""
        return self.model_dump(exclude_defaults=True).keys() <= {"flip"}

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)
