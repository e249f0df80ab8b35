"""Where Hydra finds YAML files, and how it reads them."""

import re
from pathlib import Path

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.object_type import ObjectType
from hydra.core.utils import setup_globals
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cnn_lab.errors import UserError, missing_extra

MAX_FILE_BYTES = 1_000_000
SUFFIXES = (".yaml", ".yml", ".YAML", ".YML")
_PACKAGE = Path(__file__).parent.parent
# A wheel carries conf/ inside the package; a checkout keeps it beside.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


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
        except (yaml.YAMLError, OmegaConfBaseException, OSError, RecursionError) as error:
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


def config_loader(config_dir: Path | None = None) -> ConfigLoaderImpl:
    """A loader of its own, which leaves a caller's global Hydra alone. A user's files win."""
    setup_globals()
    search_path = create_config_search_path(f"cnnlab://{BUILT_IN}")
    SourcesRegistry.instance().register(YamlSource)
    if config_dir is not None:
        if not config_dir.is_dir():
            raise UserError(f"--config-dir {config_dir} is not a folder.")
        search_path.prepend("command line", f"cnnlab://{config_dir}")
    return ConfigLoaderImpl(search_path)


def require_launcher(loader: ConfigLoaderImpl, option: str) -> None:
    extra = {"joblib": "joblib", "submitit_slurm": "slurm", "submitit_local": "slurm"}.get(option)
    if extra and option not in loader.get_group_options("hydra/launcher"):
        raise UserError(missing_extra(f"hydra/launcher={option}", extra))
