"""Search with Optuna: check the ranges, draw trials, and tell the study how they went."""

import math
import random
from typing import Any

from cnn_lab.report.ranking import REPEATS
from cnn_lab.runs.folder import RunFolder, migrated
from cnn_lab.runs.sweep import Search, SweepFolder, Swept, Template
from cnn_lab.settings import Settings
from cnn_lab.settings.compose import Composer
from cnn_lab.settings.hydra_adapter import Axis
from cnn_lab.settings.overrides import GROUPS, Overrides, apply
from cnn_lab.settings.validation import validate
from cnn_lab.sweeps.grid import Planned, combinations, plan_jobs, words
from cnn_lab.sweeps.launch import Launcher
from cnn_lab.sweeps.pruning import best_by_epoch
from cnn_lab.system.console import console
from cnn_lab.system.errors import UserError, import_extra

optuna = import_extra("optuna", "search")
RANDOM_TRIALS = 6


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
    """Finish the trials that are stored, then draw more until there are enough."""
    assert search.settings.trials
    study = _new_study(sweep)
    trials = [_ask(study, search, swept) for swept in sweep.read_plan().jobs]
    while True:
        plan = sweep.read_plan()
        for trial in trials:
            if not sweep.job(trial.number).config_file.is_file():
                _store(sweep, search, trial.number, plan.jobs[trial.number])
        ready = [trial.number for trial in trials if sweep.is_waiting(trial.number)]
        for number in ready:
            sweep.job(number).read_settings(trust_code)  # a stored search may name code too
        launcher.launch(sweep, ready)
        ended = [_tell(study, sweep.job(trial.number), trial) for trial in trials]
        if not all(ended) or not (left := max(0, search.settings.trials - len(plan.jobs))):
            return
        trials = []
        for _ in range(min(left, launcher.width)):
            # A sampler seeded by the trial's number draws the same after a resume.
            seed = random.Random(f"{search.seed} {len(plan.jobs)}").getrandbits(32)
            study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
            trials.append(study.ask())
            plan.jobs.append(_draw_all(trials[-1], search))
        sweep.write_plan(plan)


def _new_study(sweep: SweepFolder) -> Any:
    """The jobs are the record. Optuna's journal is written afresh from them, and never read."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    for file in sweep.path.glob(f"{sweep.study_file.name}*"):  # with any lock that a kill left
        file.unlink()
    journal, path = optuna.storages.journal, str(sweep.study_file)
    backend = journal.JournalFileBackend(path, journal.JournalFileOpenLock(path))
    storage = optuna.storages.JournalStorage(backend)
    return optuna.create_study(study_name="cnn-lab", storage=storage, direction="maximize")


def _ask(study: Any, search: Search, swept: Swept) -> Any:
    """A trial with values that were drawn before."""
    study.enqueue_trial({k: v if search.axes[k].continuous else str(v) for k, v in swept.items()})
    _draw_all(trial := study.ask(), search)
    return trial


def _store(sweep: SweepFolder, search: Search, number: int, swept: Swept) -> None:
    """Write the trial's config, unless its values are refused."""
    try:
        settings = validate(apply(migrated(_template(search, swept).values), swept))
    except UserError as error:
        console.print(f"[{number}] {' '.join(words(swept))} is refused: {error}", style="red")
        return
    # Images added since an earlier trial must not give this one another validation set.
    earlier = (run for run in map(sweep.job, range(number)) if run.split_file.is_file())
    alike = (run for run in earlier if _split_key(run.read_settings(True)) == _split_key(settings))
    sweep.job(number).create(settings, next((run.read_split() or [] for run in alike), []))


def _split_key(settings: Settings) -> object:
    return settings.data.selection, settings.earlier_runs


def _template(search: Search, swept: Swept) -> Template:
    return next(each for each in search.templates if each.labels.items() <= swept.items())


def _draw_all(trial: Any, search: Search) -> Swept:
    swept: Swept = {k: _draw(trial, k, axis) for k, axis in search.axes.items() if k in GROUPS}
    keys = _template(search, swept).keys
    return swept | {key: _draw(trial, key, search.axes[key]) for key in keys}


def _draw(trial: Any, key: str, axis: Axis) -> Any:
    if not axis.continuous:
        names = [str(value) for value in axis.values]  # Optuna stores only simple choices
        return axis.values[names.index(trial.suggest_categorical(key, names))]
    suggest = trial.suggest_int if isinstance(axis.values[0], int) else trial.suggest_float
    return suggest(key, *axis.values, log=axis.log)


def _tell(study: Any, run: RunFolder, trial: Any) -> bool:
    """Give the study a trial's outcome; False if it has none yet."""
    result = run.result if run.started else None
    if run.config_file.is_file() and (not result or result.status in ("running", "interrupted")):
        return False
    if result and result.status == "pruned":
        trial.report(best_by_epoch(run).get(result.epochs, 0.0), result.epochs)
        study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    elif result and result.status == "finished" and (scores := result.val_to_rank):
        study.tell(trial, scores[result.metric])
    else:
        study.tell(trial, 0.0)  # the sampler ignores failed trials, and would return to them
    return True
