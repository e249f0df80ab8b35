"""The run folder's format. Reading one executes nothing from it."""

import csv
import functools
import io
import json
import os
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml
from pydantic import BaseModel, Field, ValidationError

from cnn_lab.console import command, shown
from cnn_lab.errors import UserError
from cnn_lab.settings import Settings
from cnn_lab.settings.validation import imported_code, validate
from cnn_lab.storage import from_cell, user_path, write_csv, write_text

FORMAT = 1

SplitName = Literal["train", "val", "test"]
SCORED: tuple[SplitName, ...] = ("val", "test")
Status = Literal["running", "finished", "interrupted", "diverged", "pruned", "failed"]
Verdict = Literal["healthy", "warning", "broken"]
Scores = dict[str, float | None]
"""`loss`, and `accuracy` or `map` and `f1`, in percent. None stands for a non-finite value."""

LABEL_SEPARATOR = "|"


class SplitRow(NamedTuple):
    path: str
    labels: tuple[str, ...]
    split: SplitName


class Skipped(BaseModel):
    path: str
    reason: str


class Finding(BaseModel):
    kind: Literal[
        "dead_units",
        "vanishing_weights",
        "vanishing_gradients",
        "diverged",
        "not_learning",
        "overfitting",
    ]
    block: str | None
    evidence: str
    fix: str
    """Overrides to try, as typed on the command line."""
    serious: bool

    @property
    def sentence(self) -> str:
        where = f" in {self.block}" if self.block else ""
        return f"{self.kind}{where}: {self.evidence} Try: {self.fix}"


class Health(BaseModel):
    verdict: Verdict = "healthy"
    findings: list[Finding] = Field(default_factory=list)


class Environment(BaseModel):
    versions: dict[str, str]
    hardware: str
    threads: int
    precision: Literal["fp32", "bf16"]


class Resume(BaseModel):
    step: int
    overrides: list[str]


class Result(BaseModel):
    format: int = FORMAT
    status: Status = "running"
    reason: str | None = None
    """Why the run ended before its limit."""
    steps: int = 0
    epochs: int = 0
    best_epoch: int | None = None
    metric: Literal["accuracy", "map"] = "accuracy"
    classes: list[str] = Field(default_factory=list)
    counts: dict[SplitName, int] = Field(default_factory=dict)
    skipped: list[Skipped] = Field(default_factory=list)
    val: Scores | None = None
    test: Scores | None = None
    seconds: float = 0.0
    images_per_second: float = 0.0
    health: Health = Field(default_factory=Health)
    environment: Environment | None = None
    resumes: list[Resume] = Field(default_factory=list)


class Distribution(BaseModel):
    rms: float | None
    """None where some value is not finite."""
    percentiles: list[float]
    """The 0th, 7th, 16th, 31st, 50th, 69th, 84th, 93rd and 100th of the finite values."""


class BlockMeasurement(BaseModel):
    sparsity: float
    """The share of outputs that are zero."""
    dead: float | None = None
    """After a ReLU, the share of units or channels that were zero for every probe image."""
    activations: Distribution
    weights: Distribution | None = None
    biases: Distribution | None = None
    gradients: Distribution | None = None


class Measurement(BaseModel):
    """One line of `blocks.jsonl`."""

    step: int
    blocks: dict[str, BlockMeasurement]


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
        self.report_file = self.path / "report.html"

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"RunFolder({str(self.path)!r})"

    def command(self, verb: str, settings: Settings | None = None) -> str:
        """A command on this folder, with the flag that its `settings` need."""
        trust = ["--trust-code"] if settings and imported_code(settings) else []
        return command("cnn-lab", verb, self.path, *trust)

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
            settings = validate(yaml.safe_load(self.config_file.read_bytes()))
        except (yaml.YAMLError, UserError) as error:
            raise UserError(f"{self.config_file} cannot be read: {error}") from error
        if (code := imported_code(settings)) and not trust_code:
            raise UserError(
                f"{self.path} names Python code to run: {', '.join(code)}. "
                "If you trust it, add --trust-code (in Python, trust_code=True)."
            )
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
        if not self.split_file.is_file():
            return None
        return [
            SplitRow(from_cell(row["path"]), _split_labels(from_cell(row["label"])), row["split"])
            for row in _read_csv(self.split_file)
        ]

    def write_split(self, rows: list[SplitRow]) -> None:
        if rows:
            cells = ((row.path, _join_labels(row.labels), row.split) for row in rows)
            write_csv(self.split_file, [("path", "label", "split"), *cells])

    def read_metrics(self) -> list[dict[str, float]]:
        """The rows of `metrics.csv`, without their empty cells."""
        if not self.metrics_file.is_file():
            return []
        rows = _read_csv(self.metrics_file)
        return [{key: float(cell) for key, cell in row.items() if cell} for row in rows]

    def read_measurements(self) -> list[Measurement]:
        if not self.blocks_file.is_file():
            return []
        *lines, _unfinished = self.blocks_file.read_bytes().split(b"\n")
        return [Measurement.model_validate_json(line) for line in lines]


def settings_yaml(settings: Settings) -> str:
    return yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _read_csv(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        return list(csv.DictReader(file))


@functools.lru_cache(maxsize=10_000)
def _join_labels(labels: tuple[str, ...]) -> str:
    # CSV within the cell, so that a class name may hold the separator.
    cell = io.StringIO()
    csv.writer(cell, delimiter=LABEL_SEPARATOR).writerow(labels)
    return cell.getvalue().removesuffix("\r\n")


@functools.lru_cache(maxsize=10_000)
def _split_labels(cell: str) -> tuple[str, ...]:
    return tuple(next(csv.reader([cell], delimiter=LABEL_SEPARATOR), []))
