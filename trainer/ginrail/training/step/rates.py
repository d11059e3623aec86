"""Steps that were compiled for one model, serving one that differs only in its dropout rates.

A step reads the rates from the state. But each one's default is also among the constants, which
are part of the state's type.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

import jax
import numpy as np

from ginrail.core import Layer, Variables
from ginrail.data.loading.batches import Batch
from ginrail.layers.dropout import Dropout
from ginrail.runs.state import TrainState
from ginrail.training.step.compiled import CompiledSteps
from ginrail.training.step.options import StepOptions
from ginrail.training.step.stacked import StackedState


class Marked:
    """One of the library's models with a mark in place of each rate, so that a trace shows which
    control takes which. Equal layers stay equal and others don't, since that decides the stacks."""

    def __init__(self, model: Layer | None) -> None:
        self.classes: set[str] = set()
        self._marks: dict[tuple[type, str, float], float] = {}
        self.model = self._marked(model)
        self.rates = {mark: float(rate) for (_, _, rate), mark in self._marks.items()}

    def _marked(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._marked, value))
        if type(value) is dict:
            return {key: self._marked(x) for key, x in value.items()}
        if not is_dataclass(value) or isinstance(value, type):
            return value
        self.classes.add(type(value).__name__)
        return replace(
            value, **{x.name: self._field(value, x.name) for x in fields(value) if x.init}
        )

    def _field(self, layer: Any, name: str) -> Any:
        value = getattr(layer, name)
        is_rate = name.endswith("dropout") or (isinstance(layer, Dropout) and name == "rate")
        if not is_rate or not isinstance(value, int | float):
            return self._marked(value)
        return self._marks.setdefault((type(layer), name, value), 1 / (len(self._marks) + np.pi))


class AtOtherRates(CompiledSteps):
    """It gives the `shared` steps their own constants, and the run its own back."""

    def __init__(
        self, shared: CompiledSteps, options: StepOptions, rates: Mapping[str, float]
    ) -> None:
        vars(self).update(vars(shared))
        vars(self).pop("shapes", None)
        self.options, self._shared, self._own = options, shared, rates
        self._theirs = {path: shared.traced.variables.constants[path] for path in rates}

    @functools.cached_property
    def shapes(self) -> TrainState:
        return _with(self._own, self._shared.shapes)

    def initialize(self, *arguments: Any, **named: Any) -> StackedState:
        state = _with(self._own, self._shared.initialize(*arguments, **named))
        rates = {path: np.float32(x) for path, x in self._own.items()}
        rates = jax.device_put(rates, self.layout.everywhere)
        return state.with_model_state(state.rest.variables.state | rates)

    def update(self, state: StackedState, *arguments: Any, **named: Any) -> Any:
        state, *others = self._shared.update(_with(self._theirs, state), *arguments, **named)
        return _with(self._own, state), *others

    def totals(
        self, variables: Variables, seed: int, batches: Iterable[Batch]
    ) -> dict[str, np.ndarray]:
        return self._shared.totals(_with(self._theirs, variables), seed, batches)

    def group_totals(
        self, variables: Variables, seed: int, batches: Iterable[Batch]
    ) -> Iterator[np.ndarray]:
        return self._shared.group_totals(_with(self._theirs, variables), seed, batches)


def _with(rates: Mapping[str, float], tree: Any) -> Any:
    """As the constants of the variables in it."""

    def changed(x: Any) -> Any:
        return replace(x, constants={**x.constants, **rates}) if isinstance(x, Variables) else x

    return jax.tree.map(changed, tree, is_leaf=lambda x: isinstance(x, Variables | dict))
