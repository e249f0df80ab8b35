"""Before a run goes on, restore its damaged records from the copies in its last checkpoint."""

from pathlib import Path

from cnn_lab.runs import claims
from cnn_lab.runs.folder import RunFolder
from cnn_lab.system.console import stderr
from cnn_lab.system.errors import DamagedFile
from cnn_lab.system.process import importing_torch
from cnn_lab.system.storage import write_bytes


def repair(run: RunFolder) -> None:
    """It refuses what it cannot restore, and leaves a whole folder alone."""
    if run.find_damage():
        with claims.locked(run.path):
            (_restore if run.has_checkpoint else _start_again)(run)


def _restore(run: RunFolder) -> None:
    with importing_torch():
        from cnn_lab.runs import checkpoints
    copies = checkpoints.records_in(checkpoints.read_last(run))
    restored: set[Path] = set()
    while damage := run.find_damage():
        # The logs of a diverged run went on after its checkpoint, so its result goes back too.
        file = run.result_file if damage.file in restored else damage.file
        if file.name not in copies or file in restored:
            raise without_copy(run, damage.file)
        stderr.print(f"Restoring {file} from last.ckpt.", style="yellow")
        write_bytes(file, copies[file.name])
        restored.add(file)


def _start_again(run: RunFolder) -> None:
    """There are no weights, so only the settings and a finished result are of value."""
    while damage := run.find_damage():
        finished = (
            damage.file != run.result_file and run.started and run.result.status == "finished"
        )
        if damage.file == run.config_file or finished:
            raise without_copy(run, damage.file)
        stderr.print(f"{damage.file} cannot be read, so the run starts again.", style="yellow")
        for file in (run.result_file, damage.file):
            file.unlink(missing_ok=True)


def without_copy(run: RunFolder, file: Path) -> DamagedFile:
    if file in (run.metrics_file, run.blocks_file):
        remedy = ", or delete it to go on without what it held"
    else:
        remedy = "" if run.has_checkpoint else f", or delete {run.path}, which holds no weights"
    return DamagedFile(
        f"{file} is {'damaged' if file.exists() else 'missing'}, and no checkpoint has a copy. "
        f"Restore it from a backup{remedy}.",
        file,
    )
