"""Refuse settings that are each valid, but cannot train together."""

import math

import psutil
from torch import nn

from cnn_lab.data.batches import batch_size
from cnn_lab.network import Network
from cnn_lab.settings.training import Lbfgs
from cnn_lab.system.errors import UserError
from cnn_lab.training.plan import Plan

BYTES_PER_VALUE = 20  # an output, its gradient, and the loss's copies


def check_trainable(network: Network, plan: Plan, cached_blocks: int) -> None:
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise UserError("Every block has lr_scale 0, so nothing can learn. Raise it for the last.")
    _check_batch(network, plan)
    if plan.settings.data.cross_validation:
        remedy = "set data.cross_validation=null data.val_fraction=0.2"
        _require_cache("data.cross_validation", remedy, plan, cached_blocks)
    if isinstance(plan.settings.optimizer, Lbfgs):
        _require_cache("optimizer=lbfgs", "use optimizer=adamw", plan, cached_blocks)
        _check_lbfgs(network, plan, cached_blocks)


def _check_batch(network: Network, plan: Plan) -> None:
    # Batch norm needs two values of each channel.
    normed = [
        block.name
        for block in network.leaves().values()
        if isinstance(getattr(block, "norm", None), nn.BatchNorm1d | nn.BatchNorm2d)
        and math.prod(block.out_shape[1:]) == 1
    ]
    least = plan.settings.trainer.world_size * (2 if normed else 1)
    if min(batch_size(plan.settings, plan.dataset), plan.dataset.counts["train"]) < least:
        why = f"two for the batch norm of {normed[0]}" if normed else "one"
        raise UserError(
            f"A batch needs at least {least} images: on each device, {why}. Raise data.batch_size."
        )


def _require_cache(setting: str, remedy: str, plan: Plan, cached_blocks: int) -> None:
    if not plan.settings.augment.only_flips:
        raise UserError(
            f"{setting} works on features that are computed once, so it allows no augmentation "
            "but flips. Use augment=none or augment=flip; to train with more, experiment=finetune."
        )
    if not cached_blocks:
        raise UserError(
            f"{setting} works on the output of frozen first blocks, and this model has none worth "
            f"keeping. Give them lr_scale=0, or {remedy}; to train a backbone, experiment=finetune."
        )
    if plan.settings.trainer.world_size > 1:
        raise UserError(f"{setting} runs in one process. Set trainer.devices=1.")


def _check_lbfgs(network: Network, plan: Plan, cached_blocks: int) -> None:
    settings = plan.settings
    if settings.optimizer.weight_decay is None and not settings.data.cross_validation:
        raise UserError(
            "optimizer=lbfgs needs a penalty. Set data.cross_validation=5 to have it chosen, "
            "or give one, as in optimizer.weight_decay=0.05."
        )
    blocks = network.leaves(cached_blocks).values()
    values = sum(math.prod(block.out_shape) for block in blocks) + math.prod(
        network.part(cached_blocks)[0].in_shape
    )
    needed = (
        BYTES_PER_VALUE * values * plan.dataset.counts["train"] * (1 + bool(settings.augment.flip))
    )
    if needed > psutil.virtual_memory().total:
        raise UserError(
            f"optimizer=lbfgs takes all images at once, which needs {needed / 1e9:,.0f} GB here. "
            "Use optimizer=adamw."
        )
