"""What the machine offers, read from real files and processes."""

import os
import platform
import subprocess
import sys

import pytest

from cnn_lab.system import hardware

V1, V2 = "sys/fs/cgroup/cpu,cpuacct", "sys/fs/cgroup"


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("", {}, 8),
        ("0::/", {f"{V2}/cpu.max": "max 100000"}, 8),
        ("0::/", {f"{V2}/cpu.max": "250000 100000"}, 2),
        ("0::/", {f"{V2}/cpu.max": "10000 100000"}, 1),
        ("0::/", {f"{V2}/cpu.max": "6400000 100000"}, 8),
        ("0::/a/b:c", {f"{V2}/a/cpu.max": "300 100", f"{V2}/a/cpu.weight": "1"}, 3),
        ("2:cpu,cpuacct:/", {f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "10"}, 8),
        # Inside a container, its own group is mounted as the root.
        (
            "3:memory:/x\n2:cpu,cpuacct:/docker/1f",
            {f"{V1}/cpu.cfs_quota_us": "40", f"{V1}/cpu.cfs_period_us": "10"},
            4,
        ),
    ],
)
def test_cores_follow_the_tightest_quota(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert hardware.available_cores(tmp_path) == cores


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_cores_follow_affinity_without_importing_torch():
    assert python(
        "import os, sys; from cnn_lab.system import hardware\n"
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "print(hardware.available_cores(), 'torch' in sys.modules)"
    ) == ["1", "False"]


def test_tuning_flushes_denormals_on_every_thread():
    assert python(
        "from cnn_lab.system import process; process.allow_tuning()\n"
        "with process.importing_torch(): import torch\n"
        "torch.set_num_threads(2)\n"
        "print(int((torch.full((1_000_000,), 1e-30) * 1e-10).view(torch.int32).count_nonzero()))"
    ) == ["0"]


def test_the_cpu_has_a_name():
    assert hardware.cpu_name().strip()


@pytest.mark.parametrize(
    ("asked", "limit", "threads"),
    [("", "", 8), ("1", "", 1), ("3,2", "", 3), ("64", "", 8), ("4", "2", 2), ("0", "many", 8)],
)
def test_openmps_variables_lower_the_default_threads(monkeypatch, asked, limit, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setenv("OMP_THREAD_LIMIT", limit)
    assert hardware.usable_threads(8) == threads


@pytest.mark.parametrize(("given", "policy"), [(None, "passive"), ("active", "active")])
def test_waiting_threads_sleep_unless_the_user_chose(monkeypatch, given, policy):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    if given:
        monkeypatch.setenv("OMP_WAIT_POLICY", given)
    assert python(
        "import os, sys; from cnn_lab.cli import process; process.allow_tuning()\n"
        "print(os.environ['OMP_WAIT_POLICY'], 'torch' in sys.modules)"
    ) == [policy, "False"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_the_api_keeps_freed_memory_only_while_it_runs():
    assert python(
        "import numpy, psutil, threading, time; from cnn_lab.system import process\n"
        "def kept():\n"
        "    before = psutil.Process().memory_info().rss\n"
        "    numpy.ones(2**27, 'B')\n"
        "    return psutil.Process().memory_info().rss - before > 2**26\n"
        "with process.tuned(): print(kept()); time.sleep(0.6)\n"
        "for thread in threading.enumerate()[1:]: thread.join(60)\n"
        "print(kept(), threading.active_count())"
    ) == ["True", "False", "1"]
