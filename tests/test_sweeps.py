import csv
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from PIL import Image
from running import (
    SMOKE,
    WINDOWS,
    assert_same_weights,
    cli,
    logged_step,
    not_on_windows,
    press_ctrl_c,
    start,
    wait_until,
)

import cnn_lab
from cnn_lab.report import describe
from cnn_lab.report.ranking import Member, rank
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.result import Result
from cnn_lab.runs.sweep import SweepFolder
from cnn_lab.settings.compose import Composer
from cnn_lab.settings.overrides import parse
from cnn_lab.sweeps.launch import Launcher, run_job
from cnn_lab.sweeps.sweep import resume_sweep, start_sweep
from cnn_lab.system.signals import Interrupted
from cnn_lab.system.storage import write_csv

SEARCH = [*SMOKE, "optimizer.lr=tag(log,interval(1e-6,1e-2))", "loss=softmax,weighted"]
SEARCH += ["loss.pos_weight=interval(1,4)", "search.trials=8", "trainer.max_epochs=5"]


def sweep_here(*words, composer=None):
    start_sweep(composer or Composer(), parse([*words, "hydra.sweep.dir=s"], sweep=True))
    return SweepFolder("s")


def leaderboard(sweep):
    return list(csv.DictReader(sweep.leaderboard_file.read_text().splitlines()))


def test_four_losses_leave_four_runs_equal_to_runs_alone():
    losses = ["sparse_softmax", "softmax", "sigmoid", "weighted"]
    printed = cli("-m", *SMOKE, f"loss={','.join(losses)}", "loss.pos_weight=2").stdout
    [sweep] = map(SweepFolder, Path("outputs").glob("*/*"))
    rows = leaderboard(sweep)
    means = [float(row["val_accuracy_mean"]) for row in rows]
    assert {row["loss"] for row in rows} == set(losses)
    assert [row["status"] for row in rows] == ["finished"] * 4
    assert means == sorted(means, reverse=True)
    assert ("same score" if means[0] == means[1] else "noise between seeds") in printed
    assert sweep.report_file.is_file()
    alone = cnn_lab.train(*SMOKE, "loss=weighted", "loss.pos_weight=2")
    assert_same_weights(sweep.job(3).last_checkpoint, alone.last_checkpoint)


def test_a_killed_sweep_resumes_to_the_same_leaderboard():
    words = ["-m", *SMOKE, "optimizer.lr=1e30,0.003,0.001", "seed=0,1", "trainer.max_epochs=8"]
    cli(*words, "hydra.sweep.dir=alone", status=1)
    alone, sweep = SweepFolder("alone"), SweepFolder("killed")
    process = start(*words, "hydra.sweep.dir=killed")
    wait_until(lambda: logged_step(sweep.job(3)) > 40, process)
    process.kill()
    process.communicate()
    finished = sweep.job(2).result_file.stat().st_mtime_ns
    cli("resume", sweep.path, status=1)

    assert leaderboard(sweep) == leaderboard(alone)
    assert [(row["runs"], row["status"]) for row in leaderboard(sweep)][1:] == [
        ("2", "finished"),
        ("2", "diverged"),
    ]
    assert sweep.job(2).result_file.stat().st_mtime_ns == finished


def test_joblib_jobs_save_on_a_signal_and_resume():
    words = [*SMOKE, "trainer.max_epochs=40"]
    sweep = SweepFolder("s")
    process = start(
        "-m",
        *words,
        "seed=0,1,2",
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=2",
        "hydra.sweep.dir=s",
    )
    wait_until(lambda: logged_step(sweep.job(0)) and logged_step(sweep.job(1)), process)
    press_ctrl_c(process) if WINDOWS else process.terminate()
    printed = process.communicate()[0]
    assert process.returncode == (130 if WINDOWS else 143), printed
    assert [sweep.job(number).result.status for number in (0, 1)] == ["interrupted"] * 2
    assert not sweep.job(2).started
    assert cli("resume", "s").stderr == ""
    assert_same_weights(
        sweep.job(1).last_checkpoint, cnn_lab.train(*words, "seed=1").last_checkpoint
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("optimizer.lr=0.1,fast", "optimizer.lr=fast"),
        ("loss=softmax,sigmoid loss.pos_weight=2", "belongs to loss=weighted"),
        ("data.multi_label=false,true", "loss=sigmoid"),
        ("optimizer.lr=interval(0.1,1)", "search.trials"),
        ("seed=range(200) data.split_seed=range(200)", "over 10,000"),
        ("data.batch_size=interval(8,64) search.trials=2", "whole number"),
        ("data.val_fraction=0 trainer.patience=null,2", "needs validation"),
        ("seed=0,1 search.trials=2", "luckiest"),
        ("optimizer.lr=0.1,1 search.trials=2 data.val_fraction=0", "needs validation"),
    ],
)
def test_every_job_is_checked_first(words, message):
    with pytest.raises(cnn_lab.UserError, match=message):
        sweep_here(*SMOKE, *words.split())
    assert not Path("s").exists()


def test_folds_form_one_row_and_hold_each_image_out_once():
    sweep = sweep_here(*SMOKE, "data.folds=3", "trainer.max_steps=2")
    held = [r.path for run, _ in sweep.jobs() for r in run.read_split() if r.split == "val"]
    assert len(held) == len(set(held)) == 330
    assert [row["runs"] for row in leaderboard(sweep)] == ["3"]


def test_a_key_applies_to_the_jobs_that_have_it():
    sweep = sweep_here(
        *SMOKE, "loss=softmax,weighted", "loss.pos_weight=2,4", "trainer.max_steps=1"
    )
    weights = [getattr(run.read_settings().loss, "pos_weight", None) for run, _ in sweep.jobs()]
    assert weights == [None, 2, 4]


def test_an_experiment_file_can_hold_the_sweep():
    Path("experiment").mkdir()
    Path("experiment/grid.yaml").write_text(
        "defaults: [smoke, _self_]\nhydra:\n  sweeper:\n    params:\n      seed: 3,4\n"
    )
    sweep = sweep_here("experiment=grid", "trainer.max_steps=1", composer=Composer("."))
    assert [run.read_settings().seed for run, _ in sweep.jobs()] == [3, 4]


def test_a_stored_launcher_cannot_name_code():
    sweep = sweep_here(*SMOKE, "trainer.max_steps=1")
    plan = sweep.read_plan()
    for change, message in [
        ({"setup": ["touch x"]}, "trust-code"),
        ({"_target_": "os.system"}, "one of"),
    ]:
        sweep.write_plan(plan.model_copy(update={"launcher": plan.launcher | change}))
        with pytest.raises(cnn_lab.UserError, match=message):
            resume_sweep(sweep, Composer(), {}, trust_code=False)


def ranked(jobs):
    return rank([(Member.of(run), swept) for run, swept in jobs])


def scored(name, accuracy, *words):
    run = RunFolder(name)
    run.create(cnn_lab.configure(*SMOKE, *words), [])
    status = "diverged" if accuracy is None else "finished"
    run.write_result(Result(status=status, val={"accuracy": accuracy}))
    return run


@pytest.mark.parametrize(
    ("first", "second", "leader", "note"),
    [
        ([70, 71, 72], [60, 61, 62], "=a", "beyond the noise"),
        ([60, 70, 80], [62, 72, 82], "b", "within the noise"),
        ([70], [60], "=a", "one run each"),
        ([90, None], [60, 61], "b", "did not finish"),
    ],
)
def test_ranking_is_honest(first, second, leader, note):
    jobs = [
        (scored(f"{name}{seed}", accuracy, f"seed={seed}"), {"loss": name, "seed": seed})
        for name, accuracies in (("=a", first), ("b", second))
        for seed, accuracy in enumerate(accuracies)
    ]
    board = ranked(jobs)
    assert board.rows[0].swept == {"loss": leader}
    assert note in board.notes[0]
    write_csv(Path("board.csv"), board.cells()[1])
    assert ",'=a," in Path("board.csv").read_text()


def test_different_data_is_not_ranked():
    board = ranked([(scored(str(n), n, f"data.images={n}"), {"data.images": n}) for n in (50, 60)])
    assert [row.rank for row in board.rows] == [None, None]


def test_a_search_prunes_and_resumes_to_the_same_trials():
    alone, sweep = sweep_here(*SEARCH), SweepFolder("stopped")
    process = start("-m", *SEARCH, "hydra.sweep.dir=stopped")
    with pytest.raises(subprocess.TimeoutExpired):  # begins to read, or Windows's small pipe fills
        process.communicate(timeout=0)
    wait_until(lambda: logged_step(sweep.job(4)), process)
    press_ctrl_c(process)
    assert "cnn-lab resume stopped" in process.communicate()[0]
    assert "cnn-lab repeat stopped" in cli("resume", "stopped").stdout

    rows = leaderboard(sweep)
    assert rows == leaderboard(alone)
    assert len(rows) == 8
    assert {row["status"] for row in rows} == {"finished", "pruned"}
    assert all((row["loss"] == "weighted") == bool(row["loss.pos_weight"]) for row in rows)


def test_a_resumed_search_retries_an_accident_and_keeps_its_validation_images():
    photos = shutil.copytree(cnn_lab.configure(*SMOKE).data.root, "photos")
    words = ["data=folder", "data.root=photos", "optimizer.lr=interval(1e-4,1e-2)"]
    sweep = sweep_here(*SMOKE, *words, "trainer.max_steps=2", "search.trials=2")
    first, plan = sweep.job(0), sweep.read_plan()
    first.write_result(first.result.model_copy(update={"status": "failed"}))
    plan.search.settings = plan.search.settings.model_copy(update={"trials": 3})
    sweep.write_plan(plan)
    for number in range(20):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(f"{photos}/star/new{number}.png")
    cli("resume", "s")
    assert [run.result.status for run, _ in sweep.jobs()] == ["finished"] * 3
    assert sweep.job(2).read_split() == first.read_split()


def test_a_job_that_is_submitted_twice_trains_once():
    sweep = sweep_here(*SMOKE, "trainer.max_steps=1")
    run_job(sweep, 0)
    assert sweep.job(0).result.resumes == []


@not_on_windows("it has no SIGUSR2")
def test_submitits_warning_saves_and_requeues_a_job_on_two_devices():
    words = [*SMOKE, "trainer.max_epochs=12", "trainer.devices=2", "trainer.accelerator=cpu"]
    process = start("-m", *words, "hydra/launcher=submitit_local", "hydra.sweep.dir=s")
    run = SweepFolder("s").job(0)
    wait_until(lambda: logged_step(run), process)
    children = psutil.Process(process.pid).children(recursive=True)
    [worker] = [child for child in children if "cnn_lab.training.worker" in child.cmdline()]
    worker.send_signal(signal.SIGUSR2)
    for number in (signal.SIGTERM, signal.SIGUSR2):  # as Slurm pre-empts
        worker.parent().send_signal(number)
    printed = process.communicate()[0]
    assert process.returncode == 0, printed
    assert run.result.resumes[0].step > 0


@pytest.mark.server
@pytest.mark.skipif("SLURM_CONF" not in os.environ, reason="start Slurm with .ci/slurm")
def test_a_pre_empted_slurm_job_resumes_by_itself():
    words, sweep = [*SMOKE, "trainer.max_epochs=60"], SweepFolder("s")
    process = start("-m", *words, "seed=0,1", "hydra/launcher=submitit_slurm", "hydra.sweep.dir=s")
    wait_until(lambda: logged_step(sweep.job(0)), process)
    subprocess.run(["srun", "--partition=urgent", "--cpus-per-task=2", "true"], check=True)

    def released():
        # Slurm holds a requeued job back for two minutes.
        waiting = subprocess.check_output(["squeue", "-hr", "-t", "PENDING", "-o", "%i"], text=True)
        for job in waiting.split():
            subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"])
        return process.poll() is not None

    while not released():
        subprocess.run(["sleep", "1"])
    assert process.returncode == 0, process.communicate()[0]
    assert sweep.job(0).result.resumes[0].step > 0
    assert_same_weights(sweep.job(0).last_checkpoint, cnn_lab.train(*words).last_checkpoint)


def test_null_lists_and_quoted_text_can_be_swept():
    axes = parse(["a=null,0.9", "b=[1,'x'],[2]", "c='1','y'"], sweep=True)
    assert [axis.values for axis in axes.values()] == [[None, 0.9], [[1, "x"], [2]], ["1", "y"]]


def test_one_seed_run_twice_says_nothing_of_noise():
    jobs = [(scored(f"{n}{copy}", n), {"loss": n}) for n in (60, 70) for copy in "ab"]
    assert "one run each" in ranked(jobs).notes[0]


def test_images_that_leak_win_no_rank():
    jobs = [(scored(name, 90), {"loss": name}) for name in "ab"]
    assert not any("leak" in note for note in ranked(jobs).notes)
    for (run, _), (score, rest) in zip(jobs, [(95, 80), (90, 85)], strict=True):
        val = {"accuracy": score, "without_leaks": {"images": 9, "accuracy": rest}}
        run.write_result(Result(status="finished", val=val))
    board = ranked(jobs)
    assert [(row.swept["loss"], row.mean) for row in board.rows] == [("b", 85), ("a", 80)]
    assert "which leaves 9 images" in board.notes[-1]
    jobs[0][0].write_result(Result(status="finished", val=val | {"without_leaks": {"images": 0}}))
    assert "In 1 setting, every scored image leaks" in ranked(jobs).notes[-1]


@pytest.mark.parametrize("search", [[], ["search.trials=5"]], ids=["grid", "search"])
def test_jobs_that_start_from_different_runs_keep_their_own_splits(search):
    words = [*SMOKE, "trainer.max_steps=1"]
    for seed, name in enumerate("ab"):
        cnn_lab.train(*words, f"data.split_seed={seed}", f"hydra.run.dir={name}")
    sweep = sweep_here(*words, "model.init_from=a,b", *search)
    for run, swept in sweep.jobs():
        start = RunFolder(swept["model.init_from"])
        trained = {row.path for row in start.read_split() if row.split == "train"}
        assert not trained & {row.path for row in run.read_split() if row.split == "val"}
    assert [row["rank"] for row in leaderboard(sweep)] == ["", ""]


def test_an_error_in_the_last_lines_leaves_the_job_finished(monkeypatch):
    def full_disk(result):
        raise OSError("No space left on device")

    monkeypatch.setattr(describe, "outcome_lines", full_disk)
    assert sweep_here(*SMOKE, "trainer.max_steps=1").job(0).result.status == "finished"


def test_the_command_that_finishes_a_sweep_trusts_its_code(monkeypatch, capsys):
    def interrupt(*_):
        raise Interrupted(signal.SIGINT)

    monkeypatch.setattr(Launcher, "launch", interrupt)
    with pytest.raises(Interrupted):
        sweep_here(*SMOKE, "loggers.csv._target_=pytorch_lightning.loggers.CSVLogger")
    assert "Finish the sweep with: cnn-lab resume s --trust-code" in capsys.readouterr().out
