"""Finding the family of transformers that computes what one of our models does."""

import re
from dataclasses import replace
from typing import Any

from ginrail.base.errors import UsageError
from ginrail.core.frame import ByPath
from ginrail.huggingface.families import FAMILIES, Family, architecture_of, model_of
from ginrail.layers import FeedForward, LayerNorm, LearntPositions
from ginrail.runs.base_models import BaseModel
from ginrail_models import DecoderLM, TransformerLM
from ginrail_models.blocks import FEED_FORWARD, by_layer

# Of a model's options, those that zeros can make up for: from fewer biases to more.
_BIASES: dict[str, list[Any]] = {"bias": [False, True], "attention_bias": ["none", "qkv", "all"]}


def as_decoder(model: Any, params: ByPath) -> tuple[DecoderLM, ByPath]:
    if type(model) is DecoderLM:
        return model, params
    if type(model) is not TransformerLM:
        name = getattr(model, "__name__", type(model).__name__)
        raise UsageError(
            f"transformers has no family with {name}'s architecture. --format=hf takes DecoderLM "
            "and TransformerLM; export this run without it."
        )
    if "head/bias" in params:
        raise UsageError(
            "No family has a bias in its head. Set TransformerLM.tied, or unset its bias."
        )
    shared = {name: x for name, x in vars(model).items() if name in vars(DecoderLM())}
    positions = None if model.rotary else LearntPositions(model.max_len)
    decoder = DecoderLM(**shared, positions=positions, norm=LayerNorm(), gated=False)

    def renamed(path: str) -> str:
        return re.sub(r"^blocks/(?=norm|positions)", "", path).replace("_norm/", "/norm/")

    return decoder, {renamed(path): x for path, x in params.items()}


def _with_default_feed_forward(model: DecoderLM) -> DecoderLM:
    """The same function, by the options that the families have."""
    found = []
    for layer in by_layer(model, "feed_forward"):
        if layer is None:
            found.append({name: getattr(model, name) for name in FEED_FORWARD})
        elif type(layer) is FeedForward:
            found.append({name: getattr(layer, own) for name, own in FEED_FORWARD.items()})
    if not found or found != found[:1] * model.n_layers:
        raise UsageError(
            "transformers needs the same FeedForward in every layer, and DecoderLM.feed_forward "
            "has something else. Export it without --format=hf."
        )
    return replace(model, feed_forward=None, **found[0])


def fitting_family(model: DecoderLM, base: BaseModel | None) -> tuple[Family, dict[str, Any]]:
    """The one that the run started from if it fits, or else the one that needs fewest zeros."""
    model = _with_default_feed_forward(model)
    ours, choices = architecture_of(model), []
    if isinstance(model.norm, LayerNorm):
        ours["norm"] = replace(model.norm, bias=True)
    for family in FAMILIES.values():
        is_other = base is None or base.config["model_type"] != family.model_type
        if is_other and family.model_type == "qwen2":
            continue  # There AutoTokenizer splits text as Qwen does, whatever the files say.
        config = {"model_type": family.model_type, **family.config(model)}
        theirs = architecture_of(model_of("The export", config))
        different = [name for name in ours if ours[name] != theirs[name]]
        misfits = [name for name in different if not _zeros_fill(name, ours[name], theirs[name])]
        reasons = [
            f"{name} is {str(ours[name])[:90]}, not {str(theirs[name])[:90]}" for name in misfits
        ]
        choices.append(((len(misfits), is_other, len(different)), family, config, reasons))
    _, family, config, reasons = min(choices, key=lambda choice: choice[0])
    if reasons:
        raise UsageError(
            f"The model fits no family of transformers. The nearest is {family.model_type}, but "
            f"{'; '.join(reasons)}. Export it without --format=hf."
        )
    return family, config


def _zeros_fill(option: str, ours: Any, theirs: Any) -> bool:
    return option in _BIASES and _BIASES[option].index(ours) <= _BIASES[option].index(theirs)
