"""Hand the rest of a run to Lightning's Trainer, if it can be trained."""

import math
from pathlib import Path

import pytorch_lightning as pl
from pytorch_lightning.strategies import DDPStrategy
from torch import nn

from cnn_lab.data.module import ImageData
from cnn_lab.errors import UserError
from cnn_lab.training import cluster, machine
from cnn_lab.training.module import Classifier
from cnn_lab.training.supervisor import Stop, Supervisor, check_patience


def check_trainable(classifier: Classifier, data: ImageData) -> None:
    """Refuse settings that are each valid, but cannot train together."""
    trainer, counts = data.settings.trainer, data.dataset.counts
    blocks = classifier.network.leaves().values()
    if not any(parameter.requires_grad for parameter in classifier.network.parameters()):
        raise UserError("Every block has lr_scale 0, so nothing can learn. Raise it for the last.")
    # Batch norm needs two values of each channel.
    normed = [b.name for b in blocks if _has_batch_norm(b) and math.prod(b.out_shape[1:]) == 1]
    least = cluster.world_size(trainer) * (2 if normed else 1)
    if min(data.settings.data.batch_size, counts["train"]) < least:
        why = f"two for the batch norm of {normed[0]}" if normed else "one"
        raise UserError(
            f"A batch needs at least {least} images: on each device, {why}. Raise data.batch_size."
        )
    if trainer.patience and not counts["val"]:
        raise UserError("trainer.patience needs validation data. Set data.val_fraction=0.1.")


def _has_batch_norm(block: nn.Module) -> bool:
    return isinstance(getattr(block, "norm", None), nn.BatchNorm1d | nn.BatchNorm2d)


def fit(supervisor: Supervisor) -> Stop | None:
    """Train from the supervisor's progress to the limit, or say what stopped it sooner."""
    classifier, data, progress = supervisor.classifier, supervisor.data, supervisor.progress
    settings = data.settings.trainer
    data.steps = range(progress.step, data.total_steps)
    classifier.first_step, classifier.total_steps = progress.step, data.total_steps
    if not data.steps:
        return None
    trainer = pl.Trainer(
        accelerator=machine.accelerator(settings),
        devices=settings.devices,
        num_nodes=settings.num_nodes,
        strategy=DDPStrategy() if cluster.world_size(settings) > 1 else "auto",
        plugins=[cluster.plugin()],
        max_epochs=math.ceil(data.total_steps / data.steps_per_epoch)
        - progress.step // data.steps_per_epoch,
        accumulate_grad_batches=settings.accumulate_grad_batches,
        limit_val_batches=None if data.dataset.counts["val"] else 0,
        reload_dataloaders_every_n_epochs=1,  # the first and last epochs may be partial
        callbacks=[supervisor],
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        # Under Slurm, Lightning would load any hpc_ckpt_1.ckpt that lies in the working folder.
        default_root_dir=Path(__file__).parent,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,  # it would count a resumed run from zero
    )
    try:
        check_patience(progress, data)
        trainer.fit(classifier, datamodule=data)
    except Stop as stop:
        return stop
    return None
