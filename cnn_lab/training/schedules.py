"""The learning rate as a function of the step alone, so that a resumed run needs no state."""

import math

from cnn_lab.settings.training import AnySchedule, Decay, OneCycle, Step


def rate_factor(schedule: AnySchedule, step: int, total_steps: int) -> float:
    """The share of `optimizer.lr` for the step that follows `step` finished ones."""
    if step < schedule.warmup_steps:
        return (step + 1) / schedule.warmup_steps
    done = (step - schedule.warmup_steps) / max(1, total_steps - schedule.warmup_steps)
    match schedule:
        case Decay(type=shape, final=final):
            return final + (1 - final) * (_half_cosine(done) if shape == "cosine" else 1 - done)
        case OneCycle(peak=peak) if done < peak:
            return 1 - 0.96 * _half_cosine(done / peak)
        case OneCycle(peak=peak):
            return _half_cosine((done - peak) / (1 - peak))
        case Step(milestones=milestones, factor=factor):
            return factor ** sum(done >= milestone for milestone in milestones)
    return 1.0


def _half_cosine(share: float) -> float:
    return (1 + math.cos(math.pi * share)) / 2
