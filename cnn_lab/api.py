"""The Python API. Overrides are the same words as on the command line."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cnn_lab.data.scan import SUFFIXES
from cnn_lab.runs import claims
from cnn_lab.runs.folder import RunFolder
from cnn_lab.settings import Settings
from cnn_lab.settings.compose import Composer
from cnn_lab.settings.overrides import Overrides, parse
from cnn_lab.system.errors import UserError
from cnn_lab.system.process import importing_torch
from cnn_lab.system.storage import user_path
from cnn_lab.training.given_data import reading
from cnn_lab.training.resume import resume as resume_run

if TYPE_CHECKING:
    from cnn_lab.inference.model import Model


def configure(*overrides: str, config_dir: str | Path | None = None) -> Settings:
    """Checked settings, for `ImageData` and `Classifier` under a Trainer of your own."""
    return Composer(config_dir).settings(parse(overrides))


def train(
    *overrides: str, data: Any = None, config_dir: str | Path | None = None
) -> RunFolder | None:
    """Train one run, and give its folder: see `.path` and `.result`.

    `data` is `(images, labels)`, a Dataset of `(image, label)`, or a dict of those by split.
    Bad config or data raises `UserError`; a run that diverges or fails says so in
    `.result.status`. Under torchrun, all but the first process get None.
    """
    composer, given = Composer(config_dir), _with_source(parse(overrides), data)
    return start_run(composer.settings(given), given, composer, data)


def learn(
    path: str | os.PathLike[str] | None = None,
    *overrides: str,
    data: Any = None,
    config_dir: str | Path | None = None,
) -> RunFolder | None:
    """As `train`, for the best classifier of a folder of class folders, a table, or `data`."""
    if data is not None:
        first = [] if path is None else [str(path)]  # with no path to take, it is an override
        return train("experiment=photos", *first, *overrides, data=data, config_dir=config_dir)
    if not isinstance(path, str | os.PathLike):
        raise UserError("Give learn the path of a folder or a table, or images as data=.")
    composer, given = Composer(config_dir), learning(path) | parse(overrides)
    return start_run(composer.settings(given), given, composer)


def resume(
    run: str | os.PathLike[str], *overrides: str, data: Any = None, trust_code: bool = False
) -> RunFolder:
    """Continue a run. One that was given `data` needs the same again."""
    resume_run(folder := RunFolder(run), overrides, Composer(), trust_code, data)
    return folder


def repeat(
    run: str | os.PathLike[str], *overrides: str, data: Any = None, trust_code: bool = False
) -> RunFolder | None:
    """Start a new run with a run's settings."""
    composer, given = Composer(), parse(overrides)
    stored = RunFolder(run).settings_to_repeat(trust_code)
    return start_run(composer.revise(stored, _with_source(given, data)), given, composer, data)


def _with_source(overrides: Overrides, data: Any) -> Overrides:
    return overrides if data is None else {"data": "arrays"} | overrides


def learning(path: str | os.PathLike[str]) -> Overrides:
    """The overrides that `learn PATH` is short for."""
    if not (found := user_path(path)).exists():
        raise UserError(
            f"{path} does not exist. Name a folder that holds one folder of images per class, "
            "or a table of file names and labels."
        )
    if found.is_dir():
        return {"experiment": "photos", "data": "folder", "data.root": str(found)}
    if found.suffix.lower() in (".zip", ".gz", ".tar", *SUFFIXES):
        raise UserError(
            f"{path} is neither a folder nor a table. Name the folder of your images, unpacked."
        )
    return {"experiment": "photos", "data": "csv", "data.table": str(found)}


def start_run(
    settings: Settings, overrides: Overrides, composer: Composer, data: Any = None
) -> RunFolder | None:
    if settings.search.trials:
        raise UserError("search.trials makes a sweep. Add -m, and values to search.")
    if "hydra/launcher" in overrides:
        raise UserError("hydra/launcher= applies to sweeps. Add -m, which works for one job too.")
    folder = composer.folder("hydra.run.dir", overrides, settings)
    claims.refuse_used(folder)
    with importing_torch():
        from cnn_lab.training.plan import make_plan
        from cnn_lab.training.run import train_new
    with reading(data, settings):
        return train_new(make_plan(settings), folder)


def load(run: str | os.PathLike[str], trust_code: bool = False, device: str = "auto") -> "Model":
    """A run's best model, with `.classes` and `.predict(paths_or_images)`."""
    folder = RunFolder(run)
    settings = folder.read_settings(trust_code)
    with importing_torch():
        from cnn_lab.inference.model import Model
    return Model(folder, settings, str(device))
