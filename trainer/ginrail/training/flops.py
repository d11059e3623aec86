"""Counting the floating-point operations of matrix products and convolutions."""

import math
from typing import Any

from jax.extend.core import jaxprs_in_params

# cuDNN's kernels, and how many products of queries by keys by features each makes.
_CUDNN_PRODUCTS = {"dot_product_attention_fwd": 2, "dot_product_attention_bwd": 5}


def count_flops(jaxpr: Any) -> int:
    """Over all devices. XLA's own count takes a loop's body once, so a stack as one layer."""
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            (summed, _), _ = params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * equation.outvars[0].aval.size
        elif name == "conv_general_dilated":
            kernel, outputs = equation.invars[1].aval, params["dimension_numbers"].rhs_spec[0]
            total += 2 * kernel.size // kernel.shape[outputs] * equation.outvars[0].aval.size
        elif products := _CUDNN_PRODUCTS.get(name.removesuffix("_wrapper")):
            q, k = (x.aval for x in equation.invars[:2])
            total += 2 * products * q.size * k.shape[1]
        times = params["mesh"].size if name == "shard_map" else params.get("length", 1)
        if name == "pallas_call":
            times = math.prod(params["grid_mapping"].grid)
        inner = [count_flops(part) for part in jaxprs_in_params(params)]
        total += max(inner) if name == "cond" else sum(times * count for count in inner)
    return total
