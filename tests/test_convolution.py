"""The convolutions that oneDNN gets wrong give the right gradients."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from cnn_lab.network import Network
from cnn_lab.network.convolution import SafeConvolutions
from cnn_lab.settings.model import ModelSettings


def module(**args):
    args = {"out_channels": 16, "kernel_size": 1, "stride": 2} | args
    return {"type": "module", "path": "torch.nn.Conv2d", "args": args}


STRIDED = [
    [{"type": "residual", "blocks": [{"type": "conv", "channels": 16, "stride": 2}]}],
    [{"type": "conv", "channels": 7}, {"type": "conv", "channels": 24, "kernel": 1, "stride": 3}],
    [module()],
    [module(padding=1)],
]


@pytest.mark.parametrize("blocks", STRIDED)
def test_a_strided_1x1_convolution_on_few_channels(blocks):
    torch.manual_seed(0)
    network = Network(ModelSettings.model_validate({"blocks": [*blocks, {"type": "dense"}]}), 3)
    images = torch.randint(256, (16, 32, 32, 3), dtype=torch.uint8)
    network.initialise(images)
    exact = copy.deepcopy(network).double()
    for each in (network, exact):
        each(images).square().mean().backward()
    for ours, theirs in zip(network.parameters(), exact.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-4 * theirs.grad.norm()


NARROW = [
    [{"type": "repeat", "times": 6, "blocks": [{"type": "conv", "channels": 32, "stride": 2}]}],
    [{"type": "max_pool", "kernel": 16}, module(kernel_size=5, stride=3, padding=2)],
    [{"type": "pretrained", "model": "test_resnet", "download": False}],
]


@pytest.mark.parametrize("blocks", NARROW, ids=["conv", "module", "pretrained"])
def test_a_map_narrower_than_the_stride_never_reaches_onednn(blocks):
    """Its wrong gradient is whatever memory held, which is often zeros and then looks right."""
    size = 8 if blocks[0]["type"] == "pretrained" else 32
    settings = {"image_size": size, "normalize": "none", "blocks": [*blocks, {"type": "dense"}]}
    network = Network(ModelSettings.model_validate(settings), 3)
    images = torch.randint(256, (4, size, size, 3), dtype=torch.uint8)
    network.initialise(images)
    with torch.autocast("cpu", torch.bfloat16):
        nodes = [network(images).grad_fn]
    convolutions = set()
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each and each not in nodes]
        if node.name().startswith("Convolution"):
            convolutions.add((node._saved_input.shape[3], *node._saved_stride))
    assert any(down > width for width, down, _ in convolutions)
    assert all(across <= width for width, _, across in convolutions)


@pytest.mark.parametrize("width", [1, 2, 3, 9])
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (1, {"stride": 2, "padding": (1, 2)}),
        (1, {"stride": (1, 3), "padding": "valid"}),
        (3, {"stride": [3], "padding": 3, "dilation": 2}),
        (2, {"stride": 4, "padding": 2, "groups": 2}),
        (3, {"padding": "same"}),
    ],
)
def test_a_safe_convolution_gives_what_torchs_gives(kernel, options, width):
    x, bias = torch.randn(2, 4, 9, width).double(), torch.randn(6).double()
    weight = torch.randn(6, 4 // options.get("groups", 1), kernel, kernel).double()
    with SafeConvolutions():
        ours = F.conv2d(x, weight, bias, **options)
    torch.testing.assert_close(ours, F.conv2d(x, weight, bias, **options))


def test_the_same_with_only_avx2(tmp_path):
    options = ["-q", "-k", "strided_1x1", "--basetemp", tmp_path / "inner"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", __file__, *options],
        env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout
