"""Keller Jordan's airbench recipe for 94% with Muon, written anew as one plain torch script.

python peer_airbench.py CIFAR_FOLDER [compile]

It trains once and scores once, with no warm-up run and no scoring between epochs.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

DEVICE, DTYPE = ("cuda", torch.half) if torch.cuda.is_available() else ("cpu", torch.float)
EPOCHS, WHITENING_EPOCHS, BATCH, SHIFT = 8, 3, 2000, 2
FILTER_RATE, BIAS_RATE, HEAD_RATE, DECAY = 0.24, 0.053, 0.67, 0.004


def read(folder, pattern):
    files = sorted(Path(folder).glob(pattern))
    records = np.concatenate([np.fromfile(file, np.uint8) for file in files]).reshape(-1, 3073)
    records = torch.from_numpy(records).to(DEVICE)
    return records[:, 1:].reshape(-1, 3, 32, 32).float(), records[:, 0].long()


def unit(inputs, outputs, pool):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False, dtype=DTYPE)
    nn.init.dirac_(conv.weight[:inputs].detach())
    norm = nn.BatchNorm2d(outputs, eps=1e-12, momentum=0.4)
    norm.weight.requires_grad_(False)
    return [conv, *[nn.MaxPool2d(2)] * pool, norm, nn.GELU()]


def build(images):
    patches = F.unfold(images.float(), 2).mT.flatten(0, 1)
    variances, axes = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (axes / (variances + 5e-4).sqrt()).T.reshape(12, 3, 2, 2)
    layers = [nn.Conv2d(3, 24, 2, dtype=DTYPE), nn.GELU()]
    layers[0].weight.requires_grad_(False).copy_(torch.cat([filters, -filters]))
    for inputs, outputs in (24, 64), (64, 256), (256, 256):
        layers += unit(inputs, outputs, pool=True) + unit(outputs, outputs, pool=False)
    head = nn.Linear(256, 10, bias=False, dtype=DTYPE)
    head.weight.detach().div_(head.weight.detach().std())
    network = nn.Sequential(*layers, nn.MaxPool2d(3), nn.Flatten(), head)
    return network.to(DEVICE, memory_format=torch.channels_last)


def orthogonal(matrix):
    x = matrix.bfloat16()
    x = x / (x.norm() + 1e-7)
    for _ in range(3):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


def shuffled_crops(padded):
    order = torch.randperm(len(padded), device=DEVICE)
    corners = torch.randint(2 * SHIFT + 1, (2, len(padded), 1), device=DEVICE)
    ys, xs = corners + torch.arange(32, device=DEVICE)
    crops = padded.permute(0, 2, 3, 1)[order[:, None, None], ys[:, :, None], xs[:, None]]
    return crops.permute(0, 3, 1, 2), order


def train(network, images, labels, orthogonal):
    learning = [parameter for parameter in network.parameters() if parameter.requires_grad]
    whitening, *biases = [parameter for parameter in learning if parameter.dim() == 1]
    velocities = {p: torch.zeros_like(p) for p in learning if p.dim() == 4}
    parts = [([whitening], BIAS_RATE), (biases, BIAS_RATE), (learning[-1:], HEAD_RATE)]
    groups = [{"params": part, "peak": rate, "weight_decay": DECAY / rate} for part, rate in parts]
    sgd = torch.optim.SGD(groups, momentum=0.85, nesterov=True, fused=True)
    mirrored = torch.rand(len(images), 1, 1, 1, device=DEVICE) < 0.5
    padded = F.pad(torch.where(mirrored, images.flip(3), images), [SHIFT] * 4, "reflect")
    size = min(BATCH, len(images))
    steps = len(images) // size
    for epoch in range(EPOCHS):
        whitening.requires_grad_(epoch < WHITENING_EPOCHS)
        crops, order = shuffled_crops(padded.flip(3) if epoch % 2 else padded)
        for step in range(steps):
            rows, done = slice(step * size, (step + 1) * size), epoch + step / steps
            logits, targets = network(crops[rows]) / 256, labels[order[rows]]
            F.cross_entropy(logits, targets, label_smoothing=0.2, reduction="sum").backward()
            for group, end in zip(groups, (WHITENING_EPOCHS, EPOCHS, EPOCHS), strict=True):
                group["lr"] = group["peak"] * (1 - done / end)
            sgd.step()
            with torch.no_grad():
                for weight, velocity in velocities.items():
                    update = weight.grad.add(velocity.mul_(0.6).add_(weight.grad), alpha=0.6)
                    update = orthogonal(update.flatten(1)).view(weight.shape)
                    weight.mul_(len(weight) ** 0.5 / weight.norm())
                    weight.sub_(update, alpha=FILTER_RATE * (1 - done / EPOCHS))
            network.zero_grad()


@torch.no_grad()
def predict(network, images):
    """Over six views, of which the two that are not shifted count double."""
    padded = F.pad(images, [1] * 4, "reflect")
    views = [(2, images), (1, padded[..., :32, :32]), (1, padded[..., 2:, 2:])]
    return sum(weight * (network(view) + network(view.flip(3))) for weight, view in views).argmax(1)


def main(folder, mode="eager"):
    torch.backends.cudnn.benchmark = True
    (images, labels), (tests, answers) = read(folder, "data_*.bin"), read(folder, "test_*.bin")
    std, mean = torch.std_mean(images, (0, 2, 3), keepdim=True)
    images, tests = (
        ((each - mean) / std).to(DTYPE, memory_format=torch.channels_last)
        for each in (images, tests)
    )
    start, network = time.perf_counter(), build(images[:5000])
    if mode == "compile":
        network.compile(mode="max-autotune")
    train(network, images, labels, torch.compile(orthogonal) if mode == "compile" else orthogonal)
    guesses = torch.cat([predict(network.eval(), batch) for batch in tests.split(BATCH)])
    accuracy = 100 * float((guesses == answers).float().mean())
    print(json.dumps({"accuracy": accuracy, "seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main(*sys.argv[1:])
