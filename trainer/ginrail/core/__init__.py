"""The functional core: code that asks for variables and keys becomes a pair of pure functions."""

from ginrail.core.frame import (
    compute_dtype,
    decode_capacity,
    is_initializing,
    mean_over_devices,
    mode,
    padding_token,
)
from ginrail.core.gradient_check import check_gradients
from ginrail.core.keys import example_keys, next_key, random_bits
from ginrail.core.naming import Layer, child
from ginrail.core.pooling import examplewise
from ginrail.core.sequences import splittable
from ginrail.core.terms import add_loss, log_metric
from ginrail.core.transformed import Transformed, Variables, transform
from ginrail.core.transforms.chunks import scan_chunks
from ginrail.core.transforms.control_flow import cond, fori_loop, scan, switch, while_loop
from ginrail.core.transforms.lifted import (
    custom_backward,
    eval_shape,
    grad,
    jit,
    remat,
    value_and_grad,
)
from ginrail.core.transforms.mapping import per_example, vmap
from ginrail.core.transforms.stacking import scan_layers
from ginrail.core.variables import constant, control, param, remember, set_state, state

__all__ = [
    "Layer",
    "Transformed",
    "Variables",
    "add_loss",
    "check_gradients",
    "child",
    "compute_dtype",
    "cond",
    "constant",
    "control",
    "custom_backward",
    "decode_capacity",
    "eval_shape",
    "example_keys",
    "examplewise",
    "fori_loop",
    "grad",
    "is_initializing",
    "jit",
    "log_metric",
    "mean_over_devices",
    "mode",
    "next_key",
    "padding_token",
    "param",
    "per_example",
    "random_bits",
    "remat",
    "remember",
    "scan",
    "scan_chunks",
    "scan_layers",
    "set_state",
    "splittable",
    "state",
    "switch",
    "transform",
    "value_and_grad",
    "vmap",
    "while_loop",
]
