"""Typed settings: the one form in which the rest of the package sees a configuration."""

from pathlib import Path
from typing import Any

from pydantic import Field, model_validator

from cnn_lab.settings.augment import AugmentSettings
from cnn_lab.settings.base import Index, Section
from cnn_lab.settings.data import AnyData
from cnn_lab.settings.model import ModelSettings
from cnn_lab.settings.training import (
    DEFAULT_EPOCHS,
    AnyLoss,
    AnyOptimizer,
    AnySchedule,
    HealthSettings,
    SearchSettings,
    TrainerSettings,
)


class Settings(Section):
    seed: Index = 0
    """Decides the starting weights, the order of the data, augmentation and dropout."""
    data: AnyData
    model: ModelSettings
    loss: AnyLoss
    optimizer: AnyOptimizer
    schedule: AnySchedule
    augment: AugmentSettings = Field(default_factory=AugmentSettings)
    trainer: TrainerSettings = Field(default_factory=TrainerSettings)
    health: HealthSettings = Field(default_factory=HealthSettings)
    search: SearchSettings = Field(default_factory=SearchSettings)
    loggers: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Further Lightning loggers by name, each a `_target_` and its arguments."""

    @property
    def earlier_runs(self) -> tuple[Path, ...]:
        """The runs whose training images must stay out of validation."""
        return tuple(run for run in (self.data.split_from, self.model.init_from) if run)

    @model_validator(mode="before")
    @classmethod
    def _default_length(cls, given: Any) -> Any:
        trainer = given.get("trainer") or {}
        if isinstance(trainer, dict) and all(
            trainer.get(limit) is None for limit in ("max_epochs", "max_steps")
        ):
            optimizer = given.get("optimizer")
            solves = isinstance(optimizer, dict) and optimizer.get("type") == "lbfgs"
            return {**given, "trainer": {**trainer, "max_epochs": 1 if solves else DEFAULT_EPOCHS}}
        return given
