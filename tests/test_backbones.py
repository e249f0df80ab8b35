"""A backbone that learns on the fast path equals timm's, and so does each of its kernels."""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cnn_lab
from cnn_lab.fast.accelerate import accelerate
from cnn_lab.network import Network
from cnn_lab.system import hardware

if not hardware.runs_kernels():
    pytest.skip("the fast path is off on this machine", allow_module_level=True)

from cnn_lab.fast import backbone
from cnn_lab.fast.kernels import tiles
from cnn_lab.fast.kernels.depthwise import DepthwiseConv
from cnn_lab.fast.kernels.direct import DirectConv
from cnn_lab.fast.kernels.pooling import Geometry
from cnn_lab.fast.kernels.products import paired

SEEDS = int(os.environ.get("FAST_PATH_SEEDS", 4))


def error(got, expected, floor=0.0):
    return ((got.double() - expected.double()).norm() / (expected.double().norm() + floor)).item()


@pytest.mark.parametrize("method", ["winograd", "patches", "depthwise", "direct"])
@pytest.mark.parametrize("seed", range(SEEDS))
def test_each_convolution_equals_torch(method, seed):
    rng = random.Random(f"{method} {seed}")
    torch.manual_seed(seed)
    size, stride = (3, 1) if method == "winograd" else (rng.randint(1, 5), rng.randint(1, 3))
    sides, depth = (rng.randint(5, 27), rng.randint(5, 27)), rng.choice([2, 16, 22, 70])
    channels, groups = (
        (depth, depth) if method == "depthwise" else (rng.choice([2, 16, 24, 150]), 1)
    )
    before = rng.randrange(size), rng.randrange(size)
    if method == "direct":
        depth, before = 3, (before[0], before[0])
    after = rng.randrange(size)
    out = tuple(
        (side + b + after - size) // stride + 1 for side, b in zip(sides, before, strict=True)
    )
    s, bf16 = tiles.Sliding(size, stride, before, out), seed % 2 and paired(torch.bfloat16)
    function, plan = {
        "winograd": (tiles.TiledConv, tiles.winograd(s, rng.randint(2, 4 if bf16 else 5))),
        "patches": (tiles.TiledConv, tiles.patches(s)),
        "depthwise": (DepthwiseConv, s),
        "direct": (DirectConv, Geometry(size, out, before[0], None, stride)),
    }[method]
    x = torch.randn(13, *sides, depth).to(torch.bfloat16 if bf16 else torch.float32)
    filters, bias = torch.randn(channels, size, size, depth // groups), torch.randn(channels)
    learning = [each.requires_grad_() for each in (filters, bias, x)[: 2 + (method != "direct")]]
    grad = torch.randn(len(x), *out, channels).to(x.dtype)

    def with_gradients(result):
        return result, *torch.autograd.grad(result, learning, grad.to(result.dtype))

    padded = F.pad(x.double().permute(0, 3, 1, 2), (before[1], after, before[0], after))
    weight = filters.double().permute(0, 3, 1, 2)
    expected = F.conv2d(padded, weight, bias.double(), stride, groups=groups).permute(0, 2, 3, 1)
    errors = map(
        error, with_gradients(function.apply(x, filters, bias, plan)), with_gradients(expected)
    )
    assert max(errors) < (2e-5 if not bf16 else 0.025 if method == "winograd" else 0.006)


def build(name):
    torch.manual_seed(0)
    words = [f"model.blocks.backbone.{word}" for word in (f"model={name}", "download=false")]
    settings = cnn_lab.configure("model=pretrained", "model.image_size=[48,40]", *words)
    network, images = (
        Network(settings.model, 3),
        torch.randint(256, (8, 48, 40, 3), dtype=torch.uint8),
    )
    network.initialise(images)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.2 * torch.randn_like(parameter) * (parameter.dim() == 1)
    return network, images


def outcome(network, forward_of, x, bf16=False):
    """The output, gradients and buffers of one step on a copy."""
    network = copy.deepcopy(network)
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        out = forward_of(network)(x).float()
    (out * torch.randn(out.shape)).sum().backward()
    grads = {name: p.grad for name, p in network.named_parameters()}
    return {"out": out.detach(), **grads, **dict(network.named_buffers())}


def fast(network):
    return accelerate(network).forward


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext"])
def test_a_step_equals_timms(name):
    network, images = build(name)
    assert backbone.rewrite(network.blocks[0].module) is not None
    got, expected = (outcome(network, way, images) for way in (fast, lambda plain: plain))
    for key, value in expected.items():
        assert error(got[key], value, floor=1) < 1e-3, key


def test_in_bf16_a_step_repeats_and_stays_near_fp32():
    network, images = build("test_efficientnet")
    exact, torchs = (outcome(network, lambda plain: plain, images, bf16) for bf16 in (False, True))
    ours, again = (outcome(network, fast, images, bf16=True) for _ in range(2))
    for key, value in exact.items():
        assert torch.equal(ours[key], again[key]), key
        assert error(ours[key], value, 1) <= 3 * error(torchs[key], value, 1) + 0.01, key


class Tangle(nn.Module):
    """Patterns that look joinable, and are not, or only in part."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm2d(6) for _ in range(6))
        self.acts = nn.ModuleList([nn.ReLU(), nn.ReLU6(), nn.Hardswish(), nn.SiLU(inplace=True)])
        self.dilated, self.pointwise = nn.Conv2d(6, 6, 3, 1, 2, 2), nn.Conv2d(6, 6, 1)

    def forward(self, x):
        shared = self.norms[0](self.dilated(x))
        x = self.acts[0](shared) + shared
        x = self.acts[1](4 * x) + self.acts[1](self.norms[1](x) + x)
        x = self.acts[0](self.norms[2](x) + x.mean((2, 3), keepdim=True))
        x = self.acts[2](self.norms[3](self.acts[3](self.pointwise(x))))
        x = self.acts[1](x) + self.acts[0](self.norms[5](x))  # both sides get one gradient
        return self.acts[1](self.norms[4](x))


@pytest.mark.parametrize("training", [True, False])
def test_the_rewrite_joins_only_what_it_may(training):
    torch.manual_seed(0)
    model, x = Tangle().train(training), torch.randn(4, 6, 7, 5)
    for norm in model.norms:
        norm.weight.data *= 4
    got, expected = (outcome(model, way, x) for way in (backbone.rewrite, lambda plain: plain))
    for key, value in expected.items():
        assert error(got[key], value, floor=1) < 1e-3, key


@pytest.mark.parametrize(
    "forward", [lambda x: x if x.sum() > 0 else -x, lambda x: x * torch.rand(1)]
)
def test_a_model_that_a_trace_would_change_is_left_alone(forward):
    model = type("Odd", (nn.Module,), {"forward": lambda self, x: forward(x)})()
    before = set(vars(model))
    assert backbone.rewrite(model) is None
    assert set(vars(model)) == before
