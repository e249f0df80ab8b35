"""What differs between Windows and the other systems, through the real command."""

import csv
import subprocess
import threading
from pathlib import Path

import pytest
from photos import draw_photos
from running import (
    SMOKE,
    WINDOWS,
    assert_same_weights,
    cli,
    logged_step,
    pasted,
    press_ctrl_c,
    start,
    wait_until,
)

import cnn_lab
from cnn_lab.runs import claims
from cnn_lab.runs.folder import RunFolder
from cnn_lab.system import shell, storage
from cnn_lab.system.errors import UserError

windows_only = pytest.mark.skipif(not WINDOWS, reason="only Windows needs this")


def test_long_paths_in_any_script_train_and_predict():
    deep = Path(*["données 写真" + "x" * 50] * 5).absolute()
    assert len(str(deep)) > 260
    photos = draw_photos(deep / "[photos]", {"猫": 6, "собака": 6})
    words = ["data=folder", f"data.root={photos}", "model=tiny", "trainer.max_steps=2"]
    assert cnn_lab.train(*words, f"hydra.run.dir={deep / 'run'}").report_file.exists()
    files = sorted(photos.glob("*/*.png"))
    printed = cli("predict", deep / "run", *([photos / "*/*.png"] if WINDOWS else files)).stdout
    _, *rows = csv.reader(printed.splitlines())
    assert [row[0] for row in rows] == list(map(str, files))
    assert {row[1] for row in rows} <= {"猫", "собака"}


@windows_only
def test_ctrl_c_saves_and_frees_the_folder():
    words = [*SMOKE, "data.batch_size=2", "trainer.log_every_n_steps=5"]
    run = RunFolder("stopped here")
    process = start(*words, "trainer.max_epochs=1000", f"hydra.run.dir={run.path}")
    try:
        wait_until(lambda: logged_step(run), process)
        with pytest.raises(UserError, match="Another process"), claims.locked(run.path):
            pass
        press_ctrl_c(process)
        printed = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert (process.returncode, run.result.status) == (130, "interrupted"), printed
    longer = f"trainer.max_steps={run.result.steps + 3}"
    cli(*pasted(printed.split("Continue with: cnn-lab ")[1]), longer)
    assert_same_weights(run.last_checkpoint, cnn_lab.train(*words, longer).last_checkpoint)


@windows_only
def test_a_file_that_another_program_holds_is_replaced_once_it_lets_go():
    storage.write_text(path := Path("result.json"), "old")
    threading.Timer(0.3, path.open().close).start()
    storage.write_text(path, "new")
    assert path.read_text() == "new"


def test_only_a_lone_tilde_is_the_home():
    assert storage.user_path("~/photos") == Path.home() / "photos"
    assert storage.user_path("~photos") == Path.cwd() / "~photos"


def test_a_printed_command_survives_the_shell():
    words = ["a b", "R&D", "x=[{y:1},2]", "C:\\my runs\\", 'say \\"hi"', "", "(写真)"]
    line = shell.join(words)
    assert pasted(line) == words
    if WINDOWS:  # cmd would end the command at a bare &
        echoed = subprocess.check_output(f"echo {shell.join(words[:3])}", shell=True, text=True)
        assert pasted(echoed) == words[:3]
