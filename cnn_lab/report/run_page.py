"""One run's page. It shows as much as the model and the data that are at hand allow."""

import re
from functools import partial
from typing import Any

from cnn_lab.data.dataset import Dataset
from cnn_lab.inference.model import Model, Scored
from cnn_lab.report import blocks, classes
from cnn_lab.report.answer import advice, headlines
from cnn_lab.report.charts import STYLES, Chart, Curve, best_step, chart, curve
from cnn_lab.report.describe import answered_sentence, corrections_word
from cnn_lab.report.inputs import input_lines
from cnn_lab.report.pages import render
from cnn_lab.report.photos import photos
from cnn_lab.report.suspects import galleries
from cnn_lab.runs.folder import RunFolder, settings_yaml
from cnn_lab.runs.result import Result
from cnn_lab.runs.split import SplitName
from cnn_lab.runs.sweep import SweepFolder
from cnn_lab.settings import Settings
from cnn_lab.settings.validation import imported_code
from cnn_lab.system.text import command
from cnn_lab.task.metrics import METRICS


def run_page(
    run: RunFolder, model: Model | None, dataset: Dataset | None, scored: dict[SplitName, Scored]
) -> str:
    settings = model.settings if model else run.read_settings(trust_code=True)
    result, network = run.result, model.network if model else None
    # The data may have changed since the run ended, and the page shows what is there now.
    now = result.model_copy(update={split: each.scores for split, each in scored.items()})
    if dataset:
        now.counts = result.counts | {split: dataset.counts[split] for split in scored}
    # Validation first, since what a reader learns from the classes shapes the next run.
    split: SplitName = "val" if now.val else "test"
    notes = [*input_lines(settings, dataset, usual_too=False), *dataset.notes] if dataset else []
    on_run = partial(run.command, anywhere=True)
    trust = ["--trust-code"] * bool(imported_code(settings))
    doubt = ["--doubt"] * bool(result.calibration)
    earlier = len(settings.data.correction_tables)  # which the next round must not overwrite
    corrections = f"corrections-{earlier + 1}.csv" if earlier else "corrections.csv"
    return render(
        "run.html",
        name=f"{run.path.parent.name}/{run.path.name}",
        in_sweep=SweepFolder(run.path.parent).exists,
        settings=settings,
        result=now,
        backbone=_backbone(settings),
        parameters=network.size if network else None,
        headlines=headlines(now),
        answered=answered_sentence(result),
        advice=advice(run, settings, result.health.findings),
        notes=list(dict.fromkeys([*result.notes, *notes])),
        split=split,
        classes=classes.worst_first(getattr(now, split) or {}),
        most_classes=classes.MOST_CLASSES,
        charts=[] if result.steps == 1 else _charts(run, result),
        blocks=blocks.block_rows(run.read_measurements(), network),
        kernels=blocks.kernels(network) if network else {},
        predict=command("cnn-lab", "predict", str(run.path), *doubt, *trust, "NEW_PICTURES"),
        corrections=corrections,
        corrected=on_run("repeat", settings, corrections_word(settings, corrections)),
        repeat=on_run("repeat", settings),
        resume=on_run("resume", settings),
        config=settings_yaml(settings),
        **_with_images(model, dataset, split, scored.get(split)),
    )


def sections(page: str) -> set[str]:
    return set(re.findall(r'<section id="([\w-]+)"', page))


def _backbone(settings: Settings) -> str | None:
    return getattr(settings.model.blocks[0], "model", None)


def _with_images(
    model: Model | None, dataset: Dataset | None, split: SplitName, scored: Scored | None
) -> dict[str, Any]:
    if not (model and dataset):
        return {"breakdown": None, "audit": [], "maps": {}}
    data, row = model.settings.data, int(dataset.rows_of(split if scored else "train")[0])
    return {
        "breakdown": scored and classes.Breakdown(model, dataset, split, scored),
        "audit": galleries(model.folds.suspects, dataset, data) if model.folds else [],
        "maps": blocks.feature_maps(model.network, model.tensor(dataset.pixels[row])),
        "sample": photos(dataset, data, [row])[0],
        "sample_name": dataset.path(row),
    }


def _charts(run: RunFolder, result: Result) -> list[Chart]:
    metrics = run.read_metrics()

    def pair(key: str) -> list[Curve]:
        best = best_step(metrics, result)
        validation = curve("validation", STYLES[0], [metrics], f"val/{key}", best)
        return [validation, curve("training", STYLES[1], [metrics], f"train/{key}")]

    charts = (
        chart(f"{METRICS[result.metric].title}, %", pair(result.metric)),
        chart("loss", pair("loss"), may_be_logarithmic=True),
        chart("learning rate", [curve("rate", STYLES[7], [metrics], "learning_rate")]),
    )
    return list(filter(None, charts))
