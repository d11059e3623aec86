"""Each family's config keys and weight names, used in both directions."""

from collections.abc import Mapping
from typing import Any

from ginrail.base.errors import UsageError
from ginrail.huggingface.architecture import rotaries_of
from ginrail.huggingface.families.base import HEAD, Family, Tensor
from ginrail.huggingface.families.experts import Mixtral, Qwen3Moe
from ginrail.huggingface.families.gemma import Gemma2, Gemma3, Gemma3Text
from ginrail.huggingface.families.gpt2 import GPT2
from ginrail.huggingface.families.llama import Llama, Mistral, Olmo2, Qwen2, Qwen3, SmolLM3
from ginrail.huggingface.families.phi import Phi3
from ginrail_models import DecoderLM

__all__ = ["FAMILIES", "GPT2", "HEAD", "Family", "Tensor", "family_of", "model_of", "most_tokens"]

# An export takes the first that fits.
_IN_ORDER: list[Family] = [Llama(), Mistral(), Qwen2(), Qwen3(), GPT2(), SmolLM3(), Olmo2(), Phi3()]
_IN_ORDER += Gemma2(), Gemma3Text(), Gemma3(), Mixtral(), Qwen3Moe()
FAMILIES = {x.model_type: x for x in _IN_ORDER}


def family_of(name: str, config: Mapping[str, Any]) -> Family:
    if (model_type := config.get("model_type")) not in list(FAMILIES):
        raise UsageError(
            f"{name} is of the family '{model_type}'. ginrail reads {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def model_of(name: str, config: Mapping[str, Any]) -> DecoderLM:
    family = family_of(name, config)
    try:
        model = family.model(settings := family.settings(name, config))
    except UsageError:
        raise
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{name}: Its config.json has a value of the wrong type ({error})."
        ) from None
    settings.require_all_read()
    return model


def most_tokens(name: str, config: Mapping[str, Any]) -> int:
    family, model = family_of(name, config), model_of(name, config)
    stated = family.settings(name, config).get(family.context_key) or 1024
    for rotary in filter(None, rotaries_of(model)):
        if rotary.scaling == "longrope":
            return rotary.original_max_len
        if rotary.scaling == "yarn":  # Those who turn it on mostly leave the old length.
            return max(stated, int(rotary.factor * rotary.original_max_len))
    return stated
