"""`cnn-lab eval`: score a stored run on its own data or on other data."""

import json
from typing import TYPE_CHECKING

from cnn_lab.data.sources import load_for_scoring
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.split import SCORED, SplitName
from cnn_lab.settings import Settings
from cnn_lab.settings.compose import Composer
from cnn_lab.settings.overrides import Overrides
from cnn_lab.system.console import console, stderr
from cnn_lab.system.errors import UserError
from cnn_lab.system.process import importing_torch
from cnn_lab.system.text import score_lines

if TYPE_CHECKING:
    from cnn_lab.data.dataset import Dataset
    from cnn_lab.inference.model import Model

_TRAINER_KEYS = ("trainer.tta", "trainer.threads", "trainer.accelerator", "trainer.fast_kernels")
_SPLIT_KEYS = (
    "data.val_fraction",
    "data.split_seed",
    "data.folds",
    "data.fold",
    "data.cross_validation",
    "data.split_from",
    "data.drop_leaks",
    "data.train_on_val",
)


def evaluate(
    run: RunFolder, overrides: Overrides, composer: Composer, trust_code: bool, as_json: bool
) -> None:
    model, dataset, counts = open_with_data(run, overrides, composer, trust_code)
    result = run.result
    scores = {split: scored.scores for split, scored in model.evaluate(dataset).items()}
    if as_json:
        fields: dict[str, object] = {"metric": result.metric, "counts": counts}
        fields |= {split: scores.get(split) for split in SCORED}
        print(json.dumps(fields | {"skipped": [file.model_dump() for file in dataset.skipped]}))
        return
    for split, values in scores.items():
        for line in score_lines(
            split, values, dataset.counts[split], result.metric, dataset.out_of_fold
        ):
            console.print(line)
    if not scores:
        console.print("It has no validation or test images. Add data=folder data.root=DIR.")


def open_with_data(
    run: RunFolder, overrides: Overrides, composer: Composer, trust_code: bool, device: str = "auto"
) -> "tuple[Model, Dataset, dict[SplitName, int]]":
    """The model, the data that `overrides` name for it, and the number of images by split."""
    stored = run.read_settings(trust_code)
    settings = _revised(stored, overrides, composer)
    with importing_torch():
        import torch

        from cnn_lab.inference.model import Model
        from cnn_lab.inference.own_data import count_trained_on, find_own

    # The run's own device, threads and batch size suited training, maybe on another machine.
    accelerator = settings.trainer.accelerator if "trainer.accelerator" in overrides else device
    batch_size = settings.data.batch_size if "data.batch_size" in overrides else None
    if "trainer.threads" in overrides and settings.trainer.threads:
        torch.set_num_threads(settings.trainer.threads)
    model = Model(run, settings, accelerator, batch_size)
    if "data.corrections" in overrides:
        load_for_scoring(settings.data, model.size, model.task)  # refuses a slip in that table
    if dataset := find_own(run, stored, settings.data):
        counts = dataset.counts
        counts["train"] = run.result.counts["train"]
        stderr.print("The run's own data, split as in training.")
    else:
        # The run's own corrections and groups are for its own images.
        implied: Overrides = {"corrections": None, "group": None}
        if settings.data.type == "csv" and model.task.multi_label:
            implied["multi_label"] = True  # so a blank cell means that no label applies
        changes = {key: value for key, value in implied.items() if f"data.{key}" not in overrides}
        data = settings.data.model_copy(update=changes)
        dataset = load_for_scoring(data, model.size, model.task)
        counts = dataset.counts
        stderr.print("Other data than the run's own, scored whole.")
        if seen := count_trained_on(run, stored, dataset):
            stderr.print(f"The run trained on {seen:,} of these images, which inflates the score.")
    for skipped in dataset.skipped:
        stderr.print(f"Skipped {skipped.path}: {skipped.reason}", style="yellow")
    for note in dataset.notes:
        stderr.print(note)
    return model, dataset, counts


def _revised(stored: Settings, overrides: Overrides, composer: Composer) -> Settings:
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
    implied: Overrides = {}
    if "data.table" in overrides:
        implied["data"] = "csv"
    elif "data.root" in overrides and stored.data.type in ("demo", "arrays"):
        implied["data"] = "folder"
    return composer.revise(stored, implied | overrides)
