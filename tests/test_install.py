import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.download  # of the build backend
def test_the_wheel_trains_from_any_folder():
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
    code = "import cnn_lab.cli; print(cnn_lab.__file__); cnn_lab.cli.main()"
    printed = subprocess.check_output(
        [sys.executable, "-c", code, "experiment=smoke", "hydra.run.dir=r"],
        env=os.environ | {"PYTHONPATH": str(Path("site").absolute())},
        text=True,
    )
    assert Path(printed.splitlines()[0]).is_relative_to(Path.cwd())
    assert json.loads(Path("r/result.json").read_text())["status"] == "finished"
    assert Path("r/report.html").is_file()
