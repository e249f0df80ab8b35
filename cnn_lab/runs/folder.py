"""A run's folder: where each file lies, and how it is read and written."""

import csv
import html
import json
import os
from itertools import chain
from typing import Any

import yaml
from pydantic import ValidationError

from cnn_lab.runs.measurements import Measurement
from cnn_lab.runs.result import FORMAT, Result
from cnn_lab.runs.split import SplitRow, read_split, write_split
from cnn_lab.settings import Settings
from cnn_lab.settings.validation import imported_code, validate
from cnn_lab.system.errors import UserError
from cnn_lab.system.storage import user_path, write_text
from cnn_lab.system.text import command, shown


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path)
        self.config_file = self.path / "config.yaml"
        self.result_file = self.path / "result.json"
        self.split_file = self.path / "split.csv"
        self.metrics_file = self.path / "metrics.csv"
        self.blocks_file = self.path / "blocks.jsonl"
        self.log_file = self.path / "train.log"
        self.tensorboard = self.path / "tensorboard"
        self.best_checkpoint = self.path / "checkpoints" / "best.ckpt"
        self.last_checkpoint = self.path / "checkpoints" / "last.ckpt"
        self.folds_checkpoint = self.path / "checkpoints" / "folds.ckpt"
        self.predictions_file = self.path / "predictions.csv"
        self.audit_file = self.path / "audit.csv"
        self.doubt_file = self.path / "doubt.npz"
        self.report_file = self.path / "report.html"

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"RunFolder({str(self.path)!r})"

    def _repr_html_(self) -> str | None:
        """In a notebook, the run shows its page. The frame keeps the two apart."""
        if not self.report_file.is_file():
            return None
        page = html.escape(self.report_file.read_text("utf-8"))
        return (
            f'<iframe title="cnn-lab run" srcdoc="{page}" sandbox="allow-scripts allow-downloads" '
            'style="width:100%;height:44em;border:0"></iframe>'
        )

    def command(self, verb: str, settings: Settings | None = None, *overrides: str) -> str:
        """A command on this folder, with what its `settings` need: a flag, or Python's data."""
        trusting = bool(settings and imported_code(settings))
        if settings and settings.data.type == "arrays":
            words = ", ".join(map(repr, [shown(self.path), *overrides]))
            return f"cnn_lab.{verb}({words}, data=data{', trust_code=True' * trusting})"
        return command("cnn-lab", verb, self.path, *["--trust-code"] * trusting, *overrides)

    @property
    def started(self) -> bool:
        """False for a sweep's job that has only its config."""
        return self.result_file.is_file()

    def create(self, settings: Settings, split: list[SplitRow]) -> None:
        self.path.mkdir(exist_ok=True)
        self.write_split(split)
        self.write_settings(settings)

    def read_settings(self, trust_code: bool = False) -> Settings:
        """Pass `trust_code` where the settings are only shown, or the user has allowed it."""
        if not self.config_file.is_file():
            raise self._not_a_run()
        if self.started:
            _ = self.result  # a newer format is the better message than its unknown keys
        try:
            settings = validate(migrated(yaml.safe_load(self.config_file.read_bytes())))
        except (yaml.YAMLError, UserError) as error:
            raise UserError(f"{self.config_file} cannot be read: {error}") from error
        if (code := imported_code(settings)) and not trust_code:
            raise UserError(
                f"{self.path} names Python code to run: {', '.join(code)}. "
                "If you trust it, add --trust-code (in Python, trust_code=True)."
            )
        return settings

    def settings_to_repeat(self, trust_code: bool) -> Settings:
        settings = self.read_settings(trust_code)
        if self.started and not self.result.range_given:
            data = settings.data.model_copy(update={"range": None})
            return settings.model_copy(update={"data": data})
        return settings

    def _not_a_run(self) -> UserError:
        above = (folder / "config.yaml" for folder in self.path.parents[:2])
        below = (sorted(self.path.glob(f"{'*/' * depth}config.yaml")) for depth in (1, 2))
        near = next((each.parent for each in chain(above, *below) if each.is_file()), None)
        problem = "is not a run folder" if self.path.exists() else "does not exist"
        example = shown(near) if near else "outputs/DATE/TIME"
        return UserError(f"{shown(self.path)} {problem}. Name one run's folder, such as {example}.")

    def write_settings(self, settings: Settings) -> None:
        write_text(self.config_file, settings_yaml(settings))

    @property
    def result(self) -> Result:
        if not self.started:
            raise UserError(f"{self.path} holds no run that has started: it has no result.json.")
        try:
            stored = json.loads(self.result_file.read_bytes())
            if stored["format"] > FORMAT:
                raise UserError(f"{self.path} is in format {stored['format']}. Upgrade cnn-lab.")
            return Result.model_validate(stored)
        except (ValueError, KeyError, TypeError, ValidationError) as error:
            raise UserError(f"{self.result_file} is damaged: {error}") from error

    def write_result(self, result: Result) -> None:
        write_text(self.result_file, json.dumps(result.model_dump(), indent=1))

    def read_split(self) -> list[SplitRow] | None:
        """None where the run's images are not files."""
        return read_split(self.split_file) if self.split_file.is_file() else None

    def write_split(self, rows: list[SplitRow]) -> None:
        if rows:
            write_split(self.split_file, rows)

    def read_metrics(self) -> list[dict[str, float]]:
        """The rows of `metrics.csv`, without their empty cells."""
        if not self.metrics_file.is_file():
            return []
        rows = csv.DictReader(self.metrics_file.read_text("utf-8-sig").splitlines())
        return [{key: float(cell) for key, cell in row.items() if cell} for row in rows]

    def read_measurements(self) -> list[Measurement]:
        if not self.blocks_file.is_file():
            return []
        *lines, _unfinished = self.blocks_file.read_bytes().split(b"\n")
        return [Measurement.model_validate_json(line) for line in lines]


def migrated(values: Any) -> Any:
    """Stored settings that name no range were written when each image was scaled by itself."""
    data = values.get("data") if isinstance(values, dict) else None
    if not isinstance(data, dict) or "range" in data:
        return values
    kept = {"side_files": "keep"} if data.get("type") == "folder" else {}
    return values | {"data": data | {"range": "per_image"} | kept}


def settings_yaml(settings: Settings) -> str:
    return yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
