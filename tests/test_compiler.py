"""Kernels are compiled only where they pay, and only once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from cnn_lab.fast.kernels import store
from cnn_lab.system import hardware

if not hardware.runs_kernels():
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


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    for variable in ("CNN_LAB_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert store.folder().is_relative_to(tmp_path)


def uses_compiler(model):
    command = [sys.executable, "-c", STEP, (MODELS / f"{model}.yaml").read_text()]
    return yaml.safe_load(subprocess.check_output(command))


def test_a_small_network_needs_no_compiler():
    assert not uses_compiler("tiny")


def test_a_second_process_compiles_only_what_was_damaged():
    assert uses_compiler("cifar10")
    folder = store.folder()
    damaged, *others = folder.iterdir()
    code, written = damaged.read_bytes(), [path.stat().st_mtime_ns for path in others]
    damaged.write_bytes(code[:100])
    assert uses_compiler("cifar10")
    assert damaged.read_bytes() == code
    assert written and written == [path.stat().st_mtime_ns for path in others]
    assert set(folder.iterdir()) == {damaged, *others}


@pytest.fixture
def stored():
    store.write("first", b"code")
    assert store.read("first") == b"code"
    [path] = store.folder().iterdir()
    return path


def test_a_kernel_under_another_name_is_not_loaded(stored):
    stored.rename(stored.with_stem("second"))
    assert store.read("second") is None


@pytest.mark.skipif(os.name != "posix", reason="Windows keeps kernels in the user's own profile")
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
