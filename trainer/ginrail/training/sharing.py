"""Which runs of one process can use the same compiled steps."""

import contextlib
import functools
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import gin
import jax

from ginrail.base.user_code import is_our_module
from ginrail.data.loading.batches import Batch
from ginrail.data.tokenizers import Artifacts
from ginrail.runs.state import TrainState
from ginrail.training.nontrainable import Nontrainable
from ginrail.training.options import Options
from ginrail.training.settings import bindings_within_steps, modules_of, written
from ginrail.training.step.compiled import CompiledSteps
from ginrail.training.step.feeding import Feeder
from ginrail.training.step.options import StepOptions
from ginrail.training.step.rates import AtOtherRates, Marked


class _Compiled(NamedTuple):
    key: tuple[Any, ...]
    steps: CompiledSteps
    # The dropout rates that they were traced with, by their marks.
    rates: dict[float, float]
    # The marks by path, which take a trace of their own.
    marks: Callable[[], dict[str, float]]


class SharedSteps(NamedTuple):
    compiled: _Compiled
    steps: CompiledSteps

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        _in_use.append(self)
        try:
            yield
        finally:
            _in_use[:] = [x for x in _in_use if x is not self]


# A user's function may read what they change between runs, as in a notebook. So steps that have
# any of their code are shared only among runs that are open at once, unless a caller keeps them.
_in_use: list[SharedSteps] = []
_recent: deque[_Compiled] = deque(maxlen=8)
_unkept: list[list[_Compiled]] = []


@contextlib.contextmanager
def users_steps() -> Iterator[Callable[[], None]]:
    """Gives a function that keeps the block's steps, for a caller that has found the user's code,
    and all that it may read, to be as it was."""
    made: list[_Compiled] = []
    _unkept.append(made)
    try:
        yield lambda: _recent.extend(made)
    finally:
        _unkept.pop()


def shared_steps(
    options: Options, artifacts: Artifacts, feeder: Feeder, batch: Batch
) -> SharedSteps:
    own, nontrainable = StepOptions.of(options, artifacts), Nontrainable(options)
    first = nontrainable.first_inputs()
    is_ours = all(is_our_module(x) or x.startswith(("jax.", "optax.")) for x in modules_of(own))
    # The user's layers may do anything with a rate.
    marked = Marked(own.model if is_ours else None)
    general = replace(own, model=marked.model or own.model)
    text = repr(written(general))  # As they are now, since a list among them may be changed later.
    key = (
        text,
        general,
        _bindings(options, nontrainable, marked.classes - {*re.findall(r"@(\w+)\b(?![(#])", text)}),
        {name: type(x) for name, x in first.hyperparameters.items()},
        feeder.global_shapes(batch),
        feeder.layout.devices,
        dict(jax.config.values),
    )

    def marks() -> dict[str, float]:
        controls = TrainState(CompiledSteps(general, feeder, first, batch).traced.variables)
        return {path: x for path, x in controls.control_defaults().items() if x in marked.rates}

    known = [*(x.compiled for x in _in_use), *_recent]
    if not (compiled := next((x for x in known if _are_equal(x.key, key)), None)):
        steps = CompiledSteps(own, feeder, first, batch)
        compiled = _Compiled(key, steps, marked.rates, functools.cache(marks))
        for kept in [_recent] if is_ours else _unkept:
            kept.append(compiled)
    if compiled.rates == marked.rates:
        return SharedSteps(compiled, compiled.steps)
    rates = {path: marked.rates[mark] for path, mark in compiled.marks().items()}
    return SharedSteps(compiled, AtOtherRates(compiled.steps, own, rates))


def _bindings(options: Options, nontrainable: Nontrainable, built: set[str]) -> dict[str, Any]:
    """Without the step's inputs, and those of classes whose instances are all `built` already."""
    found = {}
    for selector, bindings in bindings_within_steps(options).items():
        own = {k: x for k, x in bindings.items() if not nontrainable.is_input(selector, k)}
        if own and gin.get_configurable(selector).__name__ not in built:
            found[selector] = own
    return found


def _are_equal(a: Any, b: Any) -> bool:
    with contextlib.suppress(ValueError):  # Arrays have no one answer.
        return bool(a == b)
    return False
