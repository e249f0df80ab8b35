"""Kernels are compiled only where they pay, and only once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from cnn_lab.fast.kernels import store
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
    [folder] = tmp_path.glob("kernels-*")
    damaged, *others = folder.iterdir()
    code, written = damaged.read_bytes(), [path.stat().st_mtime_ns for path in others]
    damaged.write_bytes(code[:100])
    assert uses_compiler("cifar10", tmp_path)
    assert damaged.read_bytes() == code
    assert written and written == [path.stat().st_mtime_ns for path in others]
    assert set(folder.iterdir()) == {damaged, *others}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("CNN_LAB_HOME", str(tmp_path))
    store.write("first", b"code")
    assert store.read("first") == b"code"
    [path] = tmp_path.glob("kernels-*/*")
    return path


def test_a_kernel_under_another_name_is_not_loaded(stored):
    stored.rename(stored.with_stem("second"))
    assert store.read("second") is None


@pytest.mark.parametrize("flaw", ["writable", "foreign", "link", "pipe"])
def test_only_the_users_own_file_is_loaded(stored, tmp_path, monkeypatch, flaw):
    if flaw == "writable":
        stored.chmod(0o620)
    elif flaw == "foreign":  # the next user finds this one's file in their own folder
        user = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: user)
        stored.parent.rename(tmp_path / f"kernels-{user}")
    else:
        moved = stored.rename(tmp_path / "elsewhere")
        stored.symlink_to(moved) if flaw == "link" else os.mkfifo(stored)
    assert store.read("first") is None


def test_the_oldest_kernels_make_room(stored, monkeypatch):
    monkeypatch.setattr(store, "MAX_FILES", 2)
    os.utime(stored, (0, 0))
    for name in ("second", "third"):
        store.write(name, b"code")
    assert sorted(path.stem for path in stored.parent.iterdir()) == ["second", "third"]
