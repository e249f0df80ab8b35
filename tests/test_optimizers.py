import copy
import pickle

import pytest
import torch

import cnn_lab
from cnn_lab.fast.accelerate import accelerate
from cnn_lab.network import Network
from cnn_lab.settings import training
from cnn_lab.training import optimizers
from cnn_lab.training.schedules import rate_factor


def build():
    torch.manual_seed(0)
    settings = cnn_lab.configure("model=tiny", "model.blocks.conv1.batch_norm=true").model
    network, images = Network(settings, 5), torch.randint(256, (4, 32, 32, 3), dtype=torch.uint8)
    network.initialise(images)
    return network, images


def train(network, optimizer, images):
    for _ in range(3):
        optimizer.zero_grad()
        optimizer.step(lambda: network(images).square().mean().backward())
    return torch.cat([parameter.flatten() for parameter in network.parameters()])


@pytest.mark.parametrize("kind", ["Adam", "AdamW"])
def test_adam_goes_on_from_the_state_of_the_stock_one_bit_for_bit(kind):
    network, images = build()
    settings = getattr(training, kind)(weight_decay=0.1, betas=(0.8, 0.9))
    groups = optimizers._groups(network, 0.1)
    stock = getattr(torch.optim, kind)(groups, settings.lr, settings.betas, fused=True)
    train(network, stock, images)
    twin, state = copy.deepcopy((network, stock.state_dict()["state"]))
    ours = optimizers.build_optimizer(settings, twin, accelerate(twin))
    ours.load_state_dict(ours.state_dict() | {"state": state})
    assert torch.equal(train(twin, ours, images), train(network, stock, images))


@pytest.mark.parametrize("settings", [training.Adam(), training.Muon()], ids=["adam", "muon"])
def test_a_pickled_optimizer_steps_alike(settings):
    network, images = build()
    both = network, optimizers.build_optimizer(settings, network, accelerate(network))
    assert torch.equal(train(*pickle.loads(pickle.dumps(both)), images), train(*both, images))


@pytest.mark.parametrize("warmup", [100, 300, 600])
def test_one_cycle_with_a_warm_up_rises_once_and_falls_once(warmup):
    schedule = training.OneCycle(warmup_steps=warmup)
    rates = [rate_factor(schedule, step, 1000) for step in range(1000)]
    top = rates.index(max(rates))
    assert rates[:top] == sorted(rates[:top]) and rates[top:] == sorted(rates[top:], reverse=True)
    assert torch.tensor(rates).diff().abs().max() < 0.01
    assert rates[0] < 0.001
    assert rates[warmup:] == [
        rate_factor(training.OneCycle(), s, 1000) for s in range(warmup, 1000)
    ]
