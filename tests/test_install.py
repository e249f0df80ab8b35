import json
import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.download  # of the build backend
def test_the_wheel_trains_from_any_folder_and_writes_to_neither_its_own_nor_the_home():
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target=site",
        ROOT,
    ]
    subprocess.run(install, check=True)
    installed = {file for file in Path("site").rglob("*") if "__pycache__" not in file.parts}
    Path("home").touch()  # not even root can write below a file
    home = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(Path("home").absolute()))
    code = "import cnn_lab.cli; print(cnn_lab.__file__); cnn_lab.cli.main()"
    printed = subprocess.check_output(
        [sys.executable, "-c", code, "experiment=smoke", "hydra.run.dir=r"],
        env=os.environ | home | {"PYTHONPATH": str(Path("site").absolute())},
        text=True,
    )
    assert Path(printed.splitlines()[0]).is_relative_to(Path.cwd())
    assert json.loads(Path("r/result.json").read_text())["status"] == "finished"
    assert Path("r/report.html").is_file()
    assert {f for f in Path("site").rglob("*") if "__pycache__" not in f.parts} == installed


def test_no_dependency_calls_itself_alpha_or_inactive():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    for requirement in project["dependencies"]:
        name = re.match(r"[\w-]+", requirement)[0]
        classifiers = " ".join(metadata.metadata(name).get_all("Classifier") or [])
        assert not re.search("Development Status :: [1237]", classifiers), name
