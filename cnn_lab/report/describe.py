"""A run on the console: its data, its network and its outcome."""

import json
from collections.abc import Iterator

from cnn_lab.data.dataset import Dataset
from cnn_lab.network import Network
from cnn_lab.report.inputs import input_lines
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.result import Result
from cnn_lab.runs.split import SCORED
from cnn_lab.settings import Settings
from cnn_lab.system.console import console, print_table
from cnn_lab.system.text import counted, score_lines, shown, some

MOST_SKIPPED_SHOWN = 20

Line = tuple[str, str | None]
"""A line for the console, and its style."""


def opening_lines(settings: Settings, dataset: Dataset, network: Network) -> Iterator[Line]:
    yield data_line(settings, dataset), None
    counts = zip(dataset.classes, dataset.class_counts("train"), strict=True)
    yield f"Classes, with training images: {some((f'{c} {n:,}' for c, n in counts), 12)}", None
    for first in dataset.skipped[:1]:
        count, example = len(dataset.skipped), f"{first.path}: {first.reason}"
        yield f"Skipped {count:,} files, listed in result.json, such as {example}", "yellow"
    yield from ((line, None) for line in input_lines(settings, dataset, usual_too=False))
    yield from ((note, None) for note in dataset.notes)
    yield model_line(network), None


def outcome_lines(result: Result) -> Iterator[Line]:
    best = f" Best epoch: {result.best_epoch}." if result.best_epoch else ""
    reason = f" {result.reason}" if result.reason else ""
    ending = f"{result.status.capitalize()} after {counted(result.steps, 'step')}"
    speed = f"{result.seconds:.0f} s ({result.images_per_second:,.0f} images/s)"
    yield f"{ending}, {speed}.{best}{reason}", "bold"
    for split, scores in zip(SCORED, (result.val, result.test), strict=True):
        if scores:
            first, *rest = score_lines(
                split, scores, result.counts[split], result.metric, result.out_of_fold
            )
            yield from [(first, "bold"), *((line, None) for line in rest)]
    if sentence := answered_sentence(result):
        yield sentence, None
    yield f"Health: {result.health.verdict}", None
    yield from ((f"  {finding.sentence}", None) for finding in result.health.findings)


def answered_sentence(result: Result) -> str | None:
    answered = result.calibration.answered if result.calibration else {}
    parts = [
        f"{share:.0f}% at {precision}% precision" for precision, share in answered.items() if share
    ]
    if not parts:
        return None
    return f"Leaving out unsure images (predict --doubt), it answers {' and '.join(parts)}."


def audit_lines(run: RunFolder, settings: Settings) -> Iterator[str]:
    if (outcome := run.result.cross_validation) and outcome.suspects:
        found = ", ".join(f"{count:,} {problem}" for problem, count in outcome.suspects.items())
        yield f"Audit: {found}. Go through them in the report, or fill in audit.csv and then:"
        word = corrections_word(settings, shown(run.audit_file))
        yield f"  {run.command('repeat', settings, word)}"


def corrections_word(settings: Settings, table: str) -> str:
    """The override that adds `table` to the corrections that a run already had."""
    tables = [*map(str, settings.data.correction_tables), table]
    return f"data.corrections={json.dumps(tables, ensure_ascii=False) if tables[1:] else table}"


def data_line(settings: Settings, dataset: Dataset) -> str:
    sizes = {split: f"{count:,} {split}" for split, count in dataset.counts.items()}
    if dataset.out_of_fold:
        sizes["val"] = f"scored in {settings.data.cross_validation} folds"
    counts = ", ".join(sizes.values())
    return (
        f"Data: {settings.data.type}, {len(dataset.classes):,} classes"
        f"{' (multi-label)' * dataset.task.multi_label}, {counts}; "
        f"images of {dataset.source_size} px, used at {dataset.size.width}×{dataset.size.height}"
    )


def model_line(network: Network) -> str:
    blocks = network.leaves().values()
    return (
        f"Model: {len(blocks)} blocks, {network.size:,} parameters, "
        f"{sum(block.multiplications for block in blocks):,} multiply-adds an image"
    )


def describe(settings: Settings, dataset: Dataset, network: Network) -> None:
    console.print(data_line(settings, dataset))
    splits = [split for split, rows in dataset.splits.items() if len(rows)]
    counts = zip(dataset.classes, *map(dataset.class_counts, splits), strict=True)
    print_table(["class", *splits], ([name, *(f"{n:,}" for n in each)] for name, *each in counts))
    console.print(f"Skipped files: {len(dataset.skipped):,}")
    for skipped in dataset.skipped[:MOST_SKIPPED_SHOWN]:
        console.print(f"  {skipped.path}: {skipped.reason}")
    for note in [*input_lines(settings, dataset, usual_too=True), *dataset.notes]:
        console.print(note)

    console.print(f"\n{model_line(network)}")
    header = ["block", "type", "output", "parameters", "multiply-adds"]
    blocks = network.leaves().values()
    rows = ([b.name, b.kind, b.output, f"{b.size:,}", f"{b.multiplications:,}"] for b in blocks)
    print_table(header, rows, names=2)
