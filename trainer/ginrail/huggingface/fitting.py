"""Finding the family of transformers that computes what one of our models does."""

import re
from dataclasses import is_dataclass, replace
from typing import Any

from ginrail.base.errors import UsageError
from ginrail.core.frame import ByPath
from ginrail.huggingface.architecture import architecture_of, one_or_all
from ginrail.huggingface.families import FAMILIES, Family, model_of
from ginrail.layers import Experts, FeedForward, LayerNorm, LearntPositions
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
    found, layers = [], by_layer(model, "feed_forward")
    experts = [layer if type(layer) is Experts else None for layer in layers]
    for layer in layers:
        if layer is None:
            found.append({name: getattr(model, name) for name in FEED_FORWARD})
        elif type(layer) is FeedForward:
            found.append({name: getattr(layer, own) for name, own in FEED_FORWARD.items()})
    if len(found) != experts.count(None) or found != found[:1] * len(found):
        raise UsageError(
            "transformers needs the same FeedForward in every layer without Experts, and "
            "DecoderLM.feed_forward has something else. Export it without --format=hf."
        )
    return replace(model, feed_forward=one_or_all(experts), **(found[0] if found else {}))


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
        if family.model_type == "gemma3":
            continue  # It has weights for images too.
        config = {"model_type": family.model_type, **family.config(model)}
        if base and not is_other:
            config |= family.inherited(base.config, model)
        theirs = architecture_of(model_of("The export", config))
        different = [name for name in ours if ours[name] != theirs.get(name, ours[name])]
        misfits = [name for name in different if not _zeros_fill(name, ours[name], theirs[name])]
        reasons = [_contrast(name, ours[name], theirs[name]) for name in misfits]
        is_unlike = (ours["feed_forward"] is None) != (theirs["feed_forward"] is None)
        distance = is_unlike, len(misfits), is_other, len(different)
        choices.append((distance, family, config, reasons))
    _, family, config, reasons = min(choices, key=lambda choice: choice[0])
    if reasons:
        raise UsageError(
            f"The model fits no family of transformers. The nearest is {family.model_type}, but "
            f"{'; '.join(reasons)}. Export it without --format=hf."
        )
    return family, config


def _contrast(name: str, ours: Any, theirs: Any) -> str:
    """Of two that differ, the smallest part that shows it."""
    if isinstance(ours, list):
        others = theirs if isinstance(theirs, list) else [theirs] * len(ours)
        i = next(i for i, x in enumerate(ours) if x != others[i])
        return _contrast(f"{name}[{i}]", ours[i], others[i])
    if is_dataclass(ours) and type(ours) is type(theirs):
        own = next(k for k, x in vars(ours).items() if x != getattr(theirs, k))
        return _contrast(f"{name}.{own}", getattr(ours, own), getattr(theirs, own))
    return f"{name} is {str(ours)[:90]}, not {str(theirs)[:90]}"


def _zeros_fill(option: str, ours: Any, theirs: Any) -> bool:
    return option in _BIASES and _BIASES[option].index(ours) <= _BIASES[option].index(theirs)
