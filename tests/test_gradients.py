"""Random networks have the gradients that float64 gives, which finds the libraries' own bugs.

docs/architecture.md shows how to run more of them, and on each instruction set.
"""

import copy
import os
import random

import pytest
import torch

from cnn_lab.fast import accelerate as fast
from cnn_lab.network import Network
from cnn_lab.settings.model import ModelSettings
from cnn_lab.system.errors import UserError

FIRST = int(os.environ.get("GRADIENT_FIRST_SEED", 0))
SEEDS = int(os.environ.get("GRADIENT_SEEDS", 12))
COMPILED_SHARE = 6  # compiling takes far longer than a step, so one seed in six does it


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(fast, "MIN_MULTIPLICATIONS", 0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def random_conv(rng):
    return {
        "type": "conv",
        "channels": rng.choice([1, 3, 4, 7, 8, 16, 24, 32, 33, 64]),
        "kernel": rng.choice([1, 1, 2, 3, 3, 3, 4, 5, 7]),
        "stride": rng.choice([1, 1, 2, 2, 3, 4]),
        "groups": rng.choice([1, 1, 1, 1, 1, 2, "depthwise"]),
        "padding": rng.choice(["same", "same", "same", "valid"]),
        "bias": rng.random() < 0.7,
        "activation": rng.choice(["gelu", "silu", "tanh", "elu", "none"]),
    }


def random_block(rng):
    window = {"kernel": rng.randint(1, 4), "stride": rng.randint(1, 3)}
    own = {"out_channels": 16, "kernel_size": rng.randint(1, 5), "stride": rng.randint(1, 4)}
    own |= {"padding": rng.randint(0, 3), "dilation": rng.randint(1, 2)}
    return rng.choice(
        [
            random_conv(rng),
            {"type": "residual", "blocks": [random_conv(rng)]},
            {"type": "module", "path": "torch.nn.Conv2d", "args": own},
            {"type": rng.choice(["max_pool", "avg_pool"]), **window},
            {"type": "lrn", "radius": rng.randint(1, 5), "alpha": 0.3},
            {"type": "batch_norm"},
            {"type": "group_norm", "groups": rng.choice([1, 2])},
        ]
    )


def random_network(rng):
    while True:
        blocks = [random_conv(rng), random_block(rng), random_block(rng)]
        hidden = {"type": "dense", "units": 17, "activation": "tanh"}  # rounding can flip a ReLU
        blocks += rng.choice([[], [{"type": "global_pool"}], [hidden]])
        settings = ModelSettings.model_validate({"blocks": [*blocks, {"type": "dense"}]})
        size = rng.randint(2, 20), rng.randint(2, 20)
        try:
            network = Network(settings.model_copy(update={"image_size": size}), 5)
        except UserError:  # a window outgrew its map, or groups do not divide the channels
            continue
        images = torch.randint(256, (rng.choice([5, 8, 16]), *size, 3), dtype=torch.uint8)
        network.initialise(images)
        return network, images


def gradients(network, images, weights, bf16=False, accelerated=False):
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        logits = fast.accelerate(network, accelerated).forward(images)
    return torch.autograd.grad((logits * weights).sum(), list(network.parameters()))


@pytest.mark.parametrize("seed", range(FIRST, FIRST + SEEDS))
def test_a_random_network_has_the_gradients_of_float64(seed):
    torch.manual_seed(seed)
    network, images = random_network(random.Random(seed))
    weights = torch.randn(len(images), 5)
    exact = gradients(copy.deepcopy(network).double(), images, weights)
    # Some gradients are zero but for rounding, as of a bias before a norm.
    floor = max(gradient.norm() for gradient in exact) / 10
    names = [name for name, _ in network.named_parameters()]
    for accelerated in (False, True) if seed % COMPILED_SHARE == 0 else (False,):
        for threads in (1, 2, 4):
            torch.set_num_threads(threads)
            # In bf16, rounding changes the winner of a pool's window here and there.
            for bf16, tolerance in ((False, 1e-3), (True, 0.3)):
                got = gradients(network, images, weights, bf16, accelerated)
                for name, ours, right in zip(names, got, exact, strict=True):
                    error = (ours - right).norm() / (right.norm() + floor)
                    assert error < tolerance, (name, accelerated, threads, bf16)
