"""The recipe of experiment=finetune as a stock timm loop, on the split of a run of it.

It leaves out the checkpoints, the summaries and the final scores with mirrored views.

python benchmarks/peer_timm.py RUN [bf16]
"""

import sys

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from cnn_lab.runs.folder import RunFolder


class Photos:
    def __init__(self, run, split, side):
        root, classes = run.read_settings().data.root, run.result.classes
        rows = [row for row in run.read_split() if row.split == split]
        self.items = [(root / row.path, classes.index(row.labels[0])) for row in rows]
        self.transform = transforms.Compose(
            [
                transforms.Resize(side),
                transforms.CenterCrop(side),
                transforms.RandomHorizontalFlip(0.5 if split == "train" else 0),
                transforms.ToTensor(),
                transforms.Normalize(
                    timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
                ),
            ]
        )

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        path, label = self.items[index]
        return self.transform(Image.open(path).convert("RGB")), label


def main(folder, precision="fp32"):
    run = RunFolder(folder)
    settings = run.read_settings()
    train, val = (
        DataLoader(
            Photos(run, split, settings.model.image_size),
            settings.data.batch_size,
            split == "train",
        )
        for split in ("train", "val")
    )
    model = timm.create_model(
        settings.model.blocks[0].model, True, num_classes=len(run.result.classes)
    )
    head = list(model.get_classifier().parameters())
    body = [p for p in model.parameters() if not any(p is own for own in head)]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": head}])
    rates = [settings.optimizer.lr * block.lr_scale for block in settings.model.blocks]
    epochs = settings.trainer.max_epochs
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, epochs * len(train))
    criterion = torch.nn.CrossEntropyLoss(label_smoothing=settings.loss.label_smoothing)
    autocast = torch.autocast("cpu", enabled=precision == "bf16")
    for _ in range(epochs):
        model.train()
        for images, labels in train:
            optimizer.zero_grad()
            with autocast:
                loss = criterion(model(images), labels)
            loss.backward()
            optimizer.step()
            schedule.step()
        model.eval()
        with torch.no_grad(), autocast:
            correct = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in val)
        print(f"Validation accuracy {100 * correct / len(val.dataset):.2f}%")


if __name__ == "__main__":
    main(*sys.argv[1:])
