"""Delete, cut or zero each stored file. A command then gives the same result, or names the file.

`DAMAGE_ROUNDS=1 pytest tests/test_damage.py` tries every command after every kind of damage.
"""

import contextlib
import gc
import hashlib
import io
import os
import random
import shutil
import signal
import traceback
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest
from photos import FROZEN, draw_photos
from running import WINDOWS, weights

import cnn_lab
from cnn_lab.cli.arguments import parse_arguments
from cnn_lab.cli.commands import COMMANDS
from cnn_lab.data import sources
from cnn_lab.runs.folder import RunFolder
from cnn_lab.system import storage
from cnn_lab.system.signals import Interrupted
from cnn_lab.training.recorder import FolderRecorder

ROUNDS = int(os.environ.get("DAMAGE_ROUNDS", 0))
SMALL = (
    "data=folder data.root=photos data.batch_size=6 data.val_fraction=0.25 trainer.threads=1 "
    "model.image_size=8 model.blocks=[{type:conv,channels:4},{type:global_pool},{type:dense}] "
    "trainer.max_epochs=4 trainer.log_every_n_steps=2 trainer.fast_kernels=false"
)
SEARCH = "optimizer.lr=tag(log,interval(1e-4,1)) loss=softmax,sigmoid search.trials=8"
# The command that makes each folder, and how many logged rows it is interrupted after.
FOLDERS = {
    "finished": (f"{SMALL} optimizer.lr=1 hydra.run.dir=it", None),
    "learnt": (f"learn photos {' '.join(FROZEN)} data.cross_validation=2 hydra.run.dir=it", None),
    "interrupted": (f"{SMALL} optimizer.lr=1 hydra.run.dir=it", 7),
    "sweep": (f"-m {SMALL} optimizer.lr=0.1,1e30,1,0.01 hydra.sweep.dir=it", 13),
    "search": (f"-m {SMALL} {SEARCH} hydra.sweep.dir=it", 30),
}
ON_A_RUN = [
    "eval it --json",
    "predict it photos/red",
    "predict it photos --doubt",
    "report it -o page.html",
    "resume it",
    "resume it trainer.max_epochs=5",
    "repeat it trainer.max_steps=1 model.init_from=it hydra.run.dir=new",
]
ON_A_SWEEP = ["resume it", "report it -o page.html"]
NEVER_READ = (
    "train.log",
    "report.html",
    "predictions.csv",
    "audit.csv",
    "leaderboard.csv",
    "events",
)


def delete(file, rng):
    file.unlink()


def cut(file, rng):
    os.truncate(file, rng.choice([0, max(0, file.stat().st_size - 10), rng.randrange(size(file))]))


def cut_at_a_line(file, rng):
    content = file.read_bytes()
    os.truncate(file, content.rfind(b"\n", 0, rng.randrange(size(file))) + 1)


def zero(file, rng):
    start, count = rng.randrange(size(file)), rng.choice([1, 8, 64, 4096, size(file)])
    with file.open("r+b") as opened:
        opened.seek(start)
        opened.write(bytes(min(count, size(file) - start)))


def size(file):
    return file.stat().st_size


KINDS = [delete, cut, cut_at_a_line, zero]


def command(words):
    """Gives whether it ended well, its standard output, and all that it printed."""
    sources._load_last.cache_clear()  # as in a new process
    out, errors = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        try:
            name, arguments = parse_arguments(words.split())
            status = COMMANDS[name](arguments)
        except cnn_lab.UserError as error:
            print(error, file=errors)
            status = 2
    printed = out.buffer.getvalue().decode()
    return status, printed, printed + errors.getvalue()


def make(kind):
    words, rows = FOLDERS[kind]
    log, logged = FolderRecorder.log, []

    def log_and_interrupt(*arguments):
        log(*arguments)
        logged.append(1)
        if len(logged) == rows:
            signal.raise_signal(signal.SIGINT)

    draw_photos("photos", {"red": 12, "green": 12})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FolderRecorder, "log", log_and_interrupt)
        with pytest.raises((KeyboardInterrupt, Interrupted)) if rows else contextlib.nullcontext():
            command(words)
    return RunFolder("it")


def contents(*folders):
    files = (file for folder in folders for file in sorted(Path(folder).rglob("*")))
    return {file: file.read_bytes() for file in files if file.is_file() and file.name != ".lock"}


def put_back(stored):
    if WINDOWS:  # it lets no file change while an earlier command's map of it is open
        sources._load_last.cache_clear()
        gc.collect()
    for folder in ("it", "new"):
        shutil.rmtree(folder, ignore_errors=True)
    Path("page.html").unlink(missing_ok=True)
    for file, content in stored.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists() or file.read_bytes() != content:
            file.write_bytes(content)


def outcome(words, printed, untouched=()):
    """Every number that the command gave or stored, but for times."""
    if words.startswith("report"):
        return {"page": Path("page.html").exists() and Path("page.html").read_text("utf-8")}
    if not words.startswith(("resume", "repeat")):
        return {"printed": printed}
    found = {}
    for file, content in contents("new" if words.startswith("repeat") else "it").items():
        if file in untouched:
            continue
        if file.name == "result.json":
            varying = {"seconds", "images_per_second", "resumes"}
            found[file] = RunFolder(file.parent).result.model_dump(exclude=varying)
        elif file.name in ("best.ckpt", "last.ckpt"):
            found[file] = [tensor.tolist() for tensor in weights(file).values()]
        elif file.suffix in (".csv", ".jsonl", ".yaml", ".json"):
            found[file] = hashlib.sha256(content).hexdigest()
    return found


def check(file, words, expected):
    """`file` has just been damaged."""
    before, deleted = contents("it"), not file.exists()
    status, printed, said = command(words)
    after = contents("it")
    untouched = [file] if after.get(file) == before.get(file) else []
    if status == expected["status"] and status != 2:
        found = outcome(words, printed, untouched)
        if found == {k: v for k, v in expected["outcome"].items() if k not in untouched}:
            return "same"
    if expected["status"] == 2:  # it is refused without the damage too
        assert status == 2 and after == before
        return "same"
    if deleted and words.startswith("report") and file.name in ("report.html", "sweep.json"):
        assert status == 0  # a page without that link, or an index of the jobs
        return "same"
    assert file.name in said, said
    if status == 2:
        board = {Path("it/leaderboard.csv"): None}  # `report` writes it before it reads the logs
        assert after | board == before | board
    elif status == 1 and file.parts[1].isdigit() and untouched and not deleted:
        job = Path(*file.parts[:2])  # the sweep's other jobs go on
        assert contents(job) == {f: c for f, c in before.items() if f.is_relative_to(job)}
    elif not words.startswith("report"):  # a page may lack the parts that need the file
        assert deleted and file.suffix == ".ckpt", said
    return "named"


@pytest.mark.parametrize("kind", FOLDERS)
def test_damage_gives_the_same_result_or_names_the_file(kind, monkeypatch):
    monkeypatch.setenv("CNN_LAB_HOME", "home")
    make(kind)
    stored, rng = contents("it", "home"), random.Random(kind)
    commands, expected = ON_A_SWEEP if kind in ("sweep", "search") else ON_A_RUN, {}

    def undamaged(words):
        if words not in expected:
            put_back(stored)
            status, printed, _ = command(words)
            expected[words] = {"status": status, "outcome": status != 2 and outcome(words, printed)}
        return expected[words]

    files = [file for file, content in stored.items() if content]
    cases = [(f, k, words) for f in files for k in KINDS for words in commands] * max(1, ROUNDS)
    if not ROUNDS:
        read = [case for case in cases if not case[0].name.startswith(NEVER_READ)]
        cases = rng.sample(read, {"search": 2, "sweep": 5}.get(kind, 12))
    elif kind == "search":  # its jobs are like a sweep's, and each case trains several
        cases = rng.sample(cases, 150 * ROUNDS)
    verdicts, faults = Counter(), []
    for file, damage, words in cases:
        right = undamaged(words)
        put_back(stored)
        damage(file, rng)
        try:
            verdicts[check(file, words, right)] += 1
        except Exception:
            faults.append(f"{damage.__name__} {file}, then {words}: {traceback.format_exc()}")
    print(kind, verdicts)
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("kind", ["finished", "sweep", *["learnt", "search"] * bool(ROUNDS)])
def test_after_a_kill_at_any_moment_the_printed_advice_works(kind, monkeypatch):
    """What is on the disk just before a file is renamed is what a kill would leave."""
    words, moments, rename = f"{FOLDERS[kind][0]}", [], storage._rename
    if kind != "learnt" and not ROUNDS:
        words += " trainer.max_epochs=2" if kind == "finished" else " trainer.max_steps=1"

    def note_and_rename(*paths):
        moments.append(contents("it") | {Path("it/.lock"): b""})
        rename(*paths)

    draw_photos("photos", {"red": 12, "green": 12})
    with monkeypatch.context() as patch:
        patch.setattr(storage, "_rename", note_and_rename)
        status, *_ = command(words)
    unread = [file for file in contents("it") if file.name.startswith(NEVER_READ)]
    expected = outcome("resume", "", unread)
    if kind == "search":  # each of its moments trains several jobs
        moments = moments[::12]
    for moment in moments if ROUNDS or kind == "finished" else moments[2:20:4]:
        put_back(moment)
        again, _, said = command(words)
        if again == 2:
            again, _, said = command(said.rpartition("with: cnn-lab ")[2])
        assert again == status, said
        assert outcome("resume", "", unread) == expected


@pytest.mark.parametrize(
    "name", ["config.yaml", "result.json", "split.csv", "metrics.csv", "blocks.jsonl", "doubt.npz"]
)
def test_resume_restores_a_finished_runs_record(name):
    run = make("finished")
    expected, file = outcome("resume", ""), run.path / name
    scores = command("eval it --json"), command("predict it photos --doubt")
    cut_at_a_line(file, random.Random(1))
    assert command("resume it")[0] == 0
    assert outcome("resume", "") == expected
    assert (command("eval it --json"), command("predict it photos --doubt")) == scores


def test_a_damaged_checkpoint_is_refused_and_the_other_is_offered():
    run = make("finished")
    assert run.result.best_epoch < run.result.epochs
    stored = contents("it")
    for file, words in [(run.best_checkpoint, "eval it"), (run.last_checkpoint, ON_A_RUN[5])]:
        put_back(stored)
        values = weights(file)["network.blocks.conv1.bias"].numpy().tobytes()
        file.write_bytes(file.read_bytes().replace(values, bytes(len(values))))
        status, _, said = command(words)
        assert status == 2 and f"{file} is damaged" in said
        if file == run.best_checkpoint:
            assert "delete it" in said
            file.unlink()
            status, _, said = command(words)
            assert status == 0 and "best.ckpt is missing. Using last.ckpt" in said
        else:
            assert command(said.rpartition("with: cnn-lab ")[2])[0] == 0


def test_a_search_resumes_whatever_has_become_of_its_journal():
    make("search")
    Path("it/study.log").write_bytes(Path("it/study.log").read_bytes()[:-10])
    Path("it/study.log.lock").touch()
    assert command("resume it")[0] == 0
    resumed = Path("it/leaderboard.csv").read_text()
    shutil.rmtree("it")
    command(FOLDERS["search"][0])
    assert Path("it/leaderboard.csv").read_text() == resumed
    assert "pruned" in resumed


def test_a_run_of_release_0_1_0_with_a_cut_log_is_refused_until_that_is_deleted():
    shutil.copytree(Path(__file__).parent / "fixtures" / "format-1", ".", dirs_exist_ok=True)
    log = Path("run/metrics.csv")
    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:-1]))
    before, words = contents("run"), "resume run data.root=images trainer.max_epochs=3"
    status, _, said = command(words)
    assert status == 2 and "metrics.csv is damaged" in said and "delete it" in said
    assert contents("run") == before
    log.unlink()
    assert command(words)[0] == 0


def test_a_folder_of_the_users_own_is_never_taken_for_a_false_start():
    Path("it").mkdir()
    Path("it/split.csv").write_text("mine")
    status, _, said = command(FOLDERS["finished"][0])
    assert status == 2 and "not empty" in said and "resume" not in said
    assert Path("it/split.csv").read_text() == "mine"


def test_other_data_is_scored_without_the_split():
    make("finished").split_file.unlink()
    status, printed, said = command(f"eval it data.root={draw_photos('more', {'red': 3}, seed=1)}")
    assert status == 0 and "Test (3 images)" in printed and "split.csv is missing" in said


def test_a_finished_run_without_its_checkpoints_keeps_its_result():
    run = make("finished")
    shutil.rmtree(run.last_checkpoint.parent)
    run.blocks_file.unlink()
    before = contents("it")
    status, _, said = command("resume it")
    assert status == 2 and "blocks.jsonl is missing" in said and contents("it") == before


def test_a_result_that_is_restored_but_not_scored_again_is_named_by_predict():
    run = make("finished")
    run.result_file.unlink()
    Path("photos").rename("moved")
    assert command("resume it")[0] == 2
    assert "result.json says that the run has not ended" in command("predict it moved/red")[2]
    Path("moved").rename("photos")
    run.result_file.unlink()
    assert cnn_lab.resume("it").result.status == "finished"


def test_a_sweep_says_how_to_get_past_a_damaged_job():
    make("sweep")
    jobs = (RunFolder(folder) for folder in Path("it").glob("[0-9]"))
    job = next(job for job in jobs if job.started and job.result.status == "interrupted")
    cut_at_a_line(job.last_checkpoint, random.Random(0))
    assert f"delete {Path('it', job.path.name, 'checkpoints')}, and" in command("resume it")[2]
    shutil.rmtree(job.last_checkpoint.parent)
    command("resume it")
    assert job.result.status == "finished"


def test_ctrl_c_while_the_page_is_drawn_leaves_the_run_finished(monkeypatch):
    monkeypatch.setattr("cnn_lab.report.run_page.render", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        make("finished")
    assert RunFolder("it").result.status == "finished" and RunFolder("it").result.val


def test_the_page_of_a_sweep_names_a_jobs_lost_record():
    make("sweep")
    stored = contents("it")
    for file in [*Path("it").glob("*/config.yaml"), *Path("it").glob("*/result.json")]:
        put_back(stored)
        file.unlink()
        assert f"{file} is missing" in command("report it")[2]
