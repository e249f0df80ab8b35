"""Both founding networks against TensorFlow's values."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import cnn_lab
from cnn_lab.fast.accelerate import accelerate
from cnn_lab.network import Network
from cnn_lab.task import make_task
from cnn_lab.task.losses import Loss

GOLDEN = json.loads((Path(__file__).parent / "fixtures" / "golden.json").read_text())
LAYERS = ["conv1", "conv2", "local3", "local4", "logits"]


def example(name, classes):
    """The network, images and labels that TensorFlow was given, from NumPy's frozen generator."""
    network = Network(cnn_lab.configure(f"model={name}").model, classes)
    random, side = np.random.RandomState(0), network.image_size.height
    images = torch.tensor(random.randint(0, 256, (4, side, side, 3)), dtype=torch.uint8)
    labels = torch.tensor(random.randint(0, classes, 4), dtype=torch.int64)
    with torch.no_grad():
        for block in map(network.leaves().get, LAYERS):
            to_tensorflow = (2, 3, 1, 0) if block.weight.dim() == 4 else (1, 0)
            weight = block.weight.permute(to_tensorflow)
            weight.copy_(torch.tensor(random.normal(0, block.init.std, weight.shape)))
            block.bias.copy_(torch.tensor(random.normal(0.1, 0.02, len(block.bias))))
    return network, images, labels


def assert_near(found, expected):
    expected = np.array(expected)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("case", ["standardised", "raw"])
@pytest.mark.parametrize(
    ("name", "classes", "parameters"), [("cifar10", 10, 1_756_426), ("photo128", 11, 2_117_979)]
)
def test_matches_tensorflow(name, classes, parameters, case, fast):
    network, images, labels = example(name, classes)
    golden = GOLDEN[name][case]
    if case == "raw":
        network.normalize.mode = "dataset"
        network.normalize.std.fill_(1)
    logits = accelerate(network, fast).forward(images)
    losses = {
        loss: Loss(
            cnn_lab.configure(f"loss={loss}").loss, make_task("abcdefghijk"[:classes], False)
        )
        for loss in golden["losses"]
    }
    losses["weighted"].fit(np.ones(classes, int), classes)
    losses["sparse_softmax"](logits, labels).backward()
    norms = {
        f"{layer}/{kind}": getattr(network.leaves()[layer], attribute).grad.norm().item()
        for layer in LAYERS
        for kind, attribute in (("weights", "weight"), ("biases", "bias"))
    }

    assert sum(p.numel() for p in network.parameters()) == parameters
    assert_near(logits.detach(), golden["logits"])
    assert_near([f(logits, labels).item() for f in losses.values()], [*golden["losses"].values()])
    assert_near(
        [norms[key] for key in golden["gradient_norms"]], [*golden["gradient_norms"].values()]
    )
