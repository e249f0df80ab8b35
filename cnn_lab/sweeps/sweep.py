"""A sweep from end to end: check every job, store them, launch, rank."""

from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf

from cnn_lab.report.ranking import Leaderboard, shown_value, write_leaderboard
from cnn_lab.runs import claims
from cnn_lab.runs.split import SplitRow
from cnn_lab.runs.sweep import SweepFolder, SweepPlan
from cnn_lab.settings.compose import Composer
from cnn_lab.settings.hydra_adapter import Axis
from cnn_lab.settings.overrides import Overrides, parse
from cnn_lab.settings.validation import imported_code
from cnn_lab.sweeps.grid import Planned, blaming, combinations, plan_jobs, words
from cnn_lab.sweeps.launch import Launcher
from cnn_lab.system.console import console, print_table
from cnn_lab.system.errors import UserError
from cnn_lab.system.process import importing_torch
from cnn_lab.system.ranks import is_writer, launched
from cnn_lab.system.signals import Interrupted
from cnn_lab.system.text import command, shown
from cnn_lab.training.repair import repair, without_copy

REQUEUES = 20  # of a Slurm job that reaches its time limit


def start_sweep(composer: Composer, overrides: Overrides) -> bool:
    """Whether every job ended well."""
    in_file = composer.hydra(overrides).sweeper.params or {}
    overrides = parse([f"{key}={text}" for key, text in in_file.items()], sweep=True) | overrides
    axes = {key: value for key, value in overrides.items() if isinstance(value, Axis)}
    fixed = {key: value for key, value in overrides.items() if key not in axes}
    launcher = _launcher(composer, fixed)
    search = None
    jobs = plan_jobs(composer, fixed, combinations(axes)) if "search.trials" not in fixed else []
    if not jobs or jobs[0][1].search.trials:
        from cnn_lab.sweeps.search import plan_search

        search, jobs = plan_search(composer, fixed, axes)
    elif any(axis.continuous for axis in axes.values()):
        raise UserError("An interval() is searched, not swept. Add search.trials=20.")
    elif "data.fold" not in overrides:
        jobs = [fold for job in jobs for fold in _folds(job)]
    _check_launcher(launcher, search is not None)
    wanted = composer.folder("hydra.sweep.dir", fixed, jobs[0][1])
    claims.refuse_used(wanted)
    with importing_torch():
        from cnn_lab.training.plan import make_plan
        from cnn_lab.training.run import train_new
    if not is_writer():
        for _, settings in jobs:
            train_new(make_plan(settings, in_sweep=True), None)
        return True
    splits = _check(jobs, launcher, search is not None)

    with claims.claim(wanted) as path:
        sweep, stored = SweepFolder(path), [] if search else jobs
        for number, (_, settings) in enumerate(stored):
            sweep.job(number).create(settings, splits[number])
        swept = [swept for swept, _ in stored]
        sweep.write_plan(SweepPlan(jobs=swept, launcher=launcher.settings, search=search))
        count = f"{search.settings.trials} trials" if search else f"{len(jobs)} jobs"
        console.print(f"Checked. Running {count} in {shown(path)}")
        return _finish(sweep, launcher, trust_code=True)


def resume_sweep(
    sweep: SweepFolder, composer: Composer, overrides: Overrides, trust_code: bool
) -> bool:
    for key in overrides:
        if not key.startswith(("hydra/launcher", "hydra.launcher.")):
            raise UserError(
                f"{key} cannot change in a sweep; only hydra/launcher can. Start a new sweep, or "
                f"go on with one job, as in: {sweep.job(0).command('resume')} trainer.max_epochs=20"
            )
    plan = sweep.read_plan()
    launcher = Launcher(plan.launcher)
    if overrides:  # the stored launcher's kind is kept, but its settings are given afresh
        launcher = _launcher(composer, {"hydra/launcher": launcher.option} | overrides)
    elif launcher.names_commands and not trust_code:
        raise UserError(
            f"{sweep.plan_file} names commands to run. If you trust it, add --trust-code."
        )
    _check_launcher(launcher, plan.search is not None)
    for run, _ in sweep.jobs():
        repair(run)
        # A search writes a trial's config again. A job whose folder was deleted is left out.
        if run.path.is_dir() and not (run.config_file.is_file() or plan.search):
            raise without_copy(run, run.config_file)
    for number in sweep.waiting():
        sweep.job(number).read_settings(trust_code)
    if not is_writer():
        launcher.launch(sweep, sweep.waiting())
        return True
    with claims.locked(sweep.path):
        return _finish(sweep, launcher, trust_code, words(overrides))


def _launcher(composer: Composer, overrides: Overrides) -> Launcher:
    settings: Any = OmegaConf.to_container(composer.hydra(overrides).launcher, resolve=True)
    if settings.get("max_num_timeout") == 0 and "hydra.launcher.max_num_timeout" not in overrides:
        settings["max_num_timeout"] = REQUEUES
    return Launcher(settings)


def _check_launcher(launcher: Launcher, searching: bool) -> None:
    if launched() and (searching or launcher.option != "basic"):
        raise UserError(
            "Under torchrun or srun, a sweep cannot search or use hydra/launcher. Drop one."
        )


def _folds(job: Planned) -> list[Planned]:
    swept, settings = job
    if not settings.data.folds:
        return [job]
    parts = (settings.data.model_copy(update={"fold": fold}) for fold in range(settings.data.folds))
    return [(swept | {"data.fold": d.fold}, settings.model_copy(update={"data": d})) for d in parts]


def _check(jobs: Sequence[Planned], launcher: Launcher, searching: bool) -> list[list[SplitRow]]:
    """Check the data, shapes and devices of each job, and give its split."""
    from cnn_lab.training.plan import make_plan
    from cnn_lab.training.state import RunState

    checked: dict[str, list[SplitRow]] = {}
    splits = []
    for swept, settings in jobs:
        parts = settings.model_dump(exclude={"seed", "schedule", "optimizer"})
        key = repr([parts, settings.optimizer.type, settings.optimizer.weight_decay is None])
        if not launcher.is_local:  # a login node lacks the cluster's devices, so its CPU stands in
            here = {"accelerator": "cpu", "devices": settings.trainer.world_size, "num_nodes": 1}
            trainer = settings.trainer.model_copy(update=here)
            settings = settings.model_copy(update={"trainer": trainer})
        if key not in checked:
            with blaming(swept):
                RunState(plan := make_plan(settings, in_sweep=True))
                if searching and not plan.dataset.counts["val"]:
                    raise UserError("A search needs validation data. Set data.val_fraction=0.1.")
            checked[key] = plan.dataset.split_rows()
        splits.append(checked[key])
    return splits


def _print(board: Leaderboard) -> None:
    header, rows = board.cells()
    brief = {"val_margin": "±", "val_baseline": "baseline"}
    short = [
        "std" if name.endswith("_std") else brief.get(name, name.removesuffix("_mean"))
        for name in header
    ]
    for row in rows:
        for place, (name, cell) in enumerate(zip(header, row, strict=True)):
            is_score = name.startswith("val_") and cell is not None
            row[place] = f"{cell:.2f}" if is_score else shown_value(cell)
    console.print()
    print_table(short, rows, 1 + len(board.keys))


def _finish(
    sweep: SweepFolder, launcher: Launcher, trust_code: bool, launcher_words: Sequence[str] = ()
) -> bool:
    def resume_command(board: Leaderboard) -> str:
        has_code = any(imported_code(job.settings) for job in board.members if job.settings)
        trust = ["--trust-code"] * (trust_code and (has_code or launcher.names_commands))
        return command("cnn-lab", "resume", sweep.path, *trust, *launcher_words)

    try:
        if search := sweep.read_plan().search:
            from cnn_lab.sweeps.search import run_search

            run_search(sweep, search, launcher, trust_code)
        else:
            launcher.launch(sweep, sweep.waiting())
    except Interrupted:
        resume = resume_command(write_leaderboard(sweep))
        queued = "" if launcher.is_local else " Submitted jobs go on."
        console.print(f"Interrupted.{queued} Finish the sweep with: {resume}", style="yellow")
        raise
    board = write_leaderboard(sweep)
    _print(board)
    for note in board.notes:
        console.print(note)
    try:
        from cnn_lab.report.comparison import write_comparison

        write_comparison(sweep.report_file, board)
    except Exception as error:  # a page is never worth a sweep
        console.print(f"The report could not be drawn: {error!r}", style="yellow")
    if board.rows and board.rows[0].rank:
        console.print(f"Train the best setting again with: {board.rows[0].repeat_command()}")
    console.print(f"Sweep folder: {shown(sweep.path)} (leaderboard.csv, report.html)")
    statuses = [member.status for member in board.members]
    if bad := sum(status not in ("finished", "pruned") for status in statuses):
        again = f" Try what is left with: {resume_command(board)}" if sweep.waiting() else ""
        console.print(f"{bad} of {len(statuses)} jobs did not finish.{again}", style="red")
    return not bad
