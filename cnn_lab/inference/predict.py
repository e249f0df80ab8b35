"""`cnn-lab predict`: labels as CSV on standard output."""

import csv
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from cnn_lab.inference.explain import save_explanation
from cnn_lab.inference.model import Model
from cnn_lab.system.console import stderr
from cnn_lab.system.storage import to_cell


def print_predictions(
    model: Model, paths: Sequence[Path], top: int | None, explain: Path | None
) -> bool:
    """Gives whether every image could be read."""
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "label", "probability"])
    failed = unlabelled = 0
    for prediction, pixels in model.stream(paths, top):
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
        if explain:
            save_explanation(model, prediction, pixels, explain)
    if unlabelled:
        stderr.print(f"Images with no label, and so no row: {unlabelled:,}. --top 1 lists all.")
    return not failed
