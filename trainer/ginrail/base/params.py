"""What a parameter says of itself, for layouts and optimizers to read.

It lies among the model's constants, and so follows the parameter into stacks, companions and
checkpoints.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from ginrail.base.axes import EXPERT

Role = Literal["input", "hidden", "output", "vector"]
Axes = Sequence[str | None]

# A layer's constant: how many of its experts a token visits.
TOP_K = "#top_k"


class ParamInfo(NamedTuple):
    axes: tuple[str | None, ...] = ()
    role: Role | None = None
    # Under muP: its fan-in and fan-out as multiples of the base model's, and a multiplier of its
    # layer's output that is folded into it.
    wider_in: float = 1
    wider_out: float = 1
    multiplier: float = 1

    @property
    def has_experts(self) -> bool:
        """Whether independent parameters lie along its first axis."""
        return self.axes[:1] == (EXPERT,)

    @property
    def is_scaled(self) -> bool:
        return (self.wider_in, self.wider_out, self.multiplier) != (1, 1, 1)

    def is_matrix(self, ndim: int) -> bool:
        """Or a convolution's kernel. Of a stack of experts, whether each is."""
        return self.role != "vector" and (len(self.axes) or ndim) - self.has_experts > 1


# (path, shape, info, initializer) -> the info and the initializer that a new parameter gets
Parametrization = Callable[[str, tuple[int, ...], ParamInfo, Any], tuple[ParamInfo, Any]]
parametrization: ContextVar[Parametrization | None] = ContextVar("parametrization", default=None)


def info_key(path: str) -> str:
    return f"{path}#info"


def info_of(constants: Mapping[str, Any], path: str) -> ParamInfo:
    return ParamInfo(*constants.get(info_key(path), ()))


def count_active(shapes: Mapping[str, Sequence[int]], constants: Mapping[str, Any]) -> int:
    """The parameters, without those of the experts that a token doesn't visit."""

    def active(path: str, shape: Sequence[int]) -> int:
        top_k = constants.get("/".join([*path.split("/")[:-2], TOP_K]))
        if top_k and EXPERT in info_of(constants, path).axes:
            return top_k * math.prod(shape[1:])
        return math.prod(shape)

    return sum(active(path, shape) for path, shape in shapes.items())
