"""The sweep folder's format: `sweep.json`, and a numbered run folder for each job."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.result import FORMAT
from cnn_lab.settings.hydra_adapter import Axis
from cnn_lab.settings.training import SearchSettings
from cnn_lab.system.errors import DamagedFile, UserError
from cnn_lab.system.storage import user_path, write_text

Swept = dict[str, Any]
"""A job's values of the swept keys."""


class Template(BaseModel):
    """The composed config for one choice of the swept groups, checked before the first trial."""

    labels: Swept
    values: dict[str, Any]
    keys: list[str]
    """The searched keys that this choice has."""


class Search(BaseModel):
    settings: SearchSettings
    seed: int
    axes: dict[str, Axis]
    templates: list[Template]


class SweepPlan(BaseModel):
    format: int = FORMAT
    jobs: list[Swept]
    """A search adds its trials as it draws them."""
    launcher: dict[str, Any]
    search: Search | None = None


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)
        self.plan_file = self.path / "sweep.json"
        self.study_file = self.path / "study.log"
        self.leaderboard_file = self.path / "leaderboard.csv"
        self.report_file = self.path / "report.html"

    @property
    def exists(self) -> bool:
        return self.plan_file.is_file()

    def job(self, number: int) -> RunFolder:
        return RunFolder(self.path / str(number))

    def waiting(self) -> list[int]:
        return list(filter(self.is_waiting, range(len(self.read_plan().jobs))))

    def is_waiting(self, number: int) -> bool:
        """Whether the job is still to be started or continued."""
        if not (run := self.job(number)).started:
            return run.config_file.is_file()
        result = run.result
        # A failure is tried again, unless it was the health verdict that ended the job.
        accident = result.status == "failed" and result.health.verdict != "broken"
        return accident or result.status in ("running", "interrupted")

    def read_plan(self) -> SweepPlan:
        try:
            plan = SweepPlan.model_validate(json.loads(self.plan_file.read_bytes()))
        except ValueError as error:
            raise DamagedFile(
                f"{self.plan_file} is damaged. Restore it from a backup. Without it, `resume` "
                "still finishes each job's folder, and `report` compares them.",
                self.plan_file,
            ) from error
        if plan.format > FORMAT:
            raise UserError(f"{self.path} is in format {plan.format}. Upgrade cnn-lab.")
        return plan

    def write_plan(self, plan: SweepPlan) -> None:
        write_text(self.plan_file, json.dumps(plan.model_dump(), indent=1, default=str))

    def jobs(self) -> list[tuple[RunFolder, Swept]]:
        return [(self.job(number), swept) for number, swept in enumerate(self.read_plan().jobs)]
