"""What a sweep tries, and how it judges."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import optuna
from annotated_types import Ge
from optuna import distributions

from ginrail.base.ranges import Count, Natural
from ginrail.sweeps.search.formulas import Formula

# For each gin key, its value as a config would write it.
Setting = dict[str, str]
# How far a population moves a value, as a share of its range.
PERTURBATION = 0.1


@dataclass(frozen=True)
class Choices:
    """One binding with its listed values, or several that vary together."""

    options: list[Setting]

    @property
    def name(self) -> str:
        # Optuna refuses other choices under a name that it has seen.
        digest = hashlib.sha256(repr(self.options).encode()).hexdigest()[:6]
        return f"{'+'.join(self.options[0])[:400]}#{digest}"

    @property
    def distribution(self) -> distributions.BaseDistribution:
        return distributions.CategoricalDistribution(range(len(self.options)))

    def suggest(self, trial: optuna.Trial) -> int:
        return trial.suggest_categorical(self.name, range(len(self.options)))

    def setting(self, value: Any) -> Setting:
        return self.options[value]

    def landmarks(self) -> list[Any]:
        return list(range(len(self.options)))

    def drawn(self, quantile: float) -> int:
        return int(quantile * len(self.options))

    def perturbed(self, value: int, is_up: bool) -> int:
        return min(max(value + (1 if is_up else -1), 0), len(self.options) - 1)

    def described(self) -> dict[str, str]:
        keys, values = self.options[0], [", ".join(option.values()) for option in self.options]
        return {" with ".join(keys): " | ".join(values)}


@dataclass(frozen=True)
class Range:
    key: str
    kind: Literal["uniform", "log_uniform", "integer"]
    low: Any
    high: Any

    @property
    def name(self) -> str:
        return f"{self.key}#{self.kind}"

    @property
    def distribution(self) -> distributions.BaseDistribution:
        if self.kind == "integer":
            return distributions.IntDistribution(self.low, self.high)
        return distributions.FloatDistribution(self.low, self.high, log=self.kind == "log_uniform")

    def suggest(self, trial: optuna.Trial) -> float:
        if self.kind == "integer":
            return trial.suggest_int(self.name, self.low, self.high)
        return trial.suggest_float(self.name, self.low, self.high, log=self.kind == "log_uniform")

    def setting(self, value: Any) -> Setting:
        return {self.key: repr(value)}

    def landmarks(self) -> list[Any]:
        """The ends, and a value that a binding for integers would refuse."""
        between = [] if self.kind == "integer" else [self.low + (self.high - self.low) / math.pi]
        return [self.low, self.high, *between]

    def drawn(self, quantile: float) -> float:
        if self.kind == "integer":
            return self.low + int(quantile * (self.high - self.low + 1))
        return self._moved(self.low, quantile)

    def perturbed(self, value: float, is_up: bool) -> float:
        return self._moved(value, PERTURBATION if is_up else -PERTURBATION)

    def _moved(self, value: float, share: float) -> float:
        """By a share of the range. Six digits are easier to read, and alike on all machines."""
        shift = share * (self.high - self.low)
        if self.kind == "integer":
            value += int(math.copysign(max(1, round(abs(shift))), share))
        else:
            is_log = self.kind == "log_uniform"
            value = value * (self.high / self.low) ** share if is_log else value + shift
            value = float(f"{value:.6g}")
        return min(max(value, self.low), self.high)

    def described(self) -> dict[str, str]:
        return {self.key: f"{self.kind} from {self.low} to {self.high}"}


@dataclass(frozen=True)
class EarlyStopping:
    rule: Literal["median", "successive_halving"] = "median"
    after_steps: Count = 1
    startup_trials: Natural = 2
    reduction_factor: Annotated[int, Ge(2)] = 3

    def pruner(self) -> optuna.pruners.BasePruner:
        if self.rule == "median":
            return optuna.pruners.MedianPruner(self.startup_trials, self.after_steps)
        return optuna.pruners.SuccessiveHalvingPruner(self.after_steps, self.reduction_factor)


@dataclass(frozen=True)
class Space:
    axes: list[Choices | Range]
    # For each gin key, its place in the sweep file.
    places: dict[str, str]
    sampler: Literal["grid", "random", "tpe", "pbt"] = "grid"
    trials: int | None = None
    metric: str = "loss"
    direction: Literal["minimize", "maximize"] = "minimize"
    # None stands for the config's own.
    seeds: list[int | None] = field(default_factory=lambda: [None])
    early_stopping: EarlyStopping | None = None
    slurm: dict[str, Any] = field(default_factory=dict)
    is_direction_stated: bool = False
    # Whether a trial's value is its best evaluation, and not its last.
    is_by_best: bool = False
    # A setting leaves their bindings out, and an Experiment adds them.
    derived: list[Formula] = field(default_factory=list)
    # With `pbt`: how many members there are, and the seed that they and its decisions have.
    population: int = 0
    population_seed: int = 0

    def best_of(self, values: Iterable[Any]) -> float:
        return (max if self.direction == "maximize" else min)(values)

    @property
    def varied(self) -> set[str]:
        return {*self.places, *([] if self.seeds == [None] else ["Trainer.seed"])}

    def grid(self) -> Iterator[dict[str, Any]]:
        """Optuna's parameters for each point."""
        for values in itertools.product(*map(self._on_grid, self.axes)):
            yield {axis.name: value for axis, value in zip(self.axes, values, strict=True)}

    def landmarks(self, most: int = 64) -> Iterator[Setting]:
        """All combinations of listed values and ends; or if those are many, each value once."""
        each = [axis.landmarks() for axis in self.axes]
        points: Any = itertools.product(*each)
        if math.prod(map(len, each)) > most:
            points = ([x[min(n, len(x) - 1)] for x in each] for n in range(max(map(len, each))))
        for values in points:
            yield self.setting({axis.name: x for axis, x in zip(self.axes, values, strict=True)})

    def setting(self, params: dict[str, Any]) -> Setting:
        return {k: x for axis in self.axes for k, x in axis.setting(params[axis.name]).items()}

    def described(self) -> dict[str, str]:
        """All that a resumed sweep must agree on."""
        names = "sampler", "metric", "direction", "seeds", "early_stopping"
        axes = {key: text for axis in self.axes for key, text in axis.described().items()}
        axes |= {formula.key: str(formula) for formula in self.derived}
        axes |= {"population": str(self.population)} if self.population else {}
        return axes | {name: str(getattr(self, name)) for name in names}

    @staticmethod
    def _on_grid(axis: Choices | Range) -> Any:
        return axis.landmarks() if isinstance(axis, Choices) else range(axis.low, axis.high + 1)
