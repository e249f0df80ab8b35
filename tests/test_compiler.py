"""Kernels are compiled only where they pay, and only once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from cnn_lab.system import hardware

if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512") or not hardware.openmp():
    pytest.skip("the fast path is off on this machine", allow_module_level=True)

MODELS = Path(__file__).parents[1] / "conf" / "model"
STEP = """
import sys, torch, yaml
from cnn_lab.network import Network
from cnn_lab.fast.accelerate import accelerate
from cnn_lab.settings.model import ModelSettings
network = Network(ModelSettings.model_validate(yaml.safe_load(sys.argv[1])), 10)
images = torch.randint(256, (8, 32, 32, 3), dtype=torch.uint8)
network.initialise(images)
fast = accelerate(network).forward
torch.testing.assert_close(fast(images), network(images), atol=1e-4, rtol=1e-4)
print("llvmlite" in sys.modules)
"""


def uses_compiler(model, home):
    command = [sys.executable, "-c", STEP, (MODELS / f"{model}.yaml").read_text()]
    environment = os.environ | {"CNN_LAB_HOME": str(home)}
    return yaml.safe_load(subprocess.check_output(command, env=environment))


def test_a_small_network_needs_no_compiler(tmp_path):
    assert not uses_compiler("tiny", tmp_path)


def test_a_second_process_compiles_only_what_was_damaged(tmp_path):
    assert uses_compiler("cifar10", tmp_path)
    damaged, *others = (tmp_path / "kernels").iterdir()
    code, written = damaged.read_bytes(), [path.stat().st_mtime_ns for path in others]
    damaged.write_bytes(code[:100])
    assert uses_compiler("cifar10", tmp_path)
    assert damaged.read_bytes() == code
    assert written and written == [path.stat().st_mtime_ns for path in others]
    assert set((tmp_path / "kernels").iterdir()) == {damaged, *others}
