"""Schedules: functions from (the evaluations so far, a step counted from 1) to named values."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ginrail.direction import Goal, is_higher_better
from ginrail.errors import UsageError, did_you_mean
from ginrail.ranges import Count, Fraction, Natural, NonNegative, Positive, Rate

History = Sequence[Mapping[str, float]]
Schedule = Callable[[History, int], Mapping[str, float]]


@dataclass(frozen=True)
class MultifactorSchedule:
    """Trax's schedule: a product of named factors.

    Args:
        factors: any of `constant`, `linear_warmup`, `rsqrt_decay`, `rsqrt_normalized_decay`,
            `decay_every` and `cosine_decay`, joined by `*`.
        constant: the factor `constant`.
        warmup_steps: `linear_warmup` is min(1, step / warmup_steps), and `rsqrt_decay` is 1 /
            sqrt(max(step, warmup_steps)). `rsqrt_normalized_decay` is that, scaled to be 1 at the
            end of the warm-up.
        decay_factor, steps_per_decay: `decay_every` is the first to the power step // the second.
        steps_per_cycle, cosine_floor: `cosine_decay` falls from 1 after the warm-up to the floor,
            again in each cycle.
        name: the entry that it sets.
    """

    factors: str = "constant * linear_warmup * rsqrt_normalized_decay"
    constant: NonNegative = 1e-3
    warmup_steps: Natural = 100
    decay_factor: Positive = 0.5
    steps_per_decay: Count = 20_000
    steps_per_cycle: Count = 100_000
    cosine_floor: Rate = 0.0
    name: str = "learning_rate"

    def __call__(self, history: History, step: int) -> dict[str, float]:
        warmup = max(1, self.warmup_steps)
        since = step - self.warmup_steps
        # A cycle's last step is at the floor.
        phase = ((since - 1) % self.steps_per_cycle + 1) / self.steps_per_cycle if since > 0 else 0
        cosine = (1 + math.cos(math.pi * phase)) / 2
        factors: dict[str, Callable[[], float]] = {
            "constant": lambda: self.constant,
            "linear_warmup": lambda: min(1, step / warmup),
            "rsqrt_decay": lambda: max(step, warmup) ** -0.5,
            "rsqrt_normalized_decay": lambda: math.sqrt(warmup / max(step, warmup)),
            "decay_every": lambda: self.decay_factor ** (step // self.steps_per_decay),
            "cosine_decay": lambda: self.cosine_floor + (1 - self.cosine_floor) * cosine,
        }
        value = 1.0
        for factor in map(str.strip, self.factors.split("*")):
            if factor not in factors:
                raise UsageError(
                    f"MultifactorSchedule.factors has an unknown factor '{factor}'."
                    + (did_you_mean(factor, factors) or f" Choose from {', '.join(factors)}.")
                )
            value *= factors[factor]()
        return {self.name: value}


@dataclass(frozen=True)
class PiecewiseSchedule:
    """A schedule of straight lines between points, and flat outside them.

    Args:
        name: the entry that it sets.
        points: `{step: value}`.
    """

    name: str
    points: Mapping[Natural, float]

    def __call__(self, history: History, step: int) -> dict[str, float]:
        if not self.points:
            raise UsageError("PiecewiseSchedule.points is empty. Give some, as in {1: 0.1}.")
        steps, values = zip(*sorted(self.points.items()), strict=True)
        return {self.name: float(np.interp(step, steps, values))}


@dataclass(frozen=True)
class WarmupStableDecay:
    """A linear warm-up, a constant stretch, and a linear decay that ends at the last step.

    Args:
        peak: the highest value.
        warmup_steps: the steps over which it rises to that.
        decay_share: the last share of the steps, over which it falls.
        floor: the last value, as a share of the peak.
        steps: the step at which it gets there. By default `Trainer.steps`.
        name: the entry that it sets.
    """

    peak: NonNegative = 1e-3
    warmup_steps: Natural = 100
    decay_share: Fraction = 0.2
    floor: Rate = 0.0
    steps: Count | None = None
    name: str = "learning_rate"

    def __call__(self, history: History, step: int) -> dict[str, float]:
        steps = _steps_of(self)
        left = max(0, steps - step) / (self.decay_share * steps)
        decay = self.floor + (1 - self.floor) * min(1, left)
        return {self.name: self.peak * min(step / max(1, self.warmup_steps), decay)}


@dataclass(frozen=True)
class WarmupCosine:
    """A linear warm-up, then half a cosine that ends at the last step.

    Args:
        peak, warmup_steps, floor, steps, name: as in `WarmupStableDecay`.
    """

    peak: NonNegative = 1e-3
    warmup_steps: Natural = 100
    floor: Rate = 0.0
    steps: Count | None = None
    name: str = "learning_rate"

    def __call__(self, history: History, step: int) -> dict[str, float]:
        if step <= self.warmup_steps:
            return {self.name: self.peak * step / self.warmup_steps}
        phase = min(1, (step - self.warmup_steps) / max(1, _steps_of(self) - self.warmup_steps))
        cosine = (1 + math.cos(math.pi * phase)) / 2
        return {self.name: self.peak * (self.floor + (1 - self.floor) * cosine)}


@dataclass(frozen=True)
class DecayOnStall:
    """Lowers an entry of another schedule each time that a held-out metric stops improving.

    Args:
        schedule: the schedule to lower.
        metric: the metric to watch.
        higher_is_better: its direction. By default its name decides.
        patience: a stall is so many evaluations in a row that don't beat the best.
        factor: multiplies the entry at each stall.
        margin: the fraction of the best by which an evaluation must beat it.
        name: the entry.
    """

    schedule: Schedule
    metric: str = "loss"
    higher_is_better: bool | None = None
    patience: Count = 3
    factor: Positive = 0.5
    margin: Rate = 1e-3
    name: str = "learning_rate"

    def __post_init__(self) -> None:
        # False was the default of release 0.1, so its runs' settings don't list it.
        if self.higher_is_better is False and not is_higher_better(self.metric):
            object.__setattr__(self, "higher_is_better", None)

    def __call__(self, history: History, step: int) -> dict[str, float]:
        entries = dict(self.schedule(history, step))
        _require("name", self.name, entries)
        entries[self.name] *= self.factor ** self._count_stalls(history)
        return entries

    def _count_stalls(self, history: History) -> int:
        to_beat, waited, stalls = math.inf, 0, 0
        for row in history:
            _require("metric", self.metric, row)
            value = Goal.of(self.metric, self.higher_is_better).cost(row)
            waited += 1
            if value < to_beat:
                to_beat, waited = value - self.margin * abs(value), 0
            elif waited == self.patience:
                stalls, waited = stalls + 1, 0
        return stalls


def ending_at(steps: int, schedule: Schedule) -> Schedule:
    """The schedule, for a run of so many steps."""
    if isinstance(schedule, DecayOnStall):
        return replace(schedule, schedule=ending_at(steps, schedule.schedule))
    if isinstance(schedule, WarmupStableDecay | WarmupCosine):
        return replace(schedule, steps=schedule.steps or steps)
    return schedule


def _steps_of(schedule: WarmupStableDecay | WarmupCosine) -> int:
    if schedule.steps is None:
        raise UsageError(
            f"{type(schedule).__name__}.steps has no value outside a Trainer. Give it."
        )
    return schedule.steps


def _require(field: str, name: str, known: Mapping[str, float]) -> None:
    if name not in known:
        raise UsageError(f"DecayOnStall.{field} is '{name}'. Choose from {', '.join(known)}.")
