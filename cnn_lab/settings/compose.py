"""Hydra composes the groups; overrides are laid on top; one validation makes the settings."""

import functools
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from cnn_lab.settings import Settings
from cnn_lab.settings.data import DataSettings
from cnn_lab.settings.hydra_adapter import Loader, is_multirun, plain_errors
from cnn_lab.settings.overrides import FOLDER_KEYS, GROUPS, Overrides, apply, is_hydra_key
from cnn_lab.settings.training import LossSettings
from cnn_lab.settings.validation import validate
from cnn_lab.system.errors import UserError, suggest
from cnn_lab.system.storage import user_path

# Keys that mean the same under every option of their group, and so outlive a change of option.
_COMMON_KEYS = {"data": set(DataSettings.model_fields), "loss": set(LossSettings.model_fields)}


class Composer:
    """Reads each combination of files once, so that an edit cannot change half a sweep."""

    def __init__(self, config_dir: str | Path | None = None, config_name: str = "config") -> None:
        self._loader = Loader(user_path(config_dir) if config_dir else None)
        self._load = functools.cache(functools.partial(self._loader.compose, config_name))

    def options(self, group: str) -> list[str]:
        return self._loader.options(group)

    def settings(self, overrides: Overrides) -> Settings:
        chosen = self._chosen(overrides)
        values = _plain(self._compose(chosen))
        if "experiment" in chosen and len(chosen) > 1:
            # What a preset says about its own option must not leak into another one.
            preset = self._compose({"experiment": chosen["experiment"]}).hydra.runtime.choices
            for group in chosen.keys() - {"experiment"}:
                if preset.get(group) != chosen[group]:
                    values[group] = _common(values, group) | self._option(group, chosen[group])
        values.setdefault("seed", Settings.model_fields["seed"].default)  # for ${seed}
        return validate(_resolve(apply(values, overrides)))

    def revise(self, stored: Settings, overrides: Overrides) -> Settings:
        """A stored run's settings with overrides on top. Nothing stored is interpolated."""
        if "experiment" in overrides:
            raise UserError(
                "experiment= cannot be laid over a stored run. Start a new run with it."
            )
        values = stored.model_dump(mode="json")
        for group, option in self._chosen(overrides).items():
            if values[group].get("type") != option:
                values[group] = _common(values, group) | _resolve(self._option(group, option))
        return validate(apply(values, overrides))

    def hydra(self, overrides: Overrides) -> DictConfig:
        """Hydra's own node: the folders, the launcher and what an experiment file sweeps."""
        own = {k: v for k, v in overrides.items() if is_hydra_key(k) and k not in FOLDER_KEYS}
        if "hydra.launcher" in own:
            raise UserError(f"Write that with a slash: hydra/launcher={own['hydra.launcher']}.")
        preset = overrides.get("experiment")
        chosen = self._chosen({"experiment": preset} if isinstance(preset, str) else {})
        self._loader.require_launcher(own.get("hydra/launcher", ""))
        node = self._load(_words(chosen | own)).hydra
        for key in ("callbacks", "job.chdir"):
            if OmegaConf.select(node, key):
                raise UserError(f"hydra.{key} has no effect in cnn-lab. Remove it.")
        if _unresolved(node.sweep)["subdir"] != "${hydra.job.num}":
            raise UserError("hydra.sweep.subdir cannot change: jobs' folders are numbered.")
        return node

    def asks_for_sweep(self, overrides: Overrides) -> bool:
        return is_multirun(self.hydra(overrides))

    def folder(self, key: str, overrides: Overrides, settings: Settings) -> Path | None:
        """The folder that `hydra.run.dir` or `hydra.sweep.dir` asks for."""
        if key not in overrides and (other := overrides.keys() & FOLDER_KEYS):
            raise UserError(f"{other.pop()} has no effect here. Name the folder with {key}=.")
        node = self.hydra(overrides)
        text = overrides.get(key) or _unresolved(node[key.split(".")[1]])["dir"]
        if "${" in str(text):
            with plain_errors():
                text = OmegaConf.create({**settings.model_dump(mode="json"), "folder": text}).folder
        return user_path(str(text)) if text else None

    def _chosen(self, overrides: Overrides) -> dict[str, str]:
        chosen = {key: str(value) for key, value in overrides.items() if key in GROUPS}
        if overrides.get("experiment", "") is None:
            del chosen["experiment"]
        for group, option in chosen.items():
            if option not in (options := self.options(group)):
                raise UserError(
                    f"{group}={option}: no such option. {suggest(option, options)} "
                    + ("Name your images with data=folder data.root=DIR. " * (group == "data"))
                    + f"A YAML file of your own goes in DIR/{group}/, with --config-dir DIR."
                )
        return chosen

    def _option(self, group: str, option: str) -> dict[str, Any]:
        return _plain(self._load(_words({group: option})))[group]

    def _compose(self, chosen: dict[str, str]) -> DictConfig:
        config = self._load(_words(chosen))
        values = _plain(config)
        for group in GROUPS:
            if isinstance(option := values.get(group), str):
                remedy = (
                    "Follow each key with a colon and an ordinary space, as in `lr: 0.1`."
                    if ":" in option or "=" in option
                    else f"To choose that option, write `- override /{group}: {option}` under "
                    "`defaults:`."
                )
                raise UserError(f"A file says `{group}: {option}`. {remedy}")
        if config.hydra.runtime.choices.get("model") or "blocks" in (values.get("model") or {}):
            return config
        is_cifar = (values.get("data") or {}).get("type") == "cifar10"
        return self._load(_words(chosen | {"model": "cifar10" if is_cifar else "photo128"}))


def _common(values: dict[str, Any], group: str) -> dict[str, Any]:
    keys = _COMMON_KEYS.get(group, set()) - {"type"}
    return {key: value for key, value in values[group].items() if key in keys}


def _words(chosen: dict[str, str]) -> tuple[str, ...]:
    quoted = {key: f"'{value}'" if key in GROUPS else value for key, value in chosen.items()}
    return tuple(f"{key}={value}" for key, value in quoted.items())


def _unresolved(node: Any) -> Any:
    return OmegaConf.to_container(node) if OmegaConf.is_config(node) else node


def _plain(config: DictConfig) -> dict[str, Any]:
    nodes = config.items_ex(resolve=False)
    return {str(key): _unresolved(node) for key, node in nodes if key != "hydra"}


@plain_errors()
def _resolve(values: dict[str, Any]) -> Any:
    if "${" not in str(values):
        return values
    return OmegaConf.to_container(OmegaConf.create(values), resolve=True)
