"""What a parameter says of itself, for layouts and optimizers to read.

It lies among the model's constants, and so follows the parameter into stacks, companions and
checkpoints.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

Role = Literal["input", "hidden", "output", "vector"]
Axes = Sequence[str | None]

# The name of a first axis along which independent parameters lie.
EXPERT = "expert"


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
