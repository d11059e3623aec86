"""Which results of a function depend on how its batch is divided, read from its trace.

The function is traced on a batch whose size has a prime factor that no other size has. So an
array's shape shows whether it still holds its examples apart, or has pooled them.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Literal, TypeVar

import jax
from jax.extend.core import Literal as Constant
from jax.extend.core import jaxprs_in_params

# examples: each element comes from one example.    index: it knows its examples' numbers.
# sum: linear in a sum over the examples at hand.   statistic: any other function of several.
# global: it read a sum over all devices.           noise: one key served all examples at hand.
Kind = Literal["examples", "index", "sum", "statistic", "global", "noise"]
# What a value depends on, and the scope in which each kind arose.
Origins = dict[Kind, str]

# The mapped axis of the trace, and the scopes of a chunk and of code that is taken at its word.
DEVICES, CHUNK, EXAMPLEWISE = "#devices", "#chunk", "#examplewise"

_SUMS = {"reduce_sum", "psum", "dot_general", "scatter-add"}
_NONLINEAR = {
    *("abs", "sign", "floor", "ceil", "round", "clamp", "max", "min", "rem"),
    *("eq", "ne", "gt", "ge", "lt", "le"),
    *("integer_pow", "pow", "square", "sqrt", "rsqrt", "cbrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "lgamma", "digamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    *("reduce_max", "reduce_min", "reduce_prod", "argmax", "argmin", "sort", "top_k"),
}
# Primitives that mix the elements along an axis, and the parameter that names it.
_ALONG_AN_AXIS = {"sort": "dimension", "rev": "dimensions"}
_ALONG_AN_AXIS |= dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"], "axis")
_CALLS = {"jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call"}

# Whether an `examplewise` function is running.
is_examplewise = ContextVar("is_examplewise", default=False)

F = TypeVar("F", bound=Callable[..., Any])


def examplewise(function: F) -> F:
    """Declares that no example's result depends on another, though the code lays them together.

    A layer that sorts all tokens of the batch by expert, and drops none, is such code. Without the
    declaration the Trainer takes it for a statistic of the batch, and won't divide the batch.

    Args:
        function: a function or method. Use it as a decorator.
    """
    return _examplewise_scope()(function)


@contextlib.contextmanager
def _examplewise_scope() -> Iterator[None]:
    token = is_examplewise.set(True)
    try:
        with jax.named_scope(EXAMPLEWISE):
            yield
    finally:
        is_examplewise.reset(token)


class Flow:
    """Follows origins through a jaxpr whose batch size is a multiple of `prime`."""

    def __init__(self, prime: int) -> None:
        self._prime = prime

    def through(self, jaxpr: Any, inputs: Sequence[Origins], scope: str = "") -> list[Origins]:
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Sequence[Any]) -> list[Origins]:
            return [{} if isinstance(x, Constant) else known.get(x, {}) for x in atoms]

        for equation in jaxpr.eqns:
            here, given = f"{scope}/{equation.source_info.name_stack}", read(equation.invars)
            if EXAMPLEWISE in here:
                found = [_joined(*given)] * len(equation.outvars)
            elif (inner := self._inside(equation, given, here)) is not None:
                found = [
                    self._by_shape(x, y.aval, here, "sum")
                    for x, y in zip(inner, equation.outvars, strict=True)
                ]
            else:
                found = [self._primitive(equation, given, y.aval, here) for y in equation.outvars]
            known.update(zip(equation.outvars, found, strict=True))
        return read(jaxpr.outvars)

    def _inside(self, equation: Any, given: list[Origins], here: str) -> list[Origins] | None:
        """For an equation that runs other jaxprs. A loop over examples counts as a primitive."""
        name, params = equation.primitive.name, equation.params
        bodies = list(jaxprs_in_params(params))
        if name in _CALLS:
            return self.through(bodies[0], given, here)
        if name == "cond":
            branches = [self.through(body, given[1:], here) for body in bodies]
            return [_joined(given[0], *each) for each in zip(*branches, strict=True)]
        if name == "scan" and params["length"] % self._prime:
            body = bodies[0]
            end = _unsliced(equation.invars, body.invars)
            carried = _unsliced(equation.outvars, body.outvars)
            return self._loop(body, given, slice(end - carried, end), here)
        if name == "while":
            test, body = jaxprs_in_params({x: params[x] for x in ("cond_jaxpr", "body_jaxpr")})
            of_test, of_body = given[: params["cond_nconsts"]], given[params["cond_nconsts"] :]
            carry = self._loop(body, of_body, slice(params["body_nconsts"], len(of_body)), here)
            # Every result depends on how many iterations there were.
            (answer,) = self.through(test, of_test + carry, here)
            return [_joined(answer, x) for x in carry]
        return None

    def _loop(self, body: Any, given: list[Origins], carry: slice, here: str) -> list[Origins]:
        """Follows the body again until the origins of its carry stop growing."""
        while True:
            found, before = self.through(body, given, here), given[carry]
            after = list(map(_joined, before, found))
            if after == before:
                return after + found[len(after) :]
            given = given[: carry.start] + after + given[carry.stop :]

    def _primitive(self, equation: Any, given: list[Origins], output: Any, here: str) -> Origins:
        name, origins = equation.primitive.name, _joined(*given)
        sums = ["sum" in x for x in given]
        if name == "psum" and DEVICES in equation.params["axes"]:
            return _changed(origins, "sum", "global", here)
        if (
            name in _NONLINEAR
            or (name in ("mul", "dot_general") and all(sums))
            or (name == "div" and sums[1])
        ):
            origins = _changed(origins, "sum", "statistic")
        if name == "random_bits" and self._has_examples(output.shape) and "index" not in origins:
            return _joined(origins, {"noise": here})
        if name in _ALONG_AN_AXIS and "examples" in origins:
            axes = jax.tree.leaves(equation.params[_ALONG_AN_AXIS[name]])
            if self._has_examples([output.shape[axis] for axis in axes]):
                return _joined(origins, {"statistic": here})
        return self._by_shape(origins, output, here, "sum" if name in _SUMS else "statistic")

    def _by_shape(self, origins: Origins, output: Any, here: str, pooled: Kind) -> Origins:
        """An output with no axis of examples has `pooled` them."""
        shape = getattr(output, "shape", ())
        if 0 in shape:
            return {}
        if not self._has_examples(shape):
            return _changed(origins, "examples", pooled, here)
        if "examples" in origins and math.prod(shape) % self._prime**2 == 0:  # Pairs of them.
            return _joined(origins, {"statistic": here})
        return _changed(origins, "sum", "statistic")

    def _has_examples(self, shape: Sequence[int]) -> bool:
        return math.prod(shape) % self._prime == 0


def _unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """How many of a scan's inputs or outputs have no axis of iterations. They come first."""
    return sum(x.aval.shape == y.aval.shape for x, y in zip(outer, inner, strict=True))


def _joined(*origins: Origins) -> Origins:
    """Their union. Each kind keeps the scope that the first of them gives it."""
    return {kind: place for each in reversed(origins) for kind, place in each.items()}


def _changed(origins: Origins, old: Kind, new: Kind, place: str | None = None) -> Origins:
    if old not in origins:
        return origins
    return _joined({k: x for k, x in origins.items() if k != old}, {new: place or origins[old]})
