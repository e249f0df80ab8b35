"""Bring data to a device without making the host wait for it."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

RESIDENT_SHARE = 0.25  # of a GPU's free memory; the rest is left to the step


def send(value: Any, device: torch.device) -> Any:
    """A tensor, or a named tuple with tensors at any depth, on `device`."""
    if isinstance(value, tuple):
        return type(value)(*(send(part, device) for part in value))
    if not isinstance(value, Tensor):
        return value
    if value.is_cpu and device.type == "cuda":
        return value.pin_memory().to(device, non_blocking=True)
    return value.to(device)


class DeviceArray:
    """Gives an array's rows on a device. One that fits on a GPU stays there; others stream."""

    def __init__(self, array: np.ndarray, device: torch.device) -> None:
        self.array, self.device = array, device
        self.resident: Tensor | None = None
        if device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(device)
            if array.nbytes <= RESIDENT_SHARE * free:
                with warnings.catch_warnings(action="ignore"):  # that the array is read-only
                    self.resident = torch.from_numpy(array).to(device)

    def take(self, rows: np.ndarray) -> Tensor:
        if self.resident is None:
            return send(torch.from_numpy(self.array[rows]), self.device)
        return self.resident.index_select(0, send(torch.from_numpy(rows), self.device))
