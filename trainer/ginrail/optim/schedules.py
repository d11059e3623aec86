"""Schedules: functions from (the evaluations so far, a step counted from 1) to named values."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace

import numpy as np

from ginrail.base.direction import Goal
from ginrail.base.errors import UsageError, did_you_mean
from ginrail.base.ranges import AnyCount, Fraction, Natural, NonNegative, Positive, Rate
from ginrail.base.stages import Staged, at_step

History = Sequence[Mapping[str, float]]
Schedule = Callable[[History, int], Mapping[str, float]]

# Set around the call, so that it reaches a schedule inside any wrapper, a user's too.
_RUN_STEPS: ContextVar[int | None] = ContextVar("run_steps", default=None)


@dataclass(frozen=True)
class MultifactorSchedule:
    """Trax's schedule: a product of named factors.

    Args:
        factors: any of `constant`, `linear_warmup`, `rsqrt_decay`, `rsqrt_normalized_decay`,
            `decay_every`, `cosine_decay` and `linear_decay`, joined by `*`.
        constant: the factor `constant`. `{first step: value}` makes stages.
        warmup_steps: `linear_warmup` is min(1, step / warmup_steps), and `rsqrt_decay` is 1 /
            sqrt(max(step, warmup_steps)). `rsqrt_normalized_decay` is that, scaled to be 1 at the
            end of the warm-up.
        decay_factor, steps_per_decay: `decay_every` is the first to the power step // the second.
        steps_per_cycle: `cosine_decay` falls from 1 after the warm-up, by default once, up to the
            last step. With this, it falls in so many steps, and then starts again.
        cosine_floor: where `cosine_decay` and `linear_decay` end.
        name: the entry that it sets.
        decay_share: the last share of the steps, over which `linear_decay` falls.
        steps: the last step. By default `Trainer.steps`.
    """

    factors: str = "constant * linear_warmup * rsqrt_normalized_decay"
    constant: Staged[NonNegative] = 1e-3
    warmup_steps: Natural = 100
    decay_factor: Positive = 0.5
    steps_per_decay: AnyCount = 20_000
    steps_per_cycle: AnyCount | None = None
    cosine_floor: Rate = 0.0
    name: str = "learning_rate"
    decay_share: Fraction = 0.2
    steps: AnyCount | None = None

    def __call__(self, history: History, step: int) -> dict[str, float]:
        names = [name.strip() for name in self.factors.split("*")]
        warmup, floor = max(1, self.warmup_steps), self.cosine_floor
        rise = min(1, step / warmup) if "linear_warmup" in names else 1

        def after_rise(height: float) -> float:
            """Where a decay overlaps the warm-up, their product is the lower of the two."""
            fall = floor + (1 - floor) * height
            return fall / rise if fall < rise else 1

        factors: dict[str, Callable[[], float]] = {
            "constant": lambda: at_step(self.constant, step),
            "linear_warmup": lambda: rise,
            "rsqrt_decay": lambda: max(step, warmup) ** -0.5,
            "rsqrt_normalized_decay": lambda: math.sqrt(warmup / max(step, warmup)),
            "decay_every": lambda: self.decay_factor ** (step // self.steps_per_decay),
            "cosine_decay": lambda: after_rise((1 + math.cos(math.pi * self._phase(step))) / 2),
            "linear_decay": lambda: after_rise(self._decay_left(step)),
        }
        value = 1.0
        for factor in names:
            if factor not in factors:
                raise UsageError(
                    f"MultifactorSchedule.factors has an unknown factor '{factor}'."
                    + (did_you_mean(factor, factors) or f" Choose from {', '.join(factors)}.")
                )
            value *= factors[factor]()
        return {self.name: value}

    def _phase(self, step: int) -> float:
        """From 0 after the warm-up to 1 at the last step, of the cycle or of the run."""
        if (cycle := self.steps_per_cycle) is not None:
            since = step - self.warmup_steps
            return ((since - 1) % cycle + 1) / cycle if since > 0 else 0
        last = _last_step(self)
        # A run that ends within its warm-up decays throughout.
        start = self.warmup_steps if self.warmup_steps < last else 0
        return min(1, max(0, step - start) / (last - start))

    def _decay_left(self, step: int) -> float:
        last = _last_step(self)
        return min(1, max(0, last - step) / (self.decay_share * last))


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
        peak: the highest value. `{first step: value}` makes stages.
        warmup_steps: the steps over which it rises to that.
        decay_share: the last share of the steps, over which it falls.
        floor: the last value, as a share of the peak.
        steps: the step at which it gets there. By default `Trainer.steps`.
        name: the entry that it sets.
    """

    peak: Staged[NonNegative] = 1e-3
    warmup_steps: Natural = 100
    decay_share: Fraction = 0.2
    floor: Rate = 0.0
    steps: AnyCount | None = None
    name: str = "learning_rate"

    def __call__(self, history: History, step: int) -> dict[str, float]:
        schedule = replace(_as_product(self, "linear_decay"), decay_share=self.decay_share)
        return schedule(history, step)


@dataclass(frozen=True)
class WarmupCosine:
    """A linear warm-up, then half a cosine that ends at the last step.

    Args:
        peak, warmup_steps, floor, steps, name: as in `WarmupStableDecay`.
    """

    peak: Staged[NonNegative] = 1e-3
    warmup_steps: Natural = 100
    floor: Rate = 0.0
    steps: AnyCount | None = None
    name: str = "learning_rate"

    def __call__(self, history: History, step: int) -> dict[str, float]:
        return _as_product(self, "cosine_decay")(history, step)


@dataclass(frozen=True)
class DecayOnStall:
    """Lowers an entry of another schedule each time that a held-out metric stops improving.

    Args:
        schedule: the schedule to lower.
        metric: the metric to watch.
        higher_is_better: its direction. It must be bound unless the name is a known one.
        patience: a stall is so many evaluations in a row that don't beat the best.
        factor: multiplies the entry at each stall.
        margin: the fraction of the best by which an evaluation must beat it.
        name: the entry.
    """

    schedule: Schedule
    metric: str = "loss"
    higher_is_better: bool | None = None
    patience: AnyCount = 3
    factor: Positive = 0.5
    margin: Rate = 1e-3
    name: str = "learning_rate"

    def __post_init__(self) -> None:
        goal = Goal.of(self.metric, self.higher_is_better, "DecayOnStall")
        # It decides what is learnt, so a run stores the direction itself.
        object.__setattr__(self, "higher_is_better", goal.higher_is_better)

    def __call__(self, history: History, step: int) -> dict[str, float]:
        values = self.schedule(history, step)
        _require("name", self.name, values)
        return {**values, self.name: values[self.name] * self.factor ** self._count_stalls(history)}

    def _count_stalls(self, history: History) -> int:
        goal = Goal.of(self.metric, self.higher_is_better)
        to_beat, waited, stalls = math.inf, 0, 0
        for before, row in itertools.pairwise([*history[:1], *history]):
            _require("metric", self.metric, row)
            if not goal.are_alike(before, row):
                to_beat, waited = math.inf, 0
            value = goal.cost(row)
            waited += 1
            if value < to_beat:
                to_beat, waited = value - self.margin * abs(value), 0
            elif waited == self.patience:
                stalls, waited = stalls + 1, 0
        return stalls


def ending_at(steps: int, schedule: Schedule) -> Schedule:
    """The schedule, for a run of so many steps."""

    def within_run(history: History, step: int) -> Mapping[str, float]:
        token = _RUN_STEPS.set(steps)
        try:
            return schedule(history, step)
        finally:
            _RUN_STEPS.reset(token)

    return within_run


def _last_step(schedule: MultifactorSchedule | WarmupStableDecay | WarmupCosine) -> int:
    if (steps := schedule.steps or _RUN_STEPS.get()) is None:
        raise UsageError(
            f"{type(schedule).__name__}.steps has no value outside a Trainer. Give it."
        )
    return steps


def _as_product(schedule: WarmupStableDecay | WarmupCosine, decay: str) -> MultifactorSchedule:
    return MultifactorSchedule(
        f"constant * linear_warmup * {decay}",
        constant=schedule.peak,
        warmup_steps=schedule.warmup_steps,
        cosine_floor=schedule.floor,
        name=schedule.name,
        steps=_last_step(schedule),
    )


def _require(field: str, name: str, known: Mapping[str, float]) -> None:
    if name not in known:
        raise UsageError(f"DecayOnStall.{field} is '{name}'. Choose from {', '.join(known)}.")
