"""`cnn-lab report`: draw the page of a run, a sweep or several of them again."""

from collections.abc import Sequence
from pathlib import Path

from cnn_lab.report.comparison import write_comparison
from cnn_lab.report.ranking import differences, rank, write_leaderboard
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.sweep import SweepFolder
from cnn_lab.system.console import console, stderr
from cnn_lab.system.errors import UserError
from cnn_lab.system.process import importing_torch
from cnn_lab.system.storage import write_text
from cnn_lab.system.text import command, shown


def write_report(folders: Sequence[Path], page: Path | None, trust_code: bool) -> None:
    sweeps = [SweepFolder(folder) for folder in folders]
    if page:
        page.parent.mkdir(parents=True, exist_ok=True)
    if len(sweeps) > 1:
        runs = list({run.path: run for sweep in sweeps for run in _runs_in(sweep)}.values())
        board = rank(list(zip(runs, differences(runs), strict=True)), one_sweep=False)
        write_comparison(page := page or Path("comparison.html").absolute(), board)
    elif sweeps[0].exists:
        write_comparison(page := page or sweeps[0].report_file, write_leaderboard(sweeps[0]))
    else:
        run = RunFolder(sweeps[0].path)
        if not _write_run_page(run, page := page or run.report_file, trust_code):
            again = command("cnn-lab", "report", run.path, "-o", "new.html")
            console.print(f"Kept {shown(page)}, which shows more. For a new page: {again}")
            return
    console.print(f"Wrote {shown(page)}")


def _runs_in(folder: SweepFolder) -> list[RunFolder]:
    if not folder.exists:
        return [RunFolder(folder.path)]
    return [run for run, _ in folder.jobs() if run.config_file.is_file()]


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
