"""The learning rate as a function of the step alone, so that a resumed run needs no state."""

import math

from cnn_lab.settings.training import AnySchedule, Decay, OneCycle, Step


def rate_factor(schedule: AnySchedule, step: int, total_steps: int) -> float:
    """The share of `optimizer.lr` for the step that follows `step` finished ones."""
    if isinstance(schedule, OneCycle):
        return _one_cycle(schedule, step, total_steps)
    if step < schedule.warmup_steps:
        return (step + 1) / schedule.warmup_steps
    done = (step - schedule.warmup_steps) / max(1, total_steps - schedule.warmup_steps)
    match schedule:
        case Decay(type=shape, final=final):
            return final + (1 - final) * (_half_cosine(done) if shape == "cosine" else 1 - done)
        case Step(milestones=milestones, factor=factor):
            return factor ** sum(done >= milestone for milestone in milestones)
    return 1.0


def _one_cycle(schedule: OneCycle, step: int, total_steps: int) -> float:
    """The cycle rises by itself, so a warm-up only scales its first steps."""
    done, peak = step / max(1, total_steps), schedule.peak
    warm = min(1, (step + 1) / max(1, schedule.warmup_steps))
    if done < peak:
        return warm * (1 - 0.96 * _half_cosine(done / peak))
    return warm * _half_cosine((done - peak) / (1 - peak))


def _half_cosine(share: float) -> float:
    return (1 + math.cos(math.pi * share)) / 2
