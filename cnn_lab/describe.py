"""The data and the network in words and tables."""

from cnn_lab.console import console, print_table, some
from cnn_lab.data.dataset import Dataset
from cnn_lab.network import Network
from cnn_lab.settings import Settings

MOST_SKIPPED_SHOWN = 20


def data_line(settings: Settings, dataset: Dataset) -> str:
    counts = ", ".join(f"{count:,} {split}" for split, count in dataset.counts.items())
    side = settings.model.image_size
    return (
        f"Data: {settings.data.type}, {len(dataset.classes):,} classes"
        f"{' (multi-label)' * dataset.multi_label}, {counts}; "
        f"images of {dataset.source_size} px, used at {side}×{side}"
    )


def classes_line(dataset: Dataset) -> str:
    counts = zip(dataset.classes, dataset.class_counts("train"), strict=True)
    return f"Classes, with training images: {some((f'{name} {n:,}' for name, n in counts), 12)}"


def model_line(network: Network) -> str:
    blocks = network.leaves().values()
    return (
        f"Model: {len(blocks)} blocks, {network.size:,} parameters, "
        f"{sum(block.multiplications for block in blocks):,} multiply-adds an image"
    )


def describe(settings: Settings, dataset: Dataset, network: Network) -> None:
    console.print(data_line(settings, dataset))
    splits = [split for split, count in dataset.counts.items() if count]
    counts = zip(dataset.classes, *map(dataset.class_counts, splits), strict=True)
    print_table(["class", *splits], ([name, *(f"{n:,}" for n in each)] for name, *each in counts))
    console.print(f"Skipped files: {len(dataset.skipped):,}")
    for skipped in dataset.skipped[:MOST_SKIPPED_SHOWN]:
        console.print(f"  {skipped.path}: {skipped.reason}")
    for note in dataset.notes:
        console.print(note)

    console.print(f"\n{model_line(network)}")
    header = ["block", "type", "output", "parameters", "multiply-adds"]
    blocks = network.leaves().values()
    rows = ([b.name, b.kind, b.output, f"{b.size:,}", f"{b.multiplications:,}"] for b in blocks)
    print_table(header, rows, names=2)
