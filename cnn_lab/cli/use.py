"""The commands that read a finished run. Each imports torch only after its quick checks."""

import csv
import json
import os
import sys
from argparse import Namespace
from pathlib import Path

from cnn_lab import api
from cnn_lab.console import command, console, format_scores, shown, stderr
from cnn_lab.errors import UserError
from cnn_lab.process import importing_torch
from cnn_lab.report.ranking import differences, rank
from cnn_lab.runs import SCORED, RunFolder
from cnn_lab.settings import Settings
from cnn_lab.settings.compose import Composer
from cnn_lab.settings.overrides import Overrides, parse
from cnn_lab.storage import to_cell, write_text
from cnn_lab.sweeps.folder import SweepFolder

_TRAINER_KEYS = ("trainer.tta", "trainer.threads", "trainer.accelerator", "trainer.fast_kernels")
_SPLIT_KEYS = ("data.val_fraction", "data.split_seed", "data.folds", "data.fold")


def eval_command(arguments: Namespace) -> int:
    run, overrides = RunFolder(arguments.run), parse(arguments.overrides)
    composer = Composer(arguments.config_dir, arguments.config_name)
    settings = _for_scoring(run.read_settings(arguments.trust_code), overrides, composer)
    model = api.load(run, arguments.trust_code)

    import torch

    from cnn_lab.data.sources import load_for_scoring
    from cnn_lab.inference.own_data import count_trained_on, find_own
    from cnn_lab.training.machine import accelerator

    # The run's own devices, threads and batch size suited training, maybe on another machine.
    if "trainer.accelerator" in overrides:
        model.network.to(accelerator(settings.trainer.model_copy(update={"devices": 1})))
    if "trainer.threads" in overrides and settings.trainer.threads:
        torch.set_num_threads(settings.trainer.threads)
    if "data.batch_size" in overrides:
        model.batch_size = settings.data.batch_size
    if dataset := find_own(run, model, settings.data):
        counts = run.result.counts
        stderr.print("The run's own data, split as in training.")
    else:
        size = settings.model.image_size
        dataset = load_for_scoring(settings.data, size, model.classes, model.multi_label)
        counts = dataset.counts
        stderr.print("Other data than the run's own, scored whole.")
        if seen := count_trained_on(run, model, dataset):
            stderr.print(f"The run trained on {seen:,} of these images, which inflates the score.")
    for skipped in dataset.skipped:
        stderr.print(f"Skipped {skipped.path}: {skipped.reason}", style="yellow")
    for note in dataset.notes:
        stderr.print(note)
    model.settings = settings
    scores = {split: scored.scores for split, scored in model.evaluate(dataset).items()}
    if arguments.json:
        fields: dict[str, object] = {"metric": run.result.metric, "counts": counts}
        fields |= {split: scores.get(split) for split in SCORED}
        print(json.dumps(fields | {"skipped": [file.model_dump() for file in dataset.skipped]}))
        return 0
    for split, values in scores.items():
        name = "Validation" if split == "val" else "Test"
        console.print(f"{name} ({dataset.counts[split]:,} images): {format_scores(values)}")
    if not scores:
        console.print("It has no validation or test images. Add data=folder data.root=DIR.")
    return 0


def _for_scoring(stored: Settings, overrides: Overrides, composer: Composer) -> Settings:
    for key in overrides:
        if key in _SPLIT_KEYS:
            raise UserError(
                f"{key} cannot change in eval: the run's own data keeps its split, and other "
                "data is scored whole. Remove it."
            )
        if key.partition(".")[0] != "data" and key not in _TRAINER_KEYS:
            raise UserError(
                f"{key} does not apply to eval, which takes data=, data.* and "
                f"{', '.join(_TRAINER_KEYS)}."
            )
    kept: Overrides = {}
    if "data.table" in overrides:
        kept["data"] = "csv"
    elif "data.root" in overrides and stored.data.type == "demo":
        kept["data"] = "folder"
    return composer.revise(stored, kept | overrides)


def predict_command(arguments: Namespace) -> int:
    run, folder = RunFolder(arguments.run), arguments.explain
    if arguments.top is not None and arguments.top < 1:
        raise UserError(f"--top must be 1 or more, not {arguments.top}.")
    if not any(map(os.path.lexists, arguments.paths)):
        raise UserError(f"{arguments.paths[0]} does not exist. Name images, or folders of them.")
    if folder and folder.exists() and not folder.is_dir():
        raise UserError(f"--explain {folder} is a file. Name a folder for the pictures.")
    model = api.load(run, arguments.trust_code)

    from cnn_lab.inference.explain import save_explanation

    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "label", "probability"])
    failed = unlabelled = 0
    for prediction, pixels in model.stream(arguments.paths, arguments.top):
        if pixels is None:
            stderr.print(f"Cannot read {prediction.path}: {prediction.error}", style="yellow")
            failed += 1
            continue
        unlabelled += not prediction.labels
        path = str(prediction.path)
        if to_cell(path) != path:  # `./=1.jpg` is no formula, and still names the file
            path = f".{os.sep}{path}"
        for label, probability in prediction.labels.items():
            writer.writerow([path, to_cell(label), f"{probability:.6f}"])
        sys.stdout.flush()
        if folder:
            save_explanation(model, prediction, pixels, folder)
    if unlabelled:
        stderr.print(f"Images with no label, and so no row: {unlabelled:,}. --top 1 lists all.")
    return int(failed > 0)


def export_command(arguments: Namespace) -> int:
    run, file = RunFolder(arguments.run), arguments.file.absolute()
    _check_output(file, ".onnx")
    model = api.load(run, arguments.trust_code)

    from cnn_lab.inference.export import ExportError, export

    try:
        with importing_torch():  # the exporter imports as much again
            difference = export(model, file)
    except ExportError as error:
        stderr.print(f"Error: {error}\n{shown(file)} was not written.")
        return 1
    side = model.settings.model.image_size
    console.print(
        f"Wrote {shown(file)} ({file.stat().st_size / 1e6:,.2f} MB): uint8 images "
        f"(batch, {side}, {side}, 3) in, probabilities (batch, {len(model.classes)}) out.\n"
        f"Checked with onnxruntime: it differs from torch by at most {difference:.1g}."
    )
    return 0


def report_command(arguments: Namespace) -> int:
    from cnn_lab.report.comparison import write_comparison
    from cnn_lab.sweeps.sweep import write_leaderboard

    sweeps, page = [SweepFolder(folder) for folder in arguments.folders], arguments.output
    if page:
        _check_output(page := page.absolute(), ".html")
        page.parent.mkdir(parents=True, exist_ok=True)
    if len(sweeps) > 1:
        runs = list({run.path: run for sweep in sweeps for run in _runs_in(sweep)}.values())
        board = rank(list(zip(runs, differences(runs), strict=True)))
        write_comparison(page := page or Path("comparison.html").absolute(), board)
    elif sweeps[0].exists:
        write_comparison(page := page or sweeps[0].report_file, write_leaderboard(sweeps[0]))
    else:
        run = RunFolder(sweeps[0].path)
        page = page or run.report_file
        if not _report_run(run, page, arguments.trust_code):
            again = command("cnn-lab", "report", run.path, "-o", "new.html")
            console.print(f"Kept {shown(page)}, which shows more. For a new page: {again}")
            return 0
    console.print(f"Wrote {shown(page)}")
    return 0


def _runs_in(folder: SweepFolder) -> list[RunFolder]:
    if not folder.exists:
        return [RunFolder(folder.path)]
    return [run for run, _ in folder.jobs() if run.config_file.is_file()]


def _report_run(run: RunFolder, page: Path, trust_code: bool) -> bool:
    """Draw what the folder and the data still allow. False where `page` already shows more."""
    settings, _ = run.read_settings(trust_code), run.result  # either may refuse the folder
    with importing_torch():
        from cnn_lab.inference.own_data import load_own
        from cnn_lab.report.run_page import run_page, sections
    model, dataset, scored = None, None, {}
    try:
        model = api.load(run, trust_code)
        dataset = load_own(run, model, settings.data)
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


def _check_output(file: Path, suffix: str) -> None:
    """So that a slip in the order of the words overwrites nothing of value."""
    if file.suffix.lower() != suffix or file.is_dir():
        raise UserError(f"Cannot write to {shown(file)}. Name a file that ends in {suffix}.")
