"""What tracing a model shows of its structure, for the Trainer to lay it out by."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ginrail.base.axes import Divided


class Call(NamedTuple):
    layer: Any
    output: str


@dataclass
class Structure:
    # The first call of each child, by its path, in the order in which the calls return.
    calls: dict[str, Call] = field(default_factory=dict)
    # The paths of each set of equal layers that run as one scan.
    stacks: list[tuple[str, ...]] = field(default_factory=list)
    # The sizes of its layers that a mesh must divide.
    divided: set[Divided] = field(default_factory=set)
    # Attention's patterns, by the layer's path, each with its queries' (heads, size of a head).
    patterns: dict[str, tuple[Any, tuple[int, ...]]] = field(default_factory=dict)
    # The shapes of what the loss is given.
    output: Any = None
    # Whether the model itself decides what its backward pass keeps.
    recomputes: bool = False
    # The most positions that each layer with a limit takes, which decoding must stay within.
    max_lens: set[int] = field(default_factory=set)
    # What is wrong with this model under `Trainer.step_version = 1`.
    faults: set[str] = field(default_factory=set)
    # While activations are recorded: the shapes of each child's first output, by its path.
    outputs: dict[str, Any] = field(default_factory=dict)
    # The models that bring weights of their own, by the start of their variables' paths.
    pretrained: dict[str, Any] = field(default_factory=dict)

    def include(self, other: "Structure", prefix: str) -> None:
        """Adds what a layout must allow for in a frozen model, whose paths start with `prefix`."""
        self.stacks += [tuple(prefix + path for path in stack) for stack in other.stacks]
        self.divided |= other.divided
        self.patterns |= {prefix + path: x for path, x in other.patterns.items()}
        self.pretrained |= {prefix + path: x for path, x in other.pretrained.items()}


_observed: contextvars.ContextVar[Structure] = contextvars.ContextVar("structure")


@contextlib.contextmanager
def observed_structure() -> Iterator[Structure]:
    """Gives a structure that layers fill in while a model is traced."""
    token = _observed.set(Structure())
    try:
        yield _observed.get()
    finally:
        _observed.reset(token)


def structure() -> Structure:
    """The structure that layers add to. If nothing observes, it is thrown away."""
    return _observed.get(None) or Structure()
