"""Successive halving, decided from the earlier trials' logs, so that a resumed search agrees."""

from cnn_lab.runs.folder import RunFolder
from cnn_lab.runs.sweep import SweepFolder


def is_hopeless(sweep: SweepFolder, number: int, epoch: int, best: float) -> bool:
    """After epochs 2, 4, 8 and so on, whether `best` lies outside the better half so far."""
    if epoch < 2 or epoch.bit_count() > 1:
        return False
    curves = (best_by_epoch(sweep.job(earlier)) for earlier in range(number))
    rivals = [curve[epoch] for curve in curves if epoch in curve]
    ahead = sum(rival > float(f"{best:.6g}") for rival in rivals)  # rounded as the log is
    return ahead >= max(1, (len(rivals) + 1) // 2)


def best_by_epoch(run: RunFolder) -> dict[int, float]:
    """The best validation metric up to each epoch that has ended."""
    if not run.started:
        return {}
    key, best, curve = f"val/{run.result.metric}", 0.0, {}
    for row in run.read_metrics():
        if key in row:
            best = curve[int(row["epoch"])] = max(best, row[key])
    return curve
