"""The convolutions that oneDNN gets wrong give the right gradients."""

import copy
import os
import subprocess
import sys

import pytest
import torch

from cnn_lab.network import Network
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


def test_a_safe_module_gives_what_it_gave():
    settings = ModelSettings.model_validate({"blocks": [module(padding=1), {"type": "dense"}]})
    conv, x = Network(settings, 3).blocks[0].module, torch.randn(2, 3, 9, 12)
    torch.testing.assert_close(conv(x), torch.conv2d(x, conv.weight, conv.bias, 2, 1))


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
