"""Read the measurements as a careful person would, and say whether the network is healthy.

A finding is serious only if the run is also failing to learn: networks do well with many dead units.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from cnn_lab.runs import Finding, Health, Measurement
from cnn_lab.settings import Settings

MIN_STEPS = 100  # to say anything of a block
MIN_STEPS_TO_LEARN = 250
DEAD_SHARE = 0.9
WEIGHT_SHRINKAGE = 0.05
TINY_WEIGHTS = 1e-4
TINY_GRADIENTS = 1e-7
OVERFIT_GAP = 30  # points of accuracy
OVERFIT_RISE = 1.2  # of the validation loss over its lowest


@dataclass
class Evidence:
    settings: Settings
    baseline: float
    """The metric of always answering the commonest class."""
    scored_images: int
    rows: list[dict[str, float]]
    measurements: list[Measurement]
    diverged: bool = False


def diagnose(evidence: Evidence) -> Health:
    if evidence.diverged:
        findings = [_diverged(evidence)]
    elif not evidence.measurements or evidence.measurements[-1].step < MIN_STEPS:
        findings = []
    else:
        findings = list(_findings(evidence))
    verdict = "broken" if any(f.serious for f in findings) else "warning" if findings else "healthy"
    return Health(verdict=verdict, findings=findings)


def _findings(evidence: Evidence) -> Iterator[Finding]:
    yield from ()


def _diverged(evidence: Evidence) -> Finding:
    last = evidence.measurements[-1]
    return Finding(kind="diverged", block=None, evidence=f"step {last.step}", fix="", serious=True)
