"""Nontrainable parameters: from the schedules to the optimizer and the model's state."""

import contextlib
import inspect
import math
from collections.abc import Collection, Mapping
from typing import Any

import gin

from ginrail.base.errors import UsageError, did_you_mean
from ginrail.base.user_code import is_our_module
from ginrail.optim.schedules import History, ending_at
from ginrail.training.options import Options
from ginrail.training.step.optimizer import Optimizer
from ginrail.training.step.passes import StepInputs

Entries = Mapping[str, float]


class Nontrainable:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.optimizer = Optimizer(options.optimizer)
        self._renames = dict(options.nontrainable_param_map or {})
        self._names = set(self._merged([], 1))
        # Stored runs of the first version had them compiled in, which rounds otherwise.
        self._constants = self._constant_arguments() if options.step_version > 1 else {}

    def entries(self, history: History, step: int) -> dict[str, float]:
        entries = self._merged(history, step)
        if set(entries) != self._names:
            raise UsageError(
                f"The schedule gives {sorted(entries)} at step {step}, but gave "
                f"{sorted(self._names)} at step 1. Return the same names at every step."
            )
        return entries

    def inputs(self, step: int, entries: Entries) -> StepInputs:
        own = {name: x for name, x in entries.items() if name in self.optimizer.arguments}
        inputs = StepInputs.of(self._options.seed, step, own)
        # As Python's floats they are weakly typed, and so leave the type of the moments alone.
        return inputs._replace(hyperparameters=self._constants | inputs.hyperparameters)

    def is_input(self, selector: str, parameter: str) -> bool:
        """Whether this binding reaches the step as an input, and so compiles nothing."""
        return (
            parameter in self._constants and gin.get_configurable(selector) is self.optimizer.base
        )

    def first_inputs(self) -> StepInputs:
        """Those with which the weights are made."""
        return self.inputs(0, self.entries([], 1))

    def learning_rate(self, entries: Entries) -> float | None:
        """The schedules', or else the optimizer's own, if that is a number."""
        if "learning_rate" in entries or "learning_rate" not in self.optimizer.arguments:
            return entries.get("learning_rate")
        default = self.optimizer.arguments["learning_rate"].default
        rate = self._bound_arguments(resolved=True).get("learning_rate", default)
        return rate if isinstance(rate, int | float) else None

    def entry_for(self, key: str) -> str:
        """The entry that a state key takes: its last part, unless the map lists an ending of it."""
        endings = _endings(key)
        return next((self._renames[end] for end in endings if end in self._renames), endings[-1])

    def require_targets(self, state_keys: Collection[str]) -> None:
        """Refuses whatever would otherwise be ignored without a word."""
        endings = {ending for key in state_keys for ending in _endings(key)}
        for key, name in self._renames.items():
            if key not in endings:
                raise UsageError(
                    f"Trainer.nontrainable_param_map lists '{key}', but the model has no such "
                    "state." + (did_you_mean(key, endings) or _DROPOUT_HINT)
                )
            if name not in self._names:
                raise UsageError(
                    f"Trainer.nontrainable_param_map gives '{key}' the entry '{name}', which no "
                    "schedule sets." + (did_you_mean(name, self._names) or " Add one that does.")
                )
        reached = {*self.optimizer.arguments, *map(self.entry_for, state_keys)}
        for name in sorted(self._names - reached):
            hint = _DROPOUT_HINT if "dropout" in name else ""
            if not callable(self.optimizer.base):
                hint += " To schedule the optimizer, pass the function that builds it, uncalled."
            raise UsageError(
                f"The schedule's entry '{name}' has no effect: it is neither an argument of the "
                f"optimizer nor a state of the model.{did_you_mean(name, reached)}{hint}"
            )
        for name in sorted(self._names & self._bound_arguments().keys()):
            raise UsageError(
                f"{self.optimizer.base.__name__}.{name} is bound, but the schedule overrides it. "
                "Set it on the schedule, as in MultifactorSchedule.constant, or drop the schedule."
            )

    def _merged(self, history: History, step: int) -> dict[str, float]:
        merged: dict[str, float] = {}
        for schedule in self._options.schedules:
            entries = ending_at(self._options.steps, schedule)(history, step)
            if not isinstance(entries, Mapping):
                raise UsageError("A schedule must return a dict, such as {'learning_rate': 0.1}.")
            for name, value in entries.items():
                if name in merged:
                    raise UsageError(f"Two schedules set '{name}'. Give each its own name.")
                if not math.isfinite(value) or ("dropout" in name and not 0 <= value < 1):
                    raise UsageError(f"The schedule sets {name} to {value} at step {step}. Fix it.")
                merged[name] = float(value)
        return merged

    def _constant_arguments(self) -> dict[str, float]:
        """The real numbers of our optimizers and Optax's. A user's own may branch on one."""
        base, parameters = self.optimizer.base, self.optimizer.arguments
        module = base.__module__ if inspect.isfunction(base) else ""
        if not is_our_module(module) and not module.startswith("optax."):
            return {}
        values = {name: x.default for name, x in parameters.items()}
        if hasattr(base, "__wrapped__"):
            try:
                if base is not gin.get_configurable(inspect.unwrap(base)):
                    return {}  # It has a scope, which only gin knows.
            except ValueError:
                return {}
            values |= self._bound_arguments(resolved=True)
        return {
            name: float(x)
            for name, x in values.items()
            if isinstance(x, float)
            or (
                type(x) is int
                and (name == "learning_rate" or type(parameters[name].default) is float)
            )
        }

    def _bound_arguments(self, resolved: bool = False) -> dict[str, Any]:
        with contextlib.suppress(ValueError, TypeError):  # gin doesn't know this optimizer.
            return gin.get_bindings(self.optimizer.base, resolve_references=resolved)
        return {}


_DROPOUT_HINT = " Dropout has a state only if its rate is a number: use 0.0 in place of None."


def _endings(key: str) -> list[str]:
    parts = key.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
