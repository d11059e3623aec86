"""The functional core: code that asks for variables and keys becomes a pair of pure functions."""

from ginrail.core.chunks import scan_chunks
from ginrail.core.control_flow import remat, scan
from ginrail.core.frame import (
    compute_dtype,
    decode_capacity,
    is_initializing,
    mean_over_devices,
    mode,
)
from ginrail.core.keys import example_keys, next_key, random_bits
from ginrail.core.naming import Layer, child
from ginrail.core.transformed import Transformed, Variables, transform
from ginrail.core.variables import constant, control, param, remember, set_state, state

__all__ = [
    "Layer",
    "Transformed",
    "Variables",
    "child",
    "compute_dtype",
    "constant",
    "control",
    "decode_capacity",
    "example_keys",
    "is_initializing",
    "mean_over_devices",
    "mode",
    "next_key",
    "param",
    "random_bits",
    "remat",
    "remember",
    "scan",
    "scan_chunks",
    "set_state",
    "state",
    "transform",
]
