"""A network's frozen first blocks, whose output for an image is computed once and cached."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from cnn_lab.data.cache import one_by_one
from cnn_lab.data.dataset import Dataset
from cnn_lab.data.feature_cache import fill_from_cache
from cnn_lab.data.features import FeatureTable
from cnn_lab.fast.accelerate import accelerate
from cnn_lab.inference.views import View
from cnn_lab.network import Network
from cnn_lab.settings import Settings
from cnn_lab.settings.blocks import Module
from cnn_lab.settings.model import walk
from cnn_lab.system.devices import exact_arithmetic
from cnn_lab.system.hardware import cpu_name

VERSION = 3
"""Raise this when the same weights would give another output."""
BATCH_PIXELS = 2**19
PROBED, MAX_ROUNDING = 8, 0.15  # rounding of 0.08 cost a quarter of a point, and 0.21 a whole one
MIN_MULTIPLICATIONS = 25  # for each value of the output; with fewer, reading it is no faster
MAX_LARGE_BYTES = 10**9  # for outputs that are larger than their images


def cacheable_blocks(network: Network, settings: Settings, images: int) -> int:
    """How many of the first blocks a run computes only once; 0 if that would not pay."""
    count = network.frozen_blocks()
    if not count or not settings.augment.only_flips:
        return 0
    values = math.prod(network.part(0, count)[-1].out_shape)
    work = sum(block.multiplications for block in network.leaves(0, count).values())
    fits = 4 * values <= 3 * network.image_size.pixels or 4 * values * images <= MAX_LARGE_BYTES
    return count if fits and work >= MIN_MULTIPLICATIONS * values else 0


class FrozenBlocks:
    def __init__(
        self, network: Network, settings: Settings, count: int, bf16: bool, exact: bool = False
    ) -> None:
        """`exact` keeps them in fp32, where they would use bf16 or integers."""
        self.network, self.settings, self.count = network, settings, count
        self.quantise = settings.trainer.precision != "fp32" and not exact
        self.bf16, fast = bf16 and not exact, settings.trainer.fast_kernels
        self._forward = accelerate(network, fast, stop=count, quantise=self.quantise).forward

    @torch.no_grad()
    @exact_arithmetic()
    def __call__(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            return self._forward(images).float()

    @torch.no_grad()
    @exact_arithmetic()
    def rounds_too_much(self, dataset: Dataset) -> bool:
        """Whether rounding moves a few images' outputs far, beside how much those differ.

        That happens in a backbone with large outliers, and with images that are all alike.
        """
        if not self.quantise:
            return False
        images = torch.tensor(dataset.sample(PROBED), device=self.network.normalize.mean.device)
        exact = self.network(images, 0, self.count)
        error, spread = self(images) - exact, exact - exact.mean(0)
        return not error.norm() <= MAX_ROUNDING * spread.norm()  # NaN too

    def table(
        self, dataset: Dataset, rows: np.ndarray, views: Sequence[View], training: bool = False
    ) -> FeatureTable:
        """The output for each view of each of `rows`."""
        shape = self.network.part(0, self.count)[-1].out_shape
        values = np.zeros((len(views), len(dataset.pixels), *shape), np.float32)
        images = (
            (view(torch.from_numpy(pixels[None])).numpy()[0], outputs[row])
            for view, outputs in zip(views, values, strict=True)
            for row, pixels in zip(rows, one_by_one(dataset.pixels, rows), strict=True)
        )
        device, batch_size = self.network.normalize.mean.device, BATCH_PIXELS // dataset.size.pixels
        computed = fill_from_cache(
            self._name(),
            images,
            count=len(views) * len(rows),
            output_bytes=values[0, 0].nbytes,
            compute=lambda pixels: self(torch.from_numpy(pixels).to(device)).cpu().numpy(),
            batch_size=max(1, batch_size),
            whole_set=training,
        )
        return FeatureTable(self.count, values, rows, computed)

    def _name(self) -> str:
        """A hash of all that decides the output for given pixels."""
        model, normalize = self.settings.model, self.network.normalize
        blocks = model.blocks[: self.count]
        # A data home may be shared by CPUs that round differently.
        machine = normalize.mean.device.type, cpu_name(), torch.backends.cpu.get_cpu_capability()
        how = VERSION, self.bf16, self.quantise, self.settings.trainer.fast_kernels, machine
        described = [block.model_dump(exclude={"name", "weights"}) for block in blocks]
        digest = hashlib.sha256(repr((how, model.size, model.normalize, described)).encode())
        for module in (normalize, *self.network.part(0, self.count)):
            for tensor in module.state_dict().values():
                digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
        if any(isinstance(block, Module) for block in walk(blocks)):
            # A user's code may have changed while its weights have not.
            noise = np.random.default_rng(0).integers(256, size=(1, *model.size.shape), dtype="B")
            output = self(torch.from_numpy(noise).to(normalize.mean.device))
            digest.update(output.cpu().numpy().tobytes())
        return digest.hexdigest()[:32]


@torch.no_grad()
@exact_arithmetic()
def head_logits(
    network: Network, table: FeatureTable, rows: np.ndarray, head: dict[str, Tensor], views: int = 1
) -> Tensor:
    """The logits of `rows`, averaged over the first `views`. `head` replaces those weights."""
    device, was_training = network.normalize.mean.device, network.training
    head = {key: value.to(device) for key, value in head.items()}
    step = max(1, BATCH_PIXELS // table.values[0, 0].size)
    logits = []
    network.eval()
    for batch in np.split(rows, range(step, len(rows), step)):
        features = torch.from_numpy(table.values[:views, batch]).to(device)
        each = [functional_call(network, head, (view, table.blocks)) for view in features]
        logits.append(torch.stack(each).mean(0).cpu())
    network.train(was_training)
    return torch.cat(logits)
