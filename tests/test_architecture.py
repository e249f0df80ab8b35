"""The package is held to what docs/architecture.md says of it."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import cnn_lab
from cnn_lab.data import sources

ROOT = Path(__file__).parent.parent
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in (ROOT / "cnn_lab").rglob("*.py")
}
SOURCE = """
from typing import Literal

import numpy as np

from cnn_lab.data.dataset import Dataset
from cnn_lab.settings.data import DataSettings
from cnn_lab.task import make_task


class Greys(DataSettings):
    type: Literal["greys"] = "greys"
    images: int = 40


def read(data: Greys, size):
    rows = np.arange(data.images)
    pixels = np.broadcast_to((rows % 2 * 200)[:, None, None, None], (len(rows), *size.shape))
    splits = {"train": rows, "val": rows[:0], "test": rows[:0]}
    return Dataset(make_task(["dark", "light"], False), pixels.astype(np.uint8), rows % 2, splits)
"""


def imports(module):
    """The package's modules that this one imports anywhere, even late or only for types."""
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("cnn_lab"):
            for name in node.names:
                whole = f"{node.module}.{name.name}"
                yield whole if whole in FILES else node.module


def test_imports_point_down_the_table_of_parts():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M)
    level = {part: index for index, row in enumerate(rows) for part in re.findall(r"`(\w+)", row)}
    for module in FILES.keys() - {"cnn_lab"}:
        for imported in imports(module):
            upper, lower = (level[name.split(".")[1]] for name in (module, imported))
            assert upper <= lower, f"{module} imports {imported}"


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: set(imports(module)) for module in FILES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(FILES)


def test_only_the_entry_points_lie_loose():
    loose = {file.name for file in Path(cnn_lab.__file__).parent.glob("*.py")}
    assert loose == {"__init__.py", "__main__.py", "api.py"}


def test_a_new_source_is_one_file_and_its_yaml():
    Path("more").mkdir()
    Path("more/greys.py").write_text(SOURCE)
    Path("data").mkdir()
    Path("data/greys.yaml").write_text("type: greys")
    words = ["data=greys", "data.images=60", "model=tiny", "model.normalize=none"]
    script = (
        f"import cnn_lab, {sources.__name__} as sources; sources.__path__.append('more')\n"
        f"run = cnn_lab.train(*{words}, 'trainer.max_steps=30', config_dir='.')\n"
        "print(run.result.counts['val'], run.result.val['accuracy'], cnn_lab.load(run).classes)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.splitlines()[-1] == "6 100.0 ['dark', 'light']"
