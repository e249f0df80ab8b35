"""The data and the network in words and tables."""

from rich.table import Table

from cnn_lab.console import console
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


def model_line(network: Network) -> str:
    blocks = network.leaves().values()
    parameters = sum(p.numel() for p in network.parameters())
    return (
        f"Model: {len(blocks)} blocks, {parameters:,} parameters, "
        f"{sum(block.multiplications for block in blocks) / 1e6:,.1f} M multiply-adds an image"
    )


def describe(settings: Settings, dataset: Dataset, network: Network) -> None:
    console.print(data_line(settings, dataset))
    splits = [split for split, count in dataset.counts.items() if count]
    classes = _table(["Class"], splits)
    for name, *counts in zip(dataset.classes, *map(dataset.class_counts, splits), strict=True):
        classes.add_row(name, *(f"{count:,}" for count in counts))
    console.print(classes)
    console.print(f"Skipped files: {len(dataset.skipped):,}")
    for skipped in dataset.skipped[:MOST_SKIPPED_SHOWN]:
        console.print(f"  {skipped.path}: {skipped.reason}")
    for note in dataset.notes:
        console.print(note)

    console.print(f"\n{model_line(network)}")
    blocks = _table(["Block", "Type"], ["Output", "Parameters", "Multiply-adds"])
    for name, block in network.leaves().items():
        channels, *sides = block.out_shape
        parameters = sum(p.numel() for p in block.parameters())
        shape = "×".join(map(str, (*sides, channels)))
        blocks.add_row(name, block.kind, shape, f"{parameters:,}", f"{block.multiplications:,}")
    console.print(blocks)


def _table(names: list[str], numbers: list) -> Table:
    table = Table(box=None)
    for name in names:
        table.add_column(name, overflow="fold")
    for name in numbers:
        table.add_column(name, justify="right")
    return table
