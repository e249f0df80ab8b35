"""The two founding networks as most people write them: stock Lightning and a DataLoader.

python peer_lightning.py cifar10|photo128 DATA.npz [ACCELERATOR]
"""

import json
import sys
import time

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

# Image size, channels, kernel, pooling window, hidden widths, classes.
NETS = {"cifar10": (32, 64, 5, 3, (384, 192), 10), "photo128": (128, 16, 3, 2, (128, 128), 11)}


class Stock(pl.LightningModule):
    def __init__(self, size, channels, kernel, window, widths, classes):
        super().__init__()
        pool, lrn = nn.MaxPool2d(window, 2, ceil_mode=True), nn.LocalResponseNorm(9, 0.001)
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, channels, kernel, padding="same"), nn.ReLU(), pool, lrn),
            *(nn.Conv2d(channels, channels, kernel, padding="same"), nn.ReLU(), lrn, pool),
            *(nn.Flatten(), nn.Linear(channels * (size // 4) ** 2, widths[0]), nn.ReLU()),
            *(nn.Linear(*widths), nn.ReLU(), nn.Linear(widths[1], classes)),
        )
        self.ticks = []

    def validation_step(self, batch, index):
        images, labels = batch
        x = images.permute(0, 3, 1, 2).float().contiguous()
        return nn.functional.cross_entropy(
            self.layers(nn.functional.layer_norm(x, x.shape[1:])), labels
        )

    def training_step(self, batch, index):
        self.ticks.append(time.perf_counter())
        return self.validation_step(batch, index)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    module, data = Stock(*NETS[sys.argv[1]]), np.load(sys.argv[2])
    loaders = [
        DataLoader(
            TensorDataset(
                *(torch.from_numpy(data[f"{split}_{part}"]) for part in ("images", "labels"))
            ),
            batch_size=64,
            shuffle=split == "train",
        )
        for split in ("train", "val")
    ]
    trainer = pl.Trainer(
        accelerator=sys.argv[3] if sys.argv[3:] else "cpu",
        devices=1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, *loaders)
    epoch = time.perf_counter() - module.ticks[0]
    print(json.dumps({"step": float(np.median(np.diff(module.ticks))), "epoch": epoch}))
