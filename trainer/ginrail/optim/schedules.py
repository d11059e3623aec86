"""Schedules: functions from (the evaluations so far, a step counted from 1) to named values."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ginrail.errors import UsageError, did_you_mean
from ginrail.ranges import Count, Natural, NonNegative, Positive, Rate

History = Sequence[Mapping[str, float]]
Schedule = Callable[[History, int], Mapping[str, float]]


@dataclass(frozen=True)
class MultifactorSchedule:
    """Sets the entry `name` to the product of `factors`.

    - constant: `constant`
    - linear_warmup: min(1, step / warmup_steps)
    - rsqrt_decay: 1 / sqrt(max(step, warmup_steps))
    - rsqrt_normalized_decay: the same, scaled to be 1 at the end of the warm-up
    - decay_every: `decay_factor` to the power step // steps_per_decay
    - cosine_decay: from 1 after the warm-up down to `cosine_floor`, anew every `steps_per_cycle`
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
        phase = max(0, step - self.warmup_steps) % self.steps_per_cycle / self.steps_per_cycle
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
    """Sets the entry `name` by straight lines through {step: value}, and flat outside them."""

    name: str
    points: Mapping[Natural, float]

    def __call__(self, history: History, step: int) -> dict[str, float]:
        if not self.points:
            raise UsageError("PiecewiseSchedule.points is empty. Give some, as in {1: 0.1}.")
        steps, values = zip(*sorted(self.points.items()), strict=True)
        return {self.name: float(np.interp(step, steps, values))}


@dataclass(frozen=True)
class DecayOnStall:
    """Multiplies an entry of `schedule` by `factor` each time that `metric` stalls.

    A stall is `patience` evaluations in a row that don't beat the best by the fraction `margin`.
    """

    schedule: Schedule
    metric: str = "loss"
    higher_is_better: bool = False
    patience: Count = 3
    factor: Positive = 0.5
    margin: Rate = 1e-3
    name: str = "learning_rate"

    def __call__(self, history: History, step: int) -> dict[str, float]:
        entries = dict(self.schedule(history, step))
        _require("name", self.name, entries)
        entries[self.name] *= self.factor ** self._count_stalls(history)
        return entries

    def _count_stalls(self, history: History) -> int:
        to_beat, waited, stalls = math.inf, 0, 0
        for row in history:
            _require("metric", self.metric, row)
            value = -row[self.metric] if self.higher_is_better else row[self.metric]
            waited += 1
            if value < to_beat:
                to_beat, waited = value - self.margin * abs(value), 0
            elif waited == self.patience:
                stalls, waited = stalls + 1, 0
        return stalls


def _require(field: str, name: str, known: Mapping[str, float]) -> None:
    if name not in known:
        raise UsageError(f"DecayOnStall.{field} is '{name}'. Choose from {', '.join(known)}.")
