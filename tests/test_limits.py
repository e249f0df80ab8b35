"""Limits are checked before any decoding, and memory is linear in the classes."""

import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from photos import draw_photos

import cnn_lab
from cnn_lab.cli.arguments import parse_arguments
from cnn_lab.cli.commands import COMMANDS

DATA = "data=folder data.root=photos"
WIDE = "[{type:conv,channels:64},{type:global_pool},{type:dense}]"


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    monkeypatch.setenv("CNN_LAB_HOME", "home")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10**9))
    draw_photos("photos", {"red": 10, "green": 10})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model=photo128 model.image_size=4096", "memory"),
        ("describe model=photo128 model.image_size=4096", "memory"),
        (
            f"model.image_size=1024 model.blocks={WIDE}",
            "at least 3 GB",
        ),
        ("model.blocks=[{type:conv,channels:8,kernel:200,padding:valid},{type:dense}]", "not fit"),
        ("loggers.a._target_=os.getcwd", "loggers.a"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_any_decoding(words, message):
    name, arguments = parse_arguments(f"{words} {DATA}".split())
    with pytest.raises(cnn_lab.UserError, match=message):
        COMMANDS[name](arguments)
    assert not list(Path("home").rglob("*.pixels"))


def test_a_batch_size_that_the_data_never_fills_is_no_reason_to_refuse():
    words = ["model=tiny", "data.batch_size=1000000", "trainer.max_epochs=1"]
    assert cnn_lab.train(*DATA.split(), *words).result.status == "finished"


def test_memory_is_linear_in_the_classes():
    """NumPy reports to tracemalloc. A matrix of 2,000 classes by 2,000 would take 32 MB."""
    words = ["model.image_size=4", "model.blocks=[{type:dense}]", "trainer.max_steps=1"]
    words += ["data.val_fraction=0.02", "trainer.fast_kernels=false"]
    images = np.random.default_rng(0).integers(256, size=(2100, 4, 4, 3), dtype=np.uint8)
    labels = np.arange(2100).clip(max=1999)
    cnn_lab.train(*words, data=(images[:100], labels[:100] % 2))  # for the imports
    tracemalloc.start()
    try:
        run = cnn_lab.train(*words, data=(images, labels))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert run.result.val and 'id="classes"' in run.report_file.read_text("utf-8")
    assert peak < 20e6
