"""Optuna's study, which lives in the sweep folder. Trial n is job n."""

from collections.abc import Callable
from typing import Any

from cnn_lab.runs.sweep import SweepFolder
from cnn_lab.system.errors import import_extra

optuna = import_extra("optuna", "search")
STUDY = "cnn-lab"
RANDOM_TRIALS = 6


def open_storage(sweep: SweepFolder) -> Any:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    journal, path = optuna.storages.journal, str(sweep.study_file)
    backend = journal.JournalFileBackend(path, journal.JournalFileOpenLock(path, grace_period=5))
    return optuna.storages.JournalStorage(backend)


def open_study(storage: Any, seed: int = 0) -> Any:
    return optuna.load_study(
        study_name=STUDY,
        storage=storage,
        sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS),
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=2, reduction_factor=2),
    )


def open_trial(storage: Any, number: int, seed: int = 0) -> Any:
    """The open trial of this number, which is added if it is the next."""
    study = open_study(storage, seed)
    if number == len(study.get_trials(deepcopy=False)):
        return study.ask()
    study_id = storage.get_study_id_from_name(STUDY)
    return optuna.Trial(study, storage.get_trial_id_from_study_id_trial_number(study_id, number))


def pruner_for(sweep: SweepFolder, number: int) -> Callable[[int, float], bool] | None:
    storage = open_storage(sweep)
    stored = open_study(storage).get_trials(deepcopy=False)[number]
    if stored.state.is_finished():  # a second try after an accident
        return None
    trial = open_trial(storage, number)

    def is_hopeless(epoch: int, best: float) -> bool:
        if epoch not in stored.intermediate_values:  # a resumed trial may repeat an epoch
            trial.report(best, epoch)
        return trial.should_prune()

    return is_hopeless
