"""`cnn-lab predict`: labels as CSV on standard output, and the files that go with them."""

import csv
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from cnn_lab.inference.answers import Embeddings, Prediction
from cnn_lab.inference.explain import save_explanation
from cnn_lab.inference.inputs import single_images
from cnn_lab.inference.model import Model
from cnn_lab.inference.sorting import Sorter
from cnn_lab.system.console import stderr
from cnn_lab.system.storage import atomic_write, expand_home, to_cell
from cnn_lab.system.text import counted, shown


@dataclass(frozen=True)
class Request:
    top: int | None
    doubt: bool
    precision: float | None
    explain: Path | None
    sort: Path | None
    embeddings: Path | None


def print_predictions(model: Model, paths: Sequence[Path], request: Request) -> bool:
    """Gives whether every image could be read."""
    sorter = Sorter(request.sort, model.classes) if request.sort else None
    if sorter and not model.calibration and not request.doubt:
        stderr.print("This run cannot mark doubt, so no picture is set apart.", style="yellow")
    doubt = request.precision or request.doubt or bool(sorter and model.calibration)
    stream = model.stream(
        _images(paths, request), request.top, doubt, features=bool(request.embeddings)
    )
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    _print_row(["path", "label", "probability", "doubt"][: 3 + request.doubt])
    failed, unlabelled, embedded, names = 0, 0, [], Counter[str]()
    for prediction, pixels in stream:
        if pixels is None:
            stderr.print(f"Cannot read {prediction.path}: {prediction.error}", style="yellow")
            failed += 1
            continue
        unlabelled += not _print_rows(prediction, request.doubt)
        if request.explain:
            save_explanation(model, prediction, pixels, request.explain, names)
        if sorter:
            sorter.add(prediction)
        if request.embeddings:
            embedded.append(prediction)
    if unlabelled:
        stderr.print(f"Images with no label, and so no row: {unlabelled:,}. --top 1 lists all.")
    if sorter:
        before = f"; {sorter.present:,} were there already" * bool(sorter.present)
        stderr.print(f"Copied {counted(sorter.copied, 'picture')} to {shown(sorter.root)}{before}.")
    if request.embeddings and embedded:
        _save(Embeddings.of(embedded, model.feature_count), request.embeddings)
    return not failed


def _images(paths: Sequence[Path], request: Request) -> Iterator[Any]:
    """All but those that an earlier call has written into a folder below."""
    outputs = [folder.absolute() for folder in (request.sort, request.explain) if folder]
    for path in paths:
        below = {folder for folder in outputs if expand_home(path).absolute() in folder.parents}
        for image in single_images(path, has_bands=False):
            if not below or below.isdisjoint(cast(Path, image).absolute().parents):
                yield image


def _print_rows(prediction: Prediction, with_doubt: bool) -> int:
    path = str(prediction.path)
    if to_cell(path) != path:  # `./=1.jpg` is no formula, and still names the file
        path = f".{os.sep}{path}"
    rows = [[path, to_cell(label), f"{chance:.6f}"] for label, chance in prediction.labels.items()]
    if with_doubt and prediction.doubt and not rows:
        rows = [[path, "", ""]]
    for row in rows:
        _print_row(row + [prediction.doubt or ""] * with_doubt)
    return len(rows)


def _print_row(cells: list[str]) -> None:
    # The writer quotes only the line ends that it uses itself.
    style: dict[str, Any] = {"quoting": csv.QUOTE_ALL} if "\r" in "".join(cells) else {}
    csv.writer(sys.stdout, lineterminator="\n", **style).writerow(cells)
    sys.stdout.flush()


def _save(embeddings: Embeddings, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        np.savez(file, paths=list(map(str, embeddings.paths)), features=embeddings.features)
    count, values = embeddings.features.shape
    stderr.print(f"Wrote {shown(path)}: {values:,} features for {counted(count, 'image')}.")
