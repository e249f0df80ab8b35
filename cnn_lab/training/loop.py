"""Lightning's Trainer, set up for a plan."""

from pathlib import Path

import pytorch_lightning as pl
from pytorch_lightning.strategies import DDPStrategy, Strategy

from cnn_lab.data.batches import ImageData
from cnn_lab.system.devices import exact_arithmetic
from cnn_lab.training import cluster
from cnn_lab.training.graphs import GraphStrategy, can_replay
from cnn_lab.training.module import Classifier
from cnn_lab.training.plan import Plan


def fit(plan: Plan, classifier: Classifier, data: ImageData, callback: pl.Callback) -> None:
    """Take the steps that `data` gives batches for."""
    settings, length = plan.settings.trainer, data.length
    first_epoch = data.steps.start // length.steps_per_epoch if data.steps else 0
    trainer = pl.Trainer(
        accelerator=plan.device,
        devices=settings.devices,
        num_nodes=settings.num_nodes,
        strategy=_strategy(plan),
        plugins=[cluster.Environment()],
        max_epochs=length.epochs - first_epoch,
        accumulate_grad_batches=settings.accumulate_grad_batches,
        limit_val_batches=None if len(data.dataset.splits["val"]) else 0,
        reload_dataloaders_every_n_epochs=1,  # the first and last epochs may be partial
        callbacks=[callback],
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        # Under Slurm, Lightning would load any hpc_ckpt_1.ckpt that lies in the working folder.
        default_root_dir=Path(__file__).parent,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,  # it would count a resumed run from zero
    )
    with exact_arithmetic():
        trainer.fit(classifier, data)


def _strategy(plan: Plan) -> Strategy | str:
    if plan.device == "cuda" and can_replay(plan.settings):
        return GraphStrategy("cuda:0")
    return DDPStrategy() if plan.settings.trainer.world_size > 1 else "auto"
