"""`result.json`: how a run went."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field

from cnn_lab.runs.split import SplitName

if TYPE_CHECKING:
    from cnn_lab.task import Task

FORMAT = 1

Status = Literal["running", "finished", "interrupted", "diverged", "pruned", "failed"]
Verdict = Literal["healthy", "warning", "broken"]
Scores = dict[str, Any]
"""`loss`, which is None if it is not finite, and the task's metrics in percent.

Final scores add `margin`, `baseline`, `classes`, `chose_epoch` and maybe `without_leaks`.
"""
STRAY_COPY = "another group has a copy"
DROPPED_LEAK = "its group or a copy is scored (data.drop_leaks)"
TRAINED_ON = "an earlier run trained on it"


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
        "weak_features",
        "class_ignored",
        "leak",
        "flat_input",
        "harmful_augmentation",
        "rate_too_high",
    ]
    block: str | None
    evidence: str
    fix: str
    """Overrides to try, as typed on the command line."""
    serious: bool
    command: str = ""
    """The whole command that tries them."""

    @property
    def sentence(self) -> str:
        where = f" in {self.block}" if self.block else ""
        return f"{self.kind}{where}: {self.evidence} Try: {self.command or self.fix}"


class Health(BaseModel):
    verdict: Verdict = "healthy"
    findings: list[Finding] = Field(default_factory=list)

    @classmethod
    def of(cls, findings: list[Finding]) -> "Health":
        serious = any(finding.serious for finding in findings)
        return cls(
            verdict="broken" if serious else "warning" if findings else "healthy", findings=findings
        )


class Environment(BaseModel):
    versions: dict[str, str]
    hardware: str
    threads: int
    precision: Literal["fp32", "bf16"]


class Resume(BaseModel):
    step: int
    overrides: list[str]


class CrossValidation(BaseModel):
    out_of_fold: bool
    """Whether `val` is the score of the training images, each by a head that never saw it."""
    scores: list[float]
    """The metric on each fold."""
    weight_decay: float
    """The final head's."""
    suspects: dict[str, int]
    """The rows of `audit.csv`, by problem."""


class Calibration(BaseModel):
    """Fitted on the validation images, once the run has ended."""

    temperature: float = Field(gt=0)
    """Divides the logits."""
    thresholds: list[float] | None = None
    """For multi-label data, the logit above which each label is given."""
    answered: dict[int, float] = Field(default_factory=dict)
    """By a precision in percent, the percentage of images that are sure enough to reach it."""


class Result(BaseModel):
    format: int = FORMAT
    status: Status = "running"
    reason: str | None = None
    """Why the run ended before its limit."""
    steps: int = 0
    epochs: int = 0
    best_epoch: int | None = None
    metric: str = "accuracy"
    multi_label: bool = Field(default_factory=lambda stored: stored["metric"] == "map")
    classes: list[str] = Field(default_factory=list)
    counts: dict[SplitName, int] = Field(default_factory=dict)
    fingerprint: str | None = None
    """Names the content of data that is not files, and so has no `split.csv`."""
    held_out: list[int] | None = None
    """The validation rows of such data, where another run or corrections have shaped them."""
    range_given: bool = False
    """Whether the user set `data.range`. If not, a new run with these settings measures it anew."""
    skipped: list[Skipped] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    """What the run said about its data when it began."""
    val: Scores | None = None
    test: Scores | None = None
    cached_blocks: int = 0
    """How many frozen first blocks were computed once for each image, in the run's precision."""
    exact_features: bool = False
    """Whether those blocks were kept in fp32, because rounding moved their output too far."""
    cross_validation: CrossValidation | None = None
    calibration: Calibration | None = None
    seconds: float = 0.0
    images_per_second: float = 0.0
    health: Health = Field(default_factory=Health)
    environment: Environment | None = None
    resumes: list[Resume] = Field(default_factory=list)
    log_sizes: dict[str, int] = Field(default_factory=dict)
    """The bytes that each log had when this was written. A shorter one has been damaged."""

    @property
    def out_of_fold(self) -> bool:
        return self.cross_validation is not None and self.cross_validation.out_of_fold

    @property
    def left_out(self) -> frozenset[str]:
        """The images that were skipped to keep the score honest, and not for a fault of theirs."""
        reasons = STRAY_COPY, DROPPED_LEAK, TRAINED_ON
        return frozenset(file.path for file in self.skipped if file.reason in reasons)

    @property
    def val_to_rank(self) -> Scores | None:
        """Without images that leak, which would reward the run that memorises best."""
        return self.val and self.val | self.val.get("without_leaks", {})

    @property
    def task(self) -> "Task":
        from cnn_lab.task import make_task  # ranking runs does not wait for NumPy

        return make_task(self.classes, self.multi_label, self.metric)
