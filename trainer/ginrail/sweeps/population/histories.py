"""A member's values over time, as a config whose schedules set them.

Members train by such configs too. So all have the same step, and `train` repeats any of them.
"""

import inspect
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import jax

from ginrail.base.errors import UsageError
from ginrail.base.user_code import explained
from ginrail.config import registry
from ginrail.config.loading import Config, load
from ginrail.config.statements import Binding, Macro, Reference, leaves
from ginrail.config.values import expanded
from ginrail.core import Variables, transform
from ginrail.data.loading.batches import Batch
from ginrail.data.loading.sources import HostShard
from ginrail.runs.state import TrainState, without_companions
from ginrail.sweeps.experiment import Experiment, splits_of
from ginrail.sweeps.search.space import Setting
from ginrail.training import Trainer
from ginrail.training.nontrainable import Nontrainable
from ginrail.training.objectives.preparing import Preparation
from ginrail.training.settings import config_text
from ginrail.training.startup.computation import program_digest
from ginrail.training.step.options import StepOptions
from ginrail.training.step.scored import Scored

# They take stages, and the schedule's own warm-up and decay multiply them.
_HEIGHTS = "MultifactorSchedule.constant", "WarmupCosine.peak", "WarmupStableDecay.peak"

Values = dict[str, Any]


class Histories:
    """Making one refuses any swept binding that no schedule can set."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._known = experiment, dict[str, Values]()
        landmarks = list(experiment.space.landmarks())
        self._first = landmarks[0]
        self._config = config = experiment.built(self._first)[0]
        self._places = _swept(config, experiment)
        self._heights: list[str] = []
        # For the other bindings, the entry that takes their place.
        self._entries: dict[str, str] = {}
        self._state_map: dict[str, str] = {}
        # What the entries would leave idle.
        self._dropped = {key for key in self._places if not config.bindings[key].parameter}
        self._keys = [key for key in self._places if key not in self._dropped]
        tried = list(map(self._values, landmarks))
        for key in self._keys:
            self._add(config.bindings[key], [x[key] for x in tried])

    def config_text(self, history: Mapping[int, Setting], seed: int | None) -> str:
        """`history` has each setting by its first step."""
        values = {step: self._values(setting) for step, setting in sorted(history.items())}
        flags = [] if seed is None else [f"Trainer.seed={seed}"]
        flags += [f"{key}={_stages(values, key)}" for key in self._heights]
        # The model is the same for all members, since its rates are only defaults.
        first = self._values(self._first)
        flags += [f"{key}={first[key]}" for key in self._entries if key not in self._dropped]
        given = self._bound("Trainer.schedule") or []
        schedules = list(given) if isinstance(given, list | tuple) else [given]
        for key, name in self._entries.items():
            scope = "evolved_" + re.sub(r"\W", "_", name)
            schedules.append(Reference(scope, "ginrail.PiecewiseSchedule", called=True))
            flags.append(f"{scope}/ginrail.PiecewiseSchedule.name={name!r}")
            flags.append(f"{scope}/ginrail.PiecewiseSchedule.points={_corners(values, key)}")
        if self._entries:
            flags.append(f"Trainer.schedule={schedules}")
        if self._state_map:
            renames = self._bound("Trainer.nontrainable_param_map") or {}
            flags.append(f"Trainer.nontrainable_param_map={renames | self._state_map}")
        self._loaded(flags, self._dropped)
        return config_text()

    def _add(self, binding: Binding, tried: Sequence[Any]) -> None:
        key, owner = binding.key, inspect.unwrap(registry.find(binding.selector))
        if not all(type(x) in (int, float) for x in tried):
            self._refuse(key)
        nontrainable = Nontrainable(self._trainer())
        scheduled = nontrainable.entries([], 1)
        if registry.is_ours(owner) and f"{owner.__name__}.{binding.parameter}" in _HEIGHTS:
            self._heights.append(key)
        elif owner is inspect.unwrap(nontrainable.optimizer.base):
            is_real = any(type(x) is float for x in tried)
            if not is_real and not nontrainable.is_input(binding.selector, binding.parameter):
                self._refuse(key)
            if binding.parameter in scheduled:
                self._refuse_overridden(key, binding.parameter)
            self._entries[key] = binding.parameter
            self._dropped.add(key)
        else:
            paths, others = self._controls(key, sorted(set(tried)))
            for name in scheduled.keys() & set(map(nontrainable.entry_for, paths)):
                self._refuse_overridden(key, name)
            self._entries[key] = key
            shared = {path.rpartition("/")[2] for path in others}
            for path in sorted(paths):
                ending = path.rpartition("/")[2]
                self._state_map[path if ending in shared else ending] = key

    def _controls(self, key: str, values: Sequence[float]) -> tuple[set[str], set[str]]:
        """The state that holds this binding's value, which must be all that it changes; and the
        rest of the state."""
        # One between the ends is unlikely to equal another rate, as an end may.
        values = sorted({values[0], values[len(values) // 2], values[-1]})
        programs, variables = zip(*(self._traced(f"{key}={x}") for x in values), strict=True)
        defaults = [TrainState(x).control_defaults() for x in variables]
        paths = {path for path in defaults[0] if len({x.get(path) for x in defaults}) > 1}
        is_plain = all([x.get(path) for x in defaults] == values for path in paths)
        if not paths or not is_plain or len(set(programs)) > 1:
            self._refuse(key)
        return paths, variables[0].state.keys() - paths

    def _traced(self, flag: str) -> tuple[str, Variables]:
        batch, key = self._batch, jax.random.key(0)
        trainer = self._trainer(flag)
        scored = transform(Scored(replace(StepOptions.of(trainer), loss_chunk_size=sys.maxsize)))
        with explained("The training step can't be traced"):
            variables = jax.eval_shape(scored.init, key, batch)
            program = program_digest(
                lambda *x: scored.apply(*x, mode="train")[0], variables, key, batch
            )
        return program, without_companions(variables)

    @cached_property
    def _batch(self) -> Batch:
        trainer = self._trainer()
        splits = splits_of(trainer.data, {})
        return Preparation(trainer, splits.kept, HostShard(2)).first_batch(splits, 0)

    def _values(self, setting: Setting) -> Values:
        """Of the bindings that it reaches, through formulas and macros too."""
        if (name := repr(setting)) not in self._known:
            bindings = self._experiment.built(setting)[0].bindings
            self._known[name] = {key: expanded(bindings[key].value, bindings) for key in self._keys}
        return self._known[name]

    def _bound(self, key: str) -> Any:
        bindings = self._config.bindings
        return expanded(bindings[key].value, bindings) if key in bindings else None

    def _trainer(self, *flags: str) -> Trainer:
        # A macro may be idle once a flag has replaced its only use.
        first = [f"{key}={x!r}" for key, x in self._values(self._first).items()]
        macros = self._places.keys() - self._keys
        return self._loaded([*first, *flags], macros).trainer(output_dir="unused")

    def _loaded(self, flags: Sequence[str], dropped: set[str]) -> Config:
        own = self._experiment
        return load(own.configs, [*own.flags, *flags], own.data, dropped=dropped)

    def _refuse(self, key: str) -> NoReturn:
        raise UsageError(
            f"{self._places[key]}: {key} can't change while a member trains. A population varies "
            "a schedule's `constant` or `peak`, the optimizer's real arguments, and what only "
            "reaches model state, such as dropout: none recompiles. Bind this in the config."
        )

    def _refuse_overridden(self, key: str, entry: str) -> NoReturn:
        raise UsageError(
            f"{self._places[key]}: {key} has no effect, since a schedule sets '{entry}'. Sweep "
            "that schedule's `constant` or `peak`, or drop the schedule."
        )


def _swept(config: Config, experiment: Experiment) -> dict[str, str]:
    """The keys that the sweep sets, itself or through macros, with the places that do."""
    places = set(experiment.space.places.values())

    def place_of(binding: Binding) -> str | None:
        if binding.where in places:
            return binding.where
        macros = (config.bindings.get(x.name) for x in leaves(binding.value, Macro))
        return next(filter(None, map(place_of, filter(None, macros))), None)

    return {key: place for key, x in config.bindings.items() if (place := place_of(x))}


def _stages(values: Mapping[int, Values], key: str) -> dict[int, float]:
    stages: dict[int, float] = {}
    for step, own in values.items():
        if not stages or own[key] != stages[max(stages)]:
            stages[step] = own[key]
    return stages


def _corners(values: Mapping[int, Values], key: str) -> dict[int, float]:
    """The stages, for a schedule that draws straight lines between its points."""
    points: dict[int, float] = {}
    for step, value in _stages(values, key).items():
        if points:
            points[step - 1] = points[max(points)]
        points[step] = value
    return points
