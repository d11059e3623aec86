"""A config's rotary settings. transformers 5 moved rope_theta and rope_scaling into
rope_parameters, so both forms are read and written."""

import math
from collections.abc import Mapping
from typing import Any

from ginrail.huggingface.families.settings import ConfigReader
from ginrail.layers import Rotary

ORIGINAL, CONTEXT = "original_max_position_embeddings", "max_position_embeddings"
FRACTION = "partial_rotary_factor"
# Their names for the scalings that most families take, and ours.
SCALINGS = {"default": "none", "linear": "linear", "llama3": "llama3", "yarn": "yarn"}
# By scaling: their names for its numbers, and ours.
_NUMBERS = {
    "none": {},
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "low_freq_factor": "low_frequency_factor",
        "high_freq_factor": "high_frequency_factor",
    },
    "yarn": {x: x for x in ("factor", "beta_slow", "beta_fast", "attention_factor")},
    "longrope": {"attention_factor": "attention_factor"},
}
_OPTIONAL = "beta_slow", "beta_fast", "attention_factor"


def parameters_in(settings: ConfigReader) -> dict[str, Any]:
    settings.require("rope_interleaved", False)
    found = {"rope_theta": settings.get("rope_theta", 10_000.0), FRACTION: settings.get(FRACTION)}
    return found | (settings.get("rope_parameters") or {}) | (settings.get("rope_scaling") or {})


def rotary_of(
    settings: ConfigReader,
    parameters: Mapping[str, Any],
    scalings: Mapping[str, str] = SCALINGS,
    may_be_partial: bool = False,
) -> Rotary:
    own, original = settings.within(parameters), settings.get(ORIGINAL)
    scaling = scalings[own.require("rope_type", own.require("type", *scalings), *scalings)]
    fraction = own.get(FRACTION) if may_be_partial else own.require(FRACTION, 1, None)
    options: dict[str, Any] = {"base": float(own.get("rope_theta")), "scaling": scaling}
    for theirs, ours in _NUMBERS[scaling].items():
        if own.get(theirs) or theirs not in _OPTIONAL:
            options[ours] = float(own.get(theirs))
    if scaling not in ("none", "linear"):
        own_original = own.size(ORIGINAL, original or settings.get(CONTEXT))
        options["original_max_len"] = original = int(original or own_original)
    if scaling == "yarn":
        own.require("truncate", True)
    if scaling == "longrope":
        own.get("long_factor")  # It applies only past `original` tokens, which Rotary refuses.
        options["short_factors"] = tuple(map(float, own.get("short_factor")))
        stretch = max(own.get("factor") or settings.size(CONTEXT) / original, 1)
        options.setdefault("attention_factor", math.sqrt(1 + math.log(stretch, original)))
    own.require_all_read()
    return Rotary(**options, fraction=float(fraction or 1))


def config_of(rotary: Rotary, scalings: Mapping[str, str] = SCALINGS) -> dict[str, Any]:
    """Without its scaling, if that is none of these."""
    scaling: dict[str, Any] = {}
    if rotary.scaling != "none" and rotary.scaling in scalings.values():
        numbers = {theirs: getattr(rotary, x) for theirs, x in _NUMBERS[rotary.scaling].items()}
        scaling = {"rope_type": rotary.scaling} | {k: float(x) for k, x in numbers.items() if x}
        if rotary.scaling != "linear":
            scaling[ORIGINAL] = rotary.original_max_len
        if rotary.scaling == "longrope":
            scaling |= {key: list(rotary.short_factors) for key in ("short_factor", "long_factor")}
    base = {"rope_theta": float(rotary.base)}
    both = {"rope_parameters": {"rope_type": "default", **base, **scaling}, **base}
    return both | ({"rope_scaling": scaling} if scaling else {})
