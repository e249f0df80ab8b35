"""Each command as a call. It imports what it needs, and torch only after its quick checks."""

import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import yaml
from omegaconf import OmegaConf

from cnn_lab import api
from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.sweep import SweepFolder
from cnn_lab.settings.compose import Composer
from cnn_lab.settings.hydra_adapter import Axis
from cnn_lab.settings.overrides import Overrides, parse
from cnn_lab.system.console import console, stderr
from cnn_lab.system.errors import UserError, suggest
from cnn_lab.system.process import importing_torch
from cnn_lab.system.ranks import is_writer
from cnn_lab.system.text import shown
from cnn_lab.training.limits import check_model, has_large_images
from cnn_lab.training.resume import resume


def _composer(arguments: Namespace) -> Composer:
    return Composer(arguments.config_dir, arguments.config_name)


def _status(run: RunFolder | None) -> int:
    return int(run is not None and is_writer() and run.result.status != "finished")


def train_command(arguments: Namespace) -> int:
    composer, overrides = _composer(arguments), parse(arguments.overrides, arguments.multirun)
    if arguments.cfg:
        first = {k: v.values[0] if isinstance(v, Axis) else v for k, v in overrides.items()}
        _print_config(composer, first, arguments)
        return 0
    return _start(composer, overrides, arguments.multirun)


def learn_command(arguments: Namespace) -> int:
    overrides = api.learning(arguments.path) | parse(arguments.overrides, arguments.multirun)
    return _start(_composer(arguments), overrides, arguments.multirun)


def _start(composer: Composer, overrides: Overrides, multirun: bool) -> int:
    if multirun or composer.asks_for_sweep(overrides):
        from cnn_lab.sweeps.sweep import start_sweep

        return int(not start_sweep(composer, overrides))
    return _status(api.start_run(composer.settings(overrides), overrides, composer))


def _print_config(composer: Composer, overrides: Overrides, arguments: Namespace) -> None:
    node = {} if arguments.cfg == "hydra" else composer.settings(overrides).model_dump(mode="json")
    if arguments.cfg != "job":
        node["hydra"] = yaml.safe_load(OmegaConf.to_yaml(composer.hydra(overrides)))
    for key in arguments.package.split(".") if arguments.package else []:
        if key not in (keys := node if isinstance(node, dict) else {}):
            raise UserError(f"--package: no key {key}. {suggest(key, keys)}")
        node = node[key]
    print(yaml.safe_dump(node, sort_keys=False, allow_unicode=True), end="")


def describe_command(arguments: Namespace) -> int:
    settings = _composer(arguments).settings(parse(arguments.overrides))

    from cnn_lab.data.prepare import prepare

    if has_large_images(settings):  # otherwise a slip in the data is reported sooner
        check_model(settings, training=False)
    settings, dataset = prepare(settings)

    with importing_torch():
        from cnn_lab.network import Network
        from cnn_lab.report.describe import describe
    describe(settings, dataset, Network(settings.model, len(dataset.classes)))
    return 0


def resume_command(arguments: Namespace) -> int:
    composer, sweep = _composer(arguments), SweepFolder(arguments.run)
    if sweep.exists:
        from cnn_lab.sweeps.sweep import resume_sweep

        overrides = parse(arguments.overrides)
        return int(not resume_sweep(sweep, composer, overrides, arguments.trust_code))
    run = RunFolder(arguments.run)
    resume(run, arguments.overrides, composer, arguments.trust_code)
    return _status(run)


def repeat_command(arguments: Namespace) -> int:
    composer, overrides = _composer(arguments), parse(arguments.overrides)
    stored = RunFolder(arguments.run).settings_to_repeat(arguments.trust_code)
    return _status(api.start_run(composer.revise(stored, overrides), overrides, composer))


def eval_command(arguments: Namespace) -> int:
    from cnn_lab.inference.evaluate import evaluate

    run, overrides = RunFolder(arguments.run), parse(arguments.overrides)
    evaluate(run, overrides, _composer(arguments), arguments.trust_code, arguments.json)
    return 0


def predict_command(arguments: Namespace) -> int:
    if arguments.top is not None and arguments.top < 1:
        raise UserError(f"--top must be 1 or more, not {arguments.top}.")
    if arguments.precision is not None and not 0 < arguments.precision < 1:
        raise UserError(f"--precision lies between 0 and 1, as 0.99, not {arguments.precision:g}.")
    if not any(map(os.path.lexists, arguments.paths)):
        raise UserError(f"{arguments.paths[0]} does not exist. Name images, or folders of them.")
    explain, sort = (_output_folder(arguments, name) for name in ("explain", "sort"))
    embeddings = arguments.embeddings and _output_file(arguments.embeddings, ".npz")
    doubt = arguments.doubt or bool(arguments.precision and not sort)
    model = api.load(arguments.run, arguments.trust_code, arguments.device)

    from cnn_lab.inference.predict import Request, print_predictions

    request = Request(arguments.top, doubt, arguments.precision, explain, sort, embeddings)
    return int(not print_predictions(model, arguments.paths, request))


def export_command(arguments: Namespace) -> int:
    from cnn_lab.inference.evaluate import open_with_data

    file, overrides = _output_file(arguments.file, ".onnx"), parse(arguments.overrides)
    run, trust_code = RunFolder(arguments.run), arguments.trust_code
    if arguments.int8:
        model, dataset, _ = open_with_data(run, overrides, _composer(arguments), trust_code, "cpu")
    elif overrides:
        raise UserError("KEY=VALUE names the images that --int8 scores. Add --int8, or remove it.")
    else:
        model = api.load(run, trust_code, "cpu")

    from cnn_lab.inference.export import ExportError, export
    from cnn_lab.inference.int8 import export_int8

    try:
        with importing_torch():  # the exporter imports as much again
            lines = export_int8(model, dataset, file) if arguments.int8 else export(model, file)
    except ExportError as error:
        stderr.print(f"Error: {error}\n{shown(file)} was not written.")
        return 1
    console.print(lines)
    return 0


def report_command(arguments: Namespace) -> int:
    from cnn_lab.report.write import write_report

    page = arguments.output and _output_file(arguments.output, ".html")
    write_report(arguments.folders, page, arguments.trust_code)
    return 0


def _output_folder(arguments: Namespace, option: str) -> Path | None:
    folder = getattr(arguments, option)
    if folder and folder.exists() and not folder.is_dir():
        raise UserError(f"--{option} {folder} is a file. Name a folder for the pictures.")
    return folder


def _output_file(file: Path, suffix: str) -> Path:
    """Checked so that a slip in the order of the words overwrites nothing of value."""
    if file.suffix.lower() != suffix or file.is_dir():
        raise UserError(f"Cannot write to {shown(file)}. Name a file that ends in {suffix}.")
    return file.absolute()


COMMANDS: dict[str, Callable[[Namespace], int]] = {
    "train": train_command,
    "learn": learn_command,
    "describe": describe_command,
    "resume": resume_command,
    "repeat": repeat_command,
    "eval": eval_command,
    "predict": predict_command,
    "export": export_command,
    "report": report_command,
}
