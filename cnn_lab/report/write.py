"""`cnn-lab report`: draw the page of a run, a sweep or several of them again."""

import os
from collections.abc import Sequence
from pathlib import Path

from natsort import natsorted

from cnn_lab.report.comparison import write_comparison
from cnn_lab.report.ranking import differences, rank, write_leaderboard
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.sweep import SweepFolder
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
        _compare(folders, page := page or Path("comparison.html").absolute())
    elif sweep.exists:
        write_comparison(page := page or sweep.report_file, write_leaderboard(sweep))
    elif run.path.is_dir() and not _is_run(run):
        _compare(folders, page := page or _index_file(run.path))
    elif not _write_run_page(run, page := page or run.report_file, trust_code):
        again = command("cnn-lab", "report", run.path, "-o", "new.html")
        console.print(f"Kept {shown(page)}, which shows more. For a new page: {again}")
        return
    console.print(f"Wrote {shown(page)}")


def _index_file(folder: Path) -> Path:
    page = folder / "report.html"
    if page.exists() and "· cnn-lab</title>".encode() not in page.read_bytes():
        raise UserError(f"{shown(page)} is not a page of cnn-lab. Name another with -o FILE.html.")
    return page


def _compare(folders: Sequence[Path], page: Path) -> None:
    runs, found = [], {run.path: run for folder in folders for run in _runs_below(folder)}
    for run in found.values():
        try:
            _ = run.read_settings(trust_code=True), run.read_split(), run.read_metrics()
            runs.append(run)
        except UserError as error:  # one damaged run does not cost the index
            stderr.print(f"Left out: {error}", style="yellow")
    if not runs:
        raise UserError(f"No run in {shown(folders[0])} can be read.")
    sweeps = dict.fromkeys(run.path.parent for run in runs if SweepFolder(run.path.parent).exists)
    board = rank(list(zip(runs, differences(runs), strict=True)), one_sweep=False)
    write_comparison(page, board, list(sweeps))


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
    """Other programs have a `config.yaml` too. A sweep's job may have nothing else yet."""
    has_more = run.log_file.exists() or SweepFolder(run.path.parent).exists
    return run.started or (run.config_file.is_file() and has_more)


def _write_run_page(run: RunFolder, page: Path, trust_code: bool) -> bool:
    """Draw what the folder and the data still allow. Gives False if `page` already shows more."""
    settings, _ = run.read_settings(trust_code), run.result  # either may refuse the folder
    with importing_torch():
        from cnn_lab.inference.model import Model
        from cnn_lab.inference.own_data import load_own
        from cnn_lab.report.run_page import run_page, sections
    model, dataset, scored = None, None, {}
    try:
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
