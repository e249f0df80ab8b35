"""One run's page. It shows as much as the model and the data that are at hand allow."""

import re

from PIL import Image

from cnn_lab.data.dataset import Dataset
from cnn_lab.inference.model import Model, Scored
from cnn_lab.report import blocks
from cnn_lab.report.charts import COLOURS, Chart, Curve, Metrics, chart, curve
from cnn_lab.report.classes import Breakdown
from cnn_lab.report.describe import corrected_command
from cnn_lab.report.inputs import input_lines
from cnn_lab.report.pages import render
from cnn_lab.report.suspects import galleries
from cnn_lab.runs.folder import RunFolder, settings_yaml
from cnn_lab.runs.split import SplitName
from cnn_lab.task.metrics import METRICS


def run_page(
    run: RunFolder, model: Model | None, dataset: Dataset | None, scored: dict[SplitName, Scored]
) -> str:
    settings = model.settings if model else run.read_settings(trust_code=True)
    network = model.network if model else None
    result, metrics = run.result, run.read_metrics()
    breakdown, sample, maps = None, None, {}
    if model and dataset:
        # Validation first, since what a reader learns here shapes the next run.
        split = next(iter(scored), None)
        pixels = dataset.pixels[dataset.rows_of(split or "train")[0]]
        sample = Image.fromarray(pixels)
        sample.thumbnail((160, 160))
        maps = blocks.feature_maps(model.network, model.tensor(pixels))
        breakdown = split and Breakdown(model, dataset, split, scored[split])
    return render(
        "run.html",
        name=f"{run.path.parent.name}/{run.path.name}",
        settings=settings,
        result=result,
        parameters=network.size if network else None,
        block_count=len(network.leaves()) if network else None,
        charts=[]
        if settings.optimizer.type == "lbfgs" and result.steps == 1
        else _charts(metrics, result.metric),
        blocks=blocks.block_rows(run.read_measurements(), network),
        kernels=blocks.kernels(network) if network else {},
        sample=sample,
        maps=maps,
        breakdown=breakdown,
        audit=galleries(model.folds.suspects, dataset) if model and model.folds and dataset else [],
        corrected=corrected_command(run, settings),
        notes=[*input_lines(settings, dataset, usual_too=False), *dataset.notes] if dataset else [],
        repeat=run.command("repeat", settings),
        resume=run.command("resume", settings),
        config=settings_yaml(settings),
    )


def sections(page: str) -> set[str]:
    return set(re.findall(r'<section id="([\w-]+)"', page))


def _charts(metrics: Metrics, metric: str) -> list[Chart]:
    def pair(key: str) -> list[Curve]:
        validation = curve("validation", COLOURS[1], [metrics], f"val/{key}")
        return [validation, curve("training", COLOURS[0], [metrics], f"train/{key}")]

    rate = chart("learning rate", [curve("", COLOURS[7], [metrics], "learning_rate")])
    score = chart(f"{METRICS[metric].title}, %", pair(metric))
    charts = score, chart("loss", pair("loss"), clip=True), rate
    return list(filter(None, charts))
