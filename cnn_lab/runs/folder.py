"""A run's folder: where each file lies, and how it is read and written."""

import csv
import html
import json
import os
import re
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from cnn_lab.runs.measurements import Measurement
from cnn_lab.runs.result import FORMAT, Result
from cnn_lab.runs.split import SplitRow, parse_split, write_split
from cnn_lab.settings import Settings
from cnn_lab.settings.validation import imported_code, validate
from cnn_lab.system.errors import DamagedFile, UserError
from cnn_lab.system.storage import user_path, write_text
from cnn_lab.system.text import command, shown

LOCK = ".lock"
_BEFORE_SETTINGS = re.compile(
    r"\.lock|\d+|\d+/config\.yaml|(\d+/)?(split\.csv|\..*\.partial)", re.ASCII
)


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

    def command(
        self, verb: str, settings: Settings | None = None, *overrides: str, anywhere: bool = False
    ) -> str:
        """A command on this folder, with what its `settings` need: a flag, or Python's data.

        They default to the stored ones. With `anywhere`, it does not depend on the working folder.
        """
        with suppress(UserError):
            settings = settings or self.read_settings(trust_code=True)
        path = str(self.path) if anywhere else shown(self.path)
        trusting = bool(settings and imported_code(settings))
        if settings and settings.data.type == "arrays":
            words = ", ".join(map(repr, [path, *overrides]))
            return f"cnn_lab.{verb}({words}, data=data{', trust_code=True' * trusting})"
        return command("cnn-lab", verb, path, *["--trust-code"] * trusting, *overrides)

    @property
    def started(self) -> bool:
        """False for a sweep's job that has only its config."""
        return self.result_file.is_file() or self.has_checkpoint

    @property
    def has_checkpoint(self) -> bool:
        return self.last_checkpoint.exists() or self.best_checkpoint.exists()

    @property
    def is_false_start(self) -> bool:
        """Whether a run or a sweep was stopped here before its settings were stored."""
        names = (entry.relative_to(self.path).as_posix() for entry in self.path.rglob("*"))
        return (self.path / LOCK).exists() and all(map(_BEFORE_SETTINGS.fullmatch, names))

    def damaged(self, file: Path) -> DamagedFile:
        problem = "damaged" if file.exists() else "missing"
        remedy = f"Repair it with: {command('cnn-lab', 'resume', self.path)}"
        if self.best_checkpoint.exists() and not self.last_checkpoint.exists():
            remedy = "Restore it from a backup."
        return DamagedFile(f"{file} is {problem}. {remedy}", file)

    def create(self, settings: Settings, split: list[SplitRow]) -> None:
        self.path.mkdir(exist_ok=True)
        self.write_split(split)
        self.write_settings(settings)

    def read_settings(self, trust_code: bool = False) -> Settings:
        """Pass `trust_code` where the settings are only shown, or the user has allowed it."""
        if not (self.config_file.is_file() or self.started):
            raise self._not_a_run()
        if self.started:
            _ = self.result  # a newer format is the better message than its unknown keys
        values = self._stored_values()
        try:
            settings = validate(migrated(values))
        except UserError as error:
            raise UserError(f"{self.config_file} cannot be read: {error}") from error
        if (code := imported_code(settings)) and not trust_code:
            raise UserError(
                f"{self.path} names Python code to run: {', '.join(code)}. "
                "If you trust it, add --trust-code (in Python, trust_code=True)."
            )
        return settings

    def _stored_values(self) -> dict[str, Any]:
        try:
            values = yaml.safe_load(self.config_file.read_bytes())
            # One of these two comes last. Without it, defaults would stand in for what is lost.
            whole = isinstance(values["loggers"], dict) and values["search"]["prune"] in (0, 1)
        except (FileNotFoundError, KeyError, TypeError, yaml.YAMLError) as error:
            raise self.damaged(self.config_file) from error
        if not whole:
            raise self.damaged(self.config_file)
        return values

    def settings_to_repeat(self, trust_code: bool) -> Settings:
        settings = self.read_settings(trust_code)
        if self.started and not self.result.range_given:
            data = settings.data.model_copy(update={"range": None})
            return settings.model_copy(update={"data": data})
        return settings

    def _not_a_run(self) -> UserError:
        if self.is_false_start:
            return UserError(
                f"{shown(self.path)} has no config.yaml or sweep.json: its command was stopped "
                "before anything was trained. Run that command again."
            )
        above = (folder / "config.yaml" for folder in self.path.parents[:2])
        below = (sorted(self.path.glob(f"{'*/' * depth}config.yaml")) for depth in (1, 2))
        near = next((each.parent for each in chain(above, *below) if each.is_file()), None)
        problem = "is not a run folder" if self.path.exists() else "does not exist"
        if self.path.is_dir():
            is_lost_sweep = near == self.path / "0" and not (self.path / "sweep.json").exists()
            problem += f": it has no config.yaml{' or sweep.json' * is_lost_sweep}"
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
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise self.damaged(self.result_file) from error

    def write_result(self, result: Result) -> None:
        write_text(self.result_file, result_json(result))

    def read_split(self) -> list[SplitRow] | None:
        """None where the run's images are not files."""
        listed = self._listed_images()
        if not self.split_file.is_file() and not listed:
            return None
        try:
            rows = parse_split(content := self.split_file.read_bytes())
        except (FileNotFoundError, ValueError, KeyError, AttributeError, csv.Error) as error:
            raise self.damaged(self.split_file) from error
        if b"\0" in content or not content.endswith(b"\n") or len(rows) < listed:
            raise self.damaged(self.split_file)
        return rows

    def _listed_images(self) -> int:
        """How many rows `split.csv` must have, as far as the other records tell."""
        if not self.started or (result := self.result).fingerprint:
            return 0
        data = self._stored_values().get("data", {})
        if data.get("type") == "cifar10":  # it had no fingerprint in 0.1.0
            return 0
        counts = result.counts
        # Out of fold, the training images are counted a second time under `val`.
        twice = data.get("cross_validation") and counts.get("val") == counts.get("train")
        return sum(count for split, count in counts.items() if not (twice and split == "val"))

    def write_split(self, rows: list[SplitRow]) -> None:
        if rows:
            write_split(self.split_file, rows)

    def read_metrics(self) -> list[dict[str, float]]:
        """The rows of `metrics.csv`, without their empty cells."""
        try:
            rows = csv.DictReader(self.read_log(self.metrics_file).decode("utf-8-sig").splitlines())
            return [{key: float(cell) for key, cell in row.items() if cell} for row in rows]
        except (ValueError, TypeError, csv.Error) as error:
            raise self.damaged(self.metrics_file) from error

    def read_measurements(self) -> list[Measurement]:
        lines = self.read_log(self.blocks_file).splitlines()
        try:
            return [Measurement.model_validate_json(line) for line in lines]
        except ValueError as error:
            raise self.damaged(self.blocks_file) from error

    def read_log(self, file: Path) -> bytes:
        """Its whole lines. After the last checkpoint, a power cut may leave zeros or a stub."""
        result = self.result if self.started else Result()
        content = file.read_bytes() if file.is_file() else b""
        readable = content.partition(b"\0")[0]
        lines = readable[: readable.rfind(b"\n") + 1]
        least = result.log_sizes.get(file.name, len(content) if result.status == "finished" else 0)
        if len(lines) < least:
            raise self.damaged(file)
        return lines

    def find_damage(self) -> DamagedFile | None:
        """The first of the run's records that cannot be read."""
        if not (self.config_file.is_file() or self.started):
            return None
        try:
            self.read_settings(trust_code=True)
            self.read_split()
            self.read_metrics()
            self.read_measurements()
        except DamagedFile as damage:
            return damage
        return None


def migrated(values: dict[str, Any]) -> dict[str, Any]:
    """Stored settings that name no range were written when each image was scaled by itself."""
    data = values.get("data")
    if not isinstance(data, dict) or "range" in data:
        return values
    kept = {"side_files": "keep"} if data.get("type") == "folder" else {}
    return values | {"data": data | {"range": "per_image"} | kept}


def settings_yaml(settings: Settings) -> str:
    values = settings.model_dump(mode="json")
    values["search"] = values.pop("search")  # a known last key shows that the file is whole
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def result_json(result: Result) -> str:
    return json.dumps(result.model_dump(), indent=1)
