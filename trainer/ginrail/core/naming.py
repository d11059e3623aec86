"""How a parent names its children."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from ginrail.core.activations import record_output
from ginrail.core.frame import Scope, current_frame, is_initializing
from ginrail.core.sequences import require_splittable
from ginrail.core.structure import Call, structure

Layer = Callable[..., Any]

_NOTE = "In layer"


@dataclass(frozen=True)
class Child:
    """A layer tied to a path. Every call of it, or of a method of it, uses the same weights."""

    _path: str
    _layer: Layer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._layer, *args, **kwargs)

    def __getattr__(self, method: str) -> Layer:
        if method.startswith("_"):
            raise AttributeError(method)
        return functools.partial(self._run, getattr(self._layer, method))

    def _run(self, function: Layer, /, *args: Any, **kwargs: Any) -> Any:
        frame = current_frame()
        parent, frame.scope = frame.scope, Scope(self._path)
        try:
            require_splittable(self._layer)
            with jax.named_scope(self._path.removeprefix(f"{parent.path}/")):
                output = function(*args, **kwargs)
            record_output(output)
            if is_initializing():
                structure().calls.setdefault(self._path, Call(self._layer, _describe(output)))
            return output
        except Exception as error:
            if not any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
                error.add_note(f"{_NOTE} '{self._path}', called with {_describe(args)}.")
            raise
        finally:
            frame.scope = parent


def child(name: str, layer: Layer) -> Child:
    """Returns `layer` with its variables under `name`. To share weights, call the result again.

    Args:
        name: the next part of the variables' paths. It must be new to the calling layer.
        layer: a layer or a plain function.
    """
    return Child(current_frame().scope.claim(name), layer)


def _describe(inputs: Any) -> str:
    arrays = [x for x in jax.tree.leaves(inputs) if hasattr(x, "shape")]
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays) or "no arrays"
