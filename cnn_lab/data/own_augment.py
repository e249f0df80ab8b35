"""`augment.path`: a user's own transform, which is named whenever it goes wrong."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cnn_lab.system.errors import UserError
from cnn_lab.system.own_code import described, own_callable, seeded

OVERSHOOT = 0.25  # beyond 0–1, as a bicubic resize or added noise leaves


class OwnAugment:
    def __init__(self, path: str, args: dict[str, Any]) -> None:
        self.path, self.transform = path, own_callable("augment.path", path, args)

    def __call__(self, pixels: np.ndarray, seed: int) -> Tensor:
        """One image at a time, since torchvision would give a whole batch the same draw."""
        with seeded(seed):
            images = torch.from_numpy(pixels).permute(0, 3, 1, 2)
            return torch.stack([self._transformed(image).permute(1, 2, 0) for image in images])

    def _transformed(self, image: Tensor) -> Tensor:
        try:
            result = self.transform(image)
        except Exception as error:
            problem = f"fails on {described(image)}: {type(error).__name__}: {error}"
            raise self._refuse(problem) from error
        if isinstance(result, Image.Image):
            result = torch.tensor(np.asarray(result.convert("RGB"))).permute(2, 0, 1)
        if not isinstance(result, Tensor) or result.shape != image.shape:
            raise self._refuse(
                f"gives {described(result)} for {described(image)}. "
                "It must give a tensor of the same shape, which model.image_size sets"
            )
        result = result.as_subclass(Tensor).detach()
        if result.dtype == torch.uint8:
            return result
        if result.isnan().any():
            raise self._refuse("gives NaN. Look for a division by zero")
        low, high = result.min().item(), result.max().item()
        if not result.is_floating_point() or low < -OVERSHOOT or high > 1 + OVERSHOOT:
            raise self._refuse(
                f"gives {described(result)}, from {low:.3g} to {high:.3g}. It must give uint8, or "
                "floats of 0–1. Leave out Normalize: the network does that itself"
            )
        return (255 * result.clamp(0, 1)).round().byte()

    def _refuse(self, problem: str) -> UserError:
        return UserError(f"augment.path={self.path} {problem}.")
