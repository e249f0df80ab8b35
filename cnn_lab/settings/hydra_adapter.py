"""The only module that imports Hydra. The rest of the package gets plain values from it.

It uses parts of `hydra._internal`, and matches some of Hydra's messages.
`tests/test_hydra_adapter.py` fails when a release of Hydra moves either.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cnn_lab.settings.model import MAX_NESTING
from cnn_lab.system.errors import UserError, missing_extra

MAX_JOBS = 10_000
MAX_FILE_BYTES = 1_000_000
SUFFIXES = (".yaml", ".yml", ".YAML", ".YML")
_PACKAGE = Path(__file__).parent.parent
# A wheel carries conf/ inside the package; a checkout keeps it beside.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
LAUNCHERS = {
    "hydra._internal.core_plugins.basic_launcher.BasicLauncher": "basic",
    "hydra_plugins.hydra_joblib_launcher.joblib_launcher.JoblibLauncher": "joblib",
    "hydra_plugins.hydra_submitit_launcher.submitit_launcher.LocalLauncher": "submitit_local",
    "hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher": "submitit_slurm",
}
_TOO_DEEP = f"nests more than {MAX_NESTING} deep. Flatten the list."
_DEFAULTS = "Under `defaults:`, choose an option as in `- override /model: tiny`."
_REMEDIES = {  # by a phrase of Hydra's message
    "+hydra.launcher.": "Choose a launcher that has this key, as in hydra/launcher=joblib.",
    "Could not find 'experiment/": _DEFAULTS,
    "Could not override 'experiment/": _DEFAULTS,
    "Cannot merge DictConfig with ListConfig": (
        "To change a block in a file, write `model: {edits: {NAME: {KEY: VALUE}}}`."
    ),
}


@dataclass(frozen=True)
class Axis:
    """A swept key's values: a list of choices, or the two ends of an interval."""

    values: list[Any]
    continuous: bool = False
    log: bool = False


def parse_value(word: str, text: str) -> Any:
    """The value that `text`, the end of `word`, has in Hydra's grammar; an `Axis` for a sweep."""
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except RecursionError:
        raise UserError(f"{word.partition('=')[0]} {_TOO_DEEP}") from None
    except HydraException as error:
        if any(mark in text for mark in "([{"):
            raise UserError(f"Cannot read {word}: {str(error).splitlines()[0]}") from error
        return text  # such as a name in another script
    if not parsed.is_sweep_override():
        return parsed.value()
    sweep = parsed.value()
    if isinstance(sweep, IntervalSweep):
        return Axis([sweep.start, sweep.end], continuous=True, log="log" in sweep.tags)
    if parsed.is_choice_sweep() or parsed.is_range_sweep():
        values = itertools.islice(parsed.sweep_iterator(), MAX_JOBS + 1)
        return Axis([Override._convert_value(value) for value in values])  # unwraps quoted text
    raise UserError(f"Cannot sweep {word}. List the values, as in loss=softmax,sigmoid.")


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn the errors of Hydra and OmegaConf into short messages, with a remedy if one is known."""
    try:
        yield
    except RecursionError:
        raise UserError(f"The config {_TOO_DEEP}") from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        message = (str(error) or str(error.__cause__)).split("\nConfig search path")[0].strip()
        for phrase, remedy in _REMEDIES.items():
            if phrase in message:
                message = f"{message.splitlines()[0].rstrip('.:')}. {remedy}"
        raise UserError(message) from error


class YamlSource(FileConfigSource):
    """Hydra's own source misses `# @package` behind a byte-order mark or another comment."""

    @staticmethod
    def scheme() -> str:
        return "cnnlab"

    def _find(self, config_path: str) -> Path | None:
        path = Path(self.path, config_path)
        stem = path.with_suffix("") if path.suffix in SUFFIXES else path
        files = (stem.with_name(stem.name + suffix) for suffix in SUFFIXES)
        return next((file for file in files if file.is_file()), None)

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        files = Path(self.path, config_path).glob("*")
        return sorted({file.stem for file in files if file.suffix in SUFFIXES})

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._find(config_path)
        assert file is not None
        if file.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{file} is over {MAX_FILE_BYTES:,} bytes. Shorten it with `repeat`.")
        try:
            with file.open("rb") as stream:
                config = OmegaConf.load(stream)
        except RecursionError:
            raise UserError(f"{file} {_TOO_DEEP}") from None
        except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
            raise UserError(
                f"{file} is not valid YAML: {error}\n"
                "Look there for a tab, a non-breaking space, a stray comma, or a colon with no "
                "space after it. Save the file as UTF-8."
            ) from error
        if not isinstance(config, DictConfig):
            raise UserError(f"{file} is a list. It needs keys, as in `blocks:` above the list.")
        is_experiment = config_path.startswith("experiment/")
        if is_experiment and not config:
            raise UserError(f"{file} sets nothing. Save it again, or leave experiment= out.")
        header = re.search(rb"#\s*@package\s+([\w.]+)", file.read_bytes())
        default = "_global_" if is_experiment else None
        package = header[1].decode() if header else default
        return ConfigResult(self.provider, str(file), config, {"package": package})


class Loader:
    """Composes YAML files, and leaves a caller's global Hydra alone. A user's files win."""

    def __init__(self, config_dir: Path | None = None) -> None:
        setup_globals()
        search_path = create_config_search_path(f"cnnlab://{BUILT_IN}")
        SourcesRegistry.instance().register(YamlSource)
        if config_dir is not None:
            if not config_dir.is_dir():
                raise UserError(f"--config-dir {config_dir} is not a folder.")
            search_path.prepend("command line", f"cnnlab://{config_dir}")
        self._loader = ConfigLoaderImpl(search_path)

    def options(self, group: str) -> list[str]:
        return self._loader.get_group_options(group)

    def compose(self, name: str, words: Sequence[str]) -> DictConfig:
        with plain_errors():
            return self._loader.load_configuration(name, list(words), RunMode.RUN)

    def require_launcher(self, name: str) -> None:
        extra = {"joblib": "joblib", "submitit_slurm": "slurm", "submitit_local": "slurm"}.get(name)
        if extra and name not in self.options("hydra/launcher"):
            raise UserError(missing_extra(f"hydra/launcher={name}", extra))

    def launcher(
        self, name: str, settings: dict[str, Any], task: Callable[[DictConfig], None]
    ) -> Callable[[Sequence[int]], None]:
        """A function that runs `task` for each job number, and raises what any of them raised.

        Hydra sees only the number, as `job`, and writes nothing: the jobs' configs are stored.
        """
        self.require_launcher(name)
        words = [f"hydra/launcher={name}"]
        config = self._loader.load_configuration("launch", words, RunMode.MULTIRUN)
        config.hydra.launcher.merge_with(settings)
        context = HydraContext(config_loader=self._loader, callbacks=Callbacks())
        launcher = Plugins.instance().instantiate_launcher(context, task, config)

        def launch(numbers: Sequence[int]) -> None:
            for job in launcher.launch([[f"job={number}"] for number in numbers], 0):
                _ = job.return_value

        return launch


def is_multirun(hydra_node: DictConfig) -> bool:
    return hydra_node.mode == RunMode.MULTIRUN
