"""`cnn-lab report`: draw the page of a run, a sweep or several of them again."""

import os
from collections.abc import Sequence
from pathlib import Path

from natsort import natsorted

from cnn_lab.report.comparison import write_comparison
from cnn_lab.report.ranking import Member, rank, write_leaderboard
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.sweep import SweepFolder
from cnn_lab.settings.overrides import differing
from cnn_lab.system.console import console, stderr
from cnn_lab.system.errors import UserError
from cnn_lab.system.process import importing_torch
from cnn_lab.system.storage import user_path, write_text
from cnn_lab.system.text import command, shown


def write_report(folders: Sequence[Path], page: Path | None, trust_code: bool) -> None:
    sweep, run = SweepFolder(folders[0]), RunFolder(folders[0])
    if page:
        page.parent.mkdir(parents=True, exist_ok=True)
    if len(folders) > 1:
        _compare(folders, page := page or _not_the_users(Path("comparison.html").absolute()))
    elif sweep.exists:
        write_comparison(page := page or sweep.report_file, write_leaderboard(sweep))
    elif run.path.is_dir() and not _is_run(run):
        _compare(folders, page := page or _not_the_users(run.report_file))
    elif not _write_run_page(run, page := page or run.report_file, trust_code):
        again = command(
            "cnn-lab", "report", run.path, *["--trust-code"] * trust_code, "-o", "new.html"
        )
        console.print(f"Kept {shown(page)}, which shows more. For a new page: {again}")
        return
    console.print(f"Wrote {shown(page)}")


def _not_the_users(page: Path) -> Path:
    if page.exists() and "· cnn-lab</title>".encode() not in page.read_bytes():
        raise UserError(f"{shown(page)} is not a page of cnn-lab. Name another with -o FILE.html.")
    return page


def _compare(folders: Sequence[Path], page: Path) -> None:
    members, found = [], {run.path: run for folder in folders for run in _runs_below(folder)}
    for run in found.values():
        try:
            member = Member.of(run)
            _ = member.split, run.read_metrics()
            members.append(member)
        except UserError as error:  # one damaged run does not cost the index
            stderr.print(f"Left out: {error}", style="yellow")
    if not members:
        raise UserError(f"No run in {shown(folders[0])} can be read.")
    parents = dict.fromkeys(member.run.path.parent for member in members)
    swept = differing([member.settings for member in members if member.settings])
    board = rank(list(zip(members, swept, strict=True)), one_sweep=False)
    write_comparison(page, board, [folder for folder in parents if SweepFolder(folder).exists])


def _runs_below(folder: Path) -> list[RunFolder]:
    runs = []
    for path, below, files in os.walk(user_path(folder)):
        is_run = "config.yaml" in files and _is_run(RunFolder(path))
        runs += [RunFolder(path)] * is_run
        below[:] = [] if is_run else natsorted(name for name in below if name[0] != ".")
    if not runs:
        problem = "holds no run" if folder.exists() else "does not exist"
        raise UserError(f"{shown(folder)} {problem}. Name a run, a sweep or a folder above them.")
    return runs


def _is_run(run: RunFolder) -> bool:
    """Other programs have files of these names too. A sweep's job may have only its config."""
    signs = (run.config_file.is_file(), run.started, run.log_file.exists())
    return sum(signs) + SweepFolder(run.path.parent).exists >= 2


def _write_run_page(run: RunFolder, page: Path, trust_code: bool) -> bool:
    """Draw what the folder and the data still allow. Gives False if `page` already shows more."""
    settings, _ = run.read_settings(trust_code), run.result  # either may refuse the folder
    with importing_torch():
        from cnn_lab.inference.model import Model
        from cnn_lab.inference.own_data import load_own
        from cnn_lab.report.run_page import run_page, sections
    model, dataset, scored = None, None, {}
    try:
        if run.result.best_epoch and not run.best_checkpoint.exists():
            raise UserError(f"{run.best_checkpoint} is missing.")  # the scores are of those weights
        model = Model(run, settings)
        dataset = load_own(run, settings, settings.data)
        scored = model.evaluate(dataset)
    except UserError as error:
        stderr.print(f"The run's {'data' if model else 'model'} is not available: {error}")
    html = run_page(run, model, dataset, scored)
    if page == run.report_file and page.is_file() and dataset is None:
        old = page.read_text("utf-8", "replace")
        if sections(old) - sections(html):
            return False
    write_text(page, html)
    return True
