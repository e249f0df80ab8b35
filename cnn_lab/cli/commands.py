"""The commands that train. Each imports torch only once its settings have been checked."""

from argparse import Namespace
from collections.abc import Callable

import yaml
from omegaconf import OmegaConf

from cnn_lab import api
from cnn_lab.cli import use
from cnn_lab.errors import UserError, suggest
from cnn_lab.process import importing_torch
from cnn_lab.ranks import is_writer
from cnn_lab.resume import resume
from cnn_lab.runs import RunFolder
from cnn_lab.settings.compose import Composer
from cnn_lab.settings.overrides import Axis, Overrides, parse
from cnn_lab.sweeps.folder import SweepFolder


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
    if arguments.multirun or composer.asks_for_sweep(overrides):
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

    from cnn_lab.data.sources import load_dataset

    dataset = load_dataset(settings.data, settings.model.image_size)

    with importing_torch():
        from cnn_lab.describe import describe
        from cnn_lab.network import Network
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
    stored = RunFolder(arguments.run).read_settings(arguments.trust_code)
    return _status(api.start_run(composer.revise(stored, overrides), overrides, composer))


COMMANDS: dict[str, Callable[[Namespace], int]] = {
    "train": train_command,
    "describe": describe_command,
    "resume": resume_command,
    "repeat": repeat_command,
    "eval": use.eval_command,
    "predict": use.predict_command,
    "export": use.export_command,
    "report": use.report_command,
}
