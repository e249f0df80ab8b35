"""Search with Optuna: check the ranges, draw trials, and tell the study how they went."""

import math
import random
from typing import Any

from cnn_lab.report.ranking import REPEATS
from cnn_lab.runs.folder import migrated
from cnn_lab.runs.sweep import Search, SweepFolder, Swept, Template
from cnn_lab.settings.compose import Composer
from cnn_lab.settings.hydra_adapter import Axis
from cnn_lab.settings.overrides import GROUPS, Overrides, apply
from cnn_lab.settings.validation import validate
from cnn_lab.sweeps.grid import Planned, combinations, plan_jobs, words
from cnn_lab.sweeps.launch import Launcher
from cnn_lab.sweeps.study import STUDY, open_storage, open_trial, optuna
from cnn_lab.system.console import console
from cnn_lab.system.errors import UserError


def plan_search(
    composer: Composer, fixed: Overrides, axes: dict[str, Axis]
) -> tuple[Search, list[Planned]]:
    """The search, and jobs to check: each choice of groups with each other value or end in turn."""
    if not axes:
        raise UserError(
            "search.trials needs values to search: 'optimizer.lr=tag(log,interval(1e-5,1e-1))'."
        )
    for key, axis in axes.items():
        if key in REPEATS:
            raise UserError(
                f"A search would pick the luckiest {key}. Sweep it on the best setting instead."
            )
        if (
            axis.continuous
            and not (0 if axis.log else float("-inf")) < axis.values[0] < axis.values[1]
        ):
            raise UserError(f"{key}: an interval goes from low to high, and above zero with `log`.")
    groups = combinations({key: axis for key, axis in axes.items() if key in GROUPS})
    first = {key: axis.values[0] for key, axis in axes.items() if key not in GROUPS}
    changes: list[Swept] = [{}]
    changes += [{key: value} for key in first for value in axes[key].values[1:]]
    # Between its ends, an interval gives fractions, which a whole-number key must refuse now.
    changes += [
        {key: low + (high - low) / math.pi}
        for key, axis in axes.items()
        if axis.continuous
        for low, high in [axis.values]
        if isinstance(low, float)
    ]
    jobs = plan_jobs(composer, fixed, [g | first | change for g in groups for change in changes])
    if any(settings.data.folds for _, settings in jobs):
        raise UserError("A search scores each trial on one split. Set data.folds=null.")
    templates = []
    for group in groups:
        swept, settings = next(job for job in jobs if group.items() <= job[0].items())
        keys = [key for key in first if key in swept]
        values = settings.model_dump(mode="json", exclude={"search"})
        templates.append(Template(labels=group, values=values, keys=keys))
    return Search(
        settings=settings.search, seed=settings.seed, axes=axes, templates=templates
    ), jobs


def run_search(sweep: SweepFolder, search: Search, launcher: Launcher, trust_code: bool) -> None:
    """Finish the trials that are open, then draw more until there are enough."""
    assert search.settings.trials
    storage = open_storage(sweep)
    study = optuna.create_study(
        study_name=STUDY, storage=storage, direction="maximize", load_if_exists=True
    )
    launcher.launch(sweep, sweep.waiting())
    while True:
        trials = study.get_trials(deepcopy=False)
        numbers = [trial.number for trial in trials if not trial.state.is_finished()]
        numbers = numbers or list(range(len(trials), search.settings.trials)[: launcher.width])
        if not numbers:
            return
        new = [number for number in numbers if not sweep.job(number).config_file.is_file()]
        ready = [number for number in new if _prepare(sweep, search, storage, number)]
        for number in ready:
            sweep.job(number).read_settings(trust_code)  # a stored search may name code too
        launcher.launch(sweep, ready)
        if not all([_tell(study, sweep, number) for number in numbers]):  # noqa: C419 - tell all
            return


def _prepare(sweep: SweepFolder, search: Search, storage: Any, number: int) -> bool:
    """Draw the trial and store its config. False if its values are refused."""
    # A sampler seeded by the trial's number draws the same after a resume.
    trial = open_trial(storage, number, random.Random(f"{search.seed} {number}").getrandbits(32))
    swept: Swept = {k: _draw(trial, k, axis) for k, axis in search.axes.items() if k in GROUPS}
    template = next(template for template in search.templates if template.labels == swept)
    swept |= {key: _draw(trial, key, search.axes[key]) for key in template.keys}
    plan = sweep.read_plan()
    plan.jobs[number : number + 1] = [swept]
    sweep.write_plan(plan)
    try:
        settings = validate(apply(migrated(template.values), swept))
    except UserError as error:
        console.print(f"[{number}] {' '.join(words(swept))} is refused: {error}", style="red")
        return False
    # Images added since an earlier trial must not give this one another validation set.
    earlier = (run for run in map(sweep.job, range(number)) if run.split_file.is_file())
    alike = (r for r in earlier if r.read_settings(True).data.selection == settings.data.selection)
    sweep.job(number).create(settings, next((run.read_split() or [] for run in alike), []))
    return True


def _draw(trial: Any, key: str, axis: Axis) -> Any:
    if not axis.continuous:
        names = [str(value) for value in axis.values]  # Optuna stores only simple choices
        return axis.values[names.index(trial.suggest_categorical(key, names))]
    suggest = trial.suggest_int if isinstance(axis.values[0], int) else trial.suggest_float
    return suggest(key, *axis.values, log=axis.log)


def _tell(study: Any, sweep: SweepFolder, number: int) -> bool:
    """Give the study a trial's outcome; False if it has none yet."""
    run = sweep.job(number)
    result = run.result if run.started else None
    if run.config_file.is_file() and (not result or result.status in ("running", "interrupted")):
        return False
    if result and result.status == "pruned":
        study.tell(number, state=optuna.trial.TrialState.PRUNED)
    elif result and result.status == "finished" and result.val:
        study.tell(number, result.val[result.metric])
    else:
        study.tell(number, 0.0)  # the sampler ignores failed trials, and would return to them
    return True
