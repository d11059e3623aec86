"""Counting the floating-point operations of matrix products and convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params, primitives
from jax.interpreters.partial_eval import dce_jaxpr

# cuDNN's kernels, and how many products of queries by keys by features each makes.
_CUDNN_PRODUCTS = {"dot_product_attention_fwd": 2, "dot_product_attention_bwd": 5}


def without_dead_code(jaxpr: Any) -> Any:
    """As the compiler leaves it. A step with added losses traces a pass just for their weights."""
    return dce_jaxpr(_with_plain_calls(jaxpr), [True] * len(jaxpr.outvars))[0]


def _with_plain_calls(x: Any) -> Any:
    """JAX takes all inputs of a `custom_jvp`, such as a chunked loss, to be used. XLA doesn't."""
    if not isinstance(x, Jaxpr):
        return x.replace(jaxpr=_with_plain_calls(x.jaxpr)) if isinstance(x, ClosedJaxpr) else x
    equations = []
    for equation in x.eqns:
        primitive, params = equation.primitive, equation.params
        if primitive is primitives.custom_jvp_call_p:
            primitive, params = primitives.closed_call_p, {"call_jaxpr": params["call_jaxpr"]}
        params = {name: _with_plain_calls(value) for name, value in params.items()}
        equations.append(equation.replace(primitive=primitive, params=params))
    return x.replace(eqns=equations)


def count_flops(jaxpr: Any, within: str = "") -> int:
    """Over all devices, and `within` a named scope if one is given.

    XLA's own count takes a loop's body once, so a stack as one layer.
    """
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        is_within = not within or within in str(equation.source_info.name_stack)
        inner = [count_flops(x, "" if is_within else within) for x in jaxprs_in_params(params)]
        total += max(inner) if name == "cond" else _times(equation) * sum(inner)
        total += _own_flops(equation) if is_within else 0
    return total


def backward_flops(jaxpr: Any, trained: Sequence[bool], outside: str) -> int:
    """From a forward pass, given which of its inputs are `trained`, and `outside` a named scope.

    A product is made once more for each factor that depends on a trained input.
    """
    return _backward(jaxpr, trained, outside)[0]


def _backward(jaxpr: Any, inputs: Sequence[bool], outside: str) -> tuple[int, list[bool]]:
    """Also which outputs have a gradient. A branch or a loop's body takes the last `inputs`."""
    total = 0
    live = {id(x) for x, is_live in zip(jaxpr.invars[::-1], inputs[::-1], strict=False) if is_live}
    for equation in jaxpr.eqns:
        name, flags = equation.primitive.name, [id(x) in live for x in equation.invars]
        is_stopped = name == "stop_gradient" or outside in str(equation.source_info.name_stack)
        if is_stopped or not any(flags):
            continue
        flops, outputs = _backward_of(equation, flags, outside)
        total += flops
        live |= {
            id(x)
            for x, is_live in zip(equation.outvars, outputs, strict=True)
            if is_live and jnp.issubdtype(x.aval.dtype, jnp.inexact)
        }
    return total, [id(x) in live for x in jaxpr.outvars]


def _backward_of(equation: Any, flags: list[bool], outside: str) -> tuple[int, list[bool]]:
    name, params, outputs = equation.primitive.name, equation.params, equation.outvars
    called = {"body": params["body_jaxpr"]} if name == "while" else params
    bodies: list[Any] = list(jaxprs_in_params(called))
    if not bodies or any(len(body.outvars) != len(outputs) for body in bodies):
        within = _times(equation) * sum(map(count_flops, bodies))  # as in a kernel
        return sum(flags[:2]) * _own_flops(equation) + 2 * within, [True] * len(outputs)
    if name in ("scan", "while"):
        # The carry is what has no axis of iterations: the first outputs, and the last such inputs.
        body = bodies[0]
        pairs = zip(equation.invars[::-1], body.invars[::-1], strict=False)
        end = len(flags) - sum(a.aval.ndim != b.aval.ndim for a, b in pairs)
        count = sum(a.aval.ndim == b.aval.ndim for a, b in zip(outputs, body.outvars, strict=True))
        while True:
            flops, given = _backward(body, flags, outside)
            carry = [a or b for a, b in zip(flags[end - count : end], given, strict=False)]
            if carry == flags[end - count : end]:
                return _times(equation) * flops, carry + given[count:]
            flags[end - count : end] = carry
    costs, each = zip(*(_backward(body, flags, outside) for body in bodies), strict=True)
    return _times(equation) * max(costs), list(map(any, zip(*each, strict=True)))


def _times(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "pallas_call":
        return math.prod(params["grid_mapping"].grid)
    return params["mesh"].size if name == "shard_map" else params.get("length", 1)


def _own_flops(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (summed, _), _ = params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
        return 2 * depth * equation.outvars[0].aval.size
    if name == "ragged_dot_general":
        # Each element on the left meets the columns of one expert alone.
        numbers = params["ragged_dot_dimension_numbers"]
        (_, summed), (_, batch) = numbers.dot_dimension_numbers
        left, right = (x.aval for x in equation.invars[:2])
        others = *summed, *batch, *numbers.rhs_group_dimensions
        return 2 * left.size * right.size // math.prod(right.shape[axis] for axis in others)
    if name == "conv_general_dilated":
        kernel, outputs = equation.invars[1].aval, params["dimension_numbers"].rhs_spec[0]
        return 2 * kernel.size // kernel.shape[outputs] * equation.outvars[0].aval.size
    if products := _CUDNN_PRODUCTS.get(name.removesuffix("_wrapper")):
        q, k = (x.aval for x in equation.invars[:2])
        return 2 * products * q.size * min(k.shape[1], params["sliding_window_length"] or math.inf)
    return 0
