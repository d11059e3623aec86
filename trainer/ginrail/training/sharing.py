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

from ginrail.data.loading.batches import Batch
from ginrail.data.tokenizers import Artifacts
from ginrail.runs.state import TrainState
from ginrail.training.bindings import selectors_in
from ginrail.training.nontrainable import Nontrainable
from ginrail.training.options import Options
from ginrail.training.settings import is_library_code, written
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
    is_ours = is_library_code(own)
    # The user's layers may do anything with a rate.
    marked = Marked(own.model if is_ours else None)
    general = replace(own, model=marked.model or own.model)
    text = repr(written(general))  # As they are now, since a list among them may be changed later.
    # A class that stands there as @Name, and not as an instance, has yet to read its bindings.
    built = marked.classes - {*re.findall(r"@(\w+)\b(?![(#])", text)}
    key = (
        text,
        general,
        _bindings(options, nontrainable, built),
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
    """Those that a function may read while the steps are traced, and so compile in. That leaves
    out the step's inputs, and the bindings of classes whose instances are all `built` already."""
    outside: list[Any] = [options, options.data, *options.eval_sets.values(), *options.schedules]
    outside += [*options.callbacks, *options.trackers]
    unread = {getattr(x, "__name__", type(x).__name__) for x in outside}
    found = {}
    for selector in selectors_in(gin.config_str()):
        if gin.get_configurable(selector).__name__ not in {"Trainer", "imports", *unread, *built}:
            bound = gin.get_bindings(selector)
            if own := {k: x for k, x in bound.items() if not nontrainable.is_input(selector, k)}:
                found[selector] = own
    return found


def _are_equal(a: Any, b: Any) -> bool:
    with contextlib.suppress(ValueError):  # Arrays have no one answer.
        return bool(a == b)
    return False
