"""Turn swept keys into distinct jobs with valid settings."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cnn_lab.runs.sweep import Swept
from cnn_lab.settings import Settings
from cnn_lab.settings.compose import Composer
from cnn_lab.settings.hydra_adapter import MAX_JOBS, Axis
from cnn_lab.settings.overrides import Overrides
from cnn_lab.system.errors import UnknownKeyError, UserError

Planned = tuple[Swept, Settings]


def words(swept: Swept) -> list[str]:
    return [f"{key}={'null' if value is None else value}" for key, value in swept.items()]


@contextmanager
def blaming(swept: Swept) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        where = f"In the job with {' '.join(words(swept))}: " * bool(swept)
        raise UserError(f"{where}{error}") from error


def combinations(axes: dict[str, Axis]) -> list[Swept]:
    if (count := math.prod(len(axis.values) for axis in axes.values())) > MAX_JOBS:
        raise UserError(f"That is over {MAX_JOBS:,} jobs. Sample them with search.trials=N.")
    if count == 0:
        raise UserError("A swept key has no values. Check the ends of its range.")
    values = itertools.product(*(axis.values for axis in axes.values()))
    return [dict(zip(axes, combination, strict=True)) for combination in values]


def plan_jobs(composer: Composer, fixed: Overrides, jobs: Sequence[Swept]) -> list[Planned]:
    """A key on the command line applies to the jobs that have it, and is refused if none has."""
    planned: dict[str, Planned] = {}
    misses: Counter[str] = Counter()
    for swept in jobs:
        overrides = fixed | swept
        with blaming(swept):
            while True:
                try:
                    settings = composer.settings(overrides)
                    break
                except UnknownKeyError as error:
                    keys = [key for key in overrides if f"{key}.".startswith(f"{error.key}.")]
                    misses.update(keys)
                    if not keys or misses[keys[0]] == len(jobs):
                        raise
                    overrides = {k: v for k, v in overrides.items() if k not in keys}
        applied = {key: value for key, value in swept.items() if key in overrides}
        planned.setdefault(repr(settings), (applied, settings))
    return list(planned.values())
