"""Search with Optuna. Trial n is job n, and the study lives in the sweep folder."""

import math
from collections.abc import Callable
from typing import Any

from cnn_lab.console import console
from cnn_lab.errors import UserError, import_extra
from cnn_lab.report.ranking import REPEATS
from cnn_lab.settings.compose import Composer
from cnn_lab.settings.overrides import GROUPS, Axis, Overrides, apply
from cnn_lab.settings.validation import validate
from cnn_lab.sweeps.folder import Labels, Search, SweepFolder, Template
from cnn_lab.sweeps.grid import Planned, combinations, plan_jobs, words
from cnn_lab.sweeps.launch import Launcher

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
    changes: list[Labels] = [{}]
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
        labels, settings = next(job for job in jobs if group.items() <= job[0].items())
        keys = [key for key in first if key in labels]
        values = settings.model_dump(mode="json", exclude={"search"})
        templates.append(Template(labels=group, values=values, keys=keys))
    return Search(
        settings=settings.search, seed=settings.seed, axes=axes, templates=templates
    ), jobs


def _open(sweep: SweepFolder, seed: int = 0) -> Any:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    journal, path = optuna.storages.journal, str(sweep.study_file)
    backend = journal.JournalFileBackend(path, journal.JournalFileOpenLock(path, grace_period=5))
    return optuna.create_study(
        storage=optuna.storages.JournalStorage(backend),
        study_name="cnn-lab",
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=RANDOM_TRIALS),
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=2, reduction_factor=2),
        load_if_exists=True,
    )


def pruner_for(sweep: SweepFolder, number: int) -> Callable[[int, float], bool]:
    study = _open(sweep)
    stored = study.trials[number]
    trial = optuna.Trial(study, stored._trial_id)

    def is_hopeless(epoch: int, best: float) -> bool:
        if epoch not in stored.intermediate_values:  # a resumed trial may repeat an epoch
            trial.report(best, epoch)
        return trial.should_prune()

    return is_hopeless


def run_search(sweep: SweepFolder, search: Search, launcher: Launcher, trust_code: bool) -> None:
    """Finish the trials that are open, then draw more until there are enough."""
    assert search.settings.trials
    while True:
        trials = _open(sweep).trials
        numbers = [trial.number for trial in trials if not trial.state.is_finished()]
        if not numbers:
            numbers = list(range(len(trials), search.settings.trials)[: launcher.width])
            if not numbers:
                return
        ready = [number for number in numbers if _prepare(sweep, search, number)]
        for number in ready:
            sweep.job(number).read_settings(trust_code)
        launcher.launch(sweep, [number for number in sweep.waiting() if number in ready])
        if not all([_tell(sweep, number) for number in numbers]):  # noqa: C419 - tell them all
            return


def _prepare(sweep: SweepFolder, search: Search, number: int) -> bool:
    """Draw the trial and store its config, unless that was done before a kill."""
    run = sweep.job(number)
    if run.config_file.is_file():
        return True
    # A sampler seeded by the trial's number draws the same after a resume.
    study = _open(sweep, search.seed + number)
    trial = (
        optuna.Trial(study, study.trials[number]._trial_id)
        if study.trials[number:]
        else study.ask()
    )
    labels: Labels = {k: _draw(trial, k, axis) for k, axis in search.axes.items() if k in GROUPS}
    template = next(template for template in search.templates if template.labels == labels)
    labels |= {key: _draw(trial, key, search.axes[key]) for key in template.keys}
    plan = sweep.read_plan()
    plan.jobs[number : number + 1] = [labels]
    sweep.write_plan(plan)
    try:
        settings = validate(apply(template.values, labels))
    except UserError as error:
        console.print(f"[{number}] {' '.join(words(labels))} is refused: {error}", style="red")
        return False
    run.create(settings, [])
    return True


def _draw(trial: Any, key: str, axis: Axis) -> Any:
    if not axis.continuous:
        names = [str(value) for value in axis.values]  # Optuna stores only simple choices
        return axis.values[names.index(trial.suggest_categorical(key, names))]
    suggest = trial.suggest_int if isinstance(axis.values[0], int) else trial.suggest_float
    return suggest(key, *axis.values, log=axis.log)


def _tell(sweep: SweepFolder, number: int) -> bool:
    """Give the study a trial's outcome; False if it has none yet."""
    study, run, states = _open(sweep), sweep.job(number), optuna.trial.TrialState
    result = run.result if run.started else None
    if run.config_file.is_file() and (not result or result.status in ("running", "interrupted")):
        return False
    if result and result.status == "pruned":
        study.tell(number, state=states.PRUNED)
    elif result and result.status == "finished" and result.val:
        study.tell(number, result.val[result.metric])
    else:
        study.tell(number, 0.0)  # the sampler ignores failed trials, and would return to them
    return True
