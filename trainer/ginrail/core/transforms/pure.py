"""The one primitive under every stateful transform, chunking and reversal."""

import copy
from dataclasses import replace
from typing import Any

from ginrail.core.frame import ByPath, Frame, Scope, Seed, current_frame, entered
from ginrail.core.naming import Layer


class Pure:
    """A sub-layer as a pure function of (parameters, state, seed, inputs).

    Every call starts from the names and key counts of the moment when this object was made.
    So JAX may trace it any number of times, even after that frame has ended, with one result.
    `changes` are to the fields of the frame that it runs in.
    """

    def __init__(self, layer: Layer, **changes: Any) -> None:
        frame = current_frame()
        frame.require_own_trace("run a stateful transform")
        self._layer, self._changes = layer, changes
        self._start = _fork(
            frame, params={}, state={}, seed=Seed(None), initial_state=None, **changes
        )
        self._end = self._start

    def __call__(
        self, params: ByPath, state: ByPath, seed: Seed, *inputs: Any, recording: bool = False
    ) -> tuple[Any, ByPath]:
        output, frame = self._run(
            inputs, params=params, state=dict(state), seed=seed, recording=recording
        )
        return output, frame.state

    def initialize(
        self, params: ByPath, state: ByPath, seed: Seed, *inputs: Any
    ) -> tuple[Any, Frame]:
        """The output, and a frame that has the given variables and those that this call created."""
        return self._run(
            inputs,
            params=dict(params),
            state=dict(state),
            constants=dict(self._start.constants),
            seed=seed,
            initial_state={},
        )

    def create_variables(self, *inputs: Any) -> None:
        """During init, runs the layer outside any trace, for its new variables alone."""
        frame = current_frame()
        if frame.initial_state is not None:
            with entered(_fork(frame, state=dict(frame.state), **self._changes)):
                self._layer(*inputs)
            frame.state = frame.initial_state | frame.state

    def commit(self, state: ByPath, keeps_names: bool = True) -> None:
        """Carries the effects of the calls over to the running frame."""
        frame = current_frame()
        frame.state.update(state)
        if keeps_names:
            frame.scope.names |= self._end.scope.names
        frame.uses |= self._end.uses

    def _run(self, inputs: tuple[Any, ...], **fields: Any) -> tuple[Any, Frame]:
        with entered(_fork(self._start, **fields)) as frame:
            output = self._layer(*inputs)
        self._end = _fork(self._start, scope=frame.scope, uses=frame.uses)
        return output, frame


def without_effects(layer: Layer) -> Layer:
    """The layer as a function whose effects, new variables included, are all dropped."""
    frame = current_frame()
    frame.require_own_trace("run a stateful transform")

    def run(*inputs: Any) -> Any:
        names = ("params", "state", "constants", "initial_state")
        with entered(_fork(frame, **{name: copy.copy(getattr(frame, name)) for name in names})):
            return layer(*inputs)

    return run


def _fork(frame: Frame, **changes: Any) -> Frame:
    changes.setdefault("scope", Scope(frame.scope.path, set(frame.scope.names)))
    changes.setdefault("uses", frame.uses.copy())
    return replace(frame, **changes)
