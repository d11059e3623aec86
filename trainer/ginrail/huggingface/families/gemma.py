"""Gemma 2 and Gemma 3."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from ginrail.huggingface.architecture import (
    head_size_of,
    one_or_all,
    rotaries_of,
    soft_caps_of,
    windows_of,
)
from ginrail.huggingface.families import llama, rope
from ginrail.huggingface.families.base import Tensor, View
from ginrail.huggingface.families.llama import FULL, SLIDING
from ginrail.huggingface.families.settings import ConfigReader, activation_name
from ginrail.layers import Rotary
from ginrail_models import DecoderLM

_ATTENTION_CAP, _LOGIT_CAP = "attn_logit_softcapping", "final_logit_softcapping"
_OF_IMAGES = re.compile(r"vision_config|mm_tokens_per_image|(boi|eoi|image)_token_index")


class Gemma2(llama.Llama):
    model_type, architecture = "gemma2", "Gemma2ForCausalLM"
    activation_key = "hidden_activation"
    modules: ClassVar = {
        **llama.Llama.modules,
        **llama.OUTPUT_NORMS,
        "blocks/N/feed_forward/norm": "layers.N.pre_feedforward_layernorm",
    }
    defaults: ClassVar = {
        "vocab_size": 256_000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        _ATTENTION_CAP: 50.0,
        _LOGIT_CAP: 30.0,
    }

    def tensor(self, path: str) -> Tensor:
        """Its norms multiply by 1 + weight."""
        return super().tensor(path)._replace(shift=int(path.endswith("/scale")))

    def _own_options(self, settings: ConfigReader) -> dict[str, Any]:
        settings.require("use_bidirectional_attention", False, None)
        for key in ("hidden_act", "sliding_window_size"):  # Older names, which nothing reads.
            settings.get(key)
        caps = [x and float(x) for x in map(settings.get, (_ATTENTION_CAP, _LOGIT_CAP))]
        window = settings.get("sliding_window")
        return llama.bias_option(settings) | {
            "attention": llama.patterns(self._sliding(settings), window, caps[0]),
            "block_norms": "both",
            "embedding_scale": settings.size("hidden_size") ** 0.5,
            "attention_scale": float(settings.get("query_pre_attn_scalar")) ** -0.5,
            "logit_soft_cap": caps[1],
        }

    def _own_config(self, model: DecoderLM) -> dict[str, Any]:
        # vLLM knows the activation by this name alone.
        activation = activation_name(model.activation).replace("_new", "_pytorch_tanh")
        scale = model.attention_scale or head_size_of(model) ** -0.5
        return {
            **llama.bias_config(model),
            **llama.windows_config(model, unused=4096),
            **dict.fromkeys(["hidden_act", "hidden_activation"], activation),
            "query_pre_attn_scalar": max(1, round(scale**-2)),
            _ATTENTION_CAP: soft_caps_of(model)[0],
            _LOGIT_CAP: model.logit_soft_cap and float(model.logit_soft_cap),
        }

    def _sliding(self, settings: ConfigReader) -> list[bool]:
        return llama.sliding_layers(settings, lambda i: (i + 1) % 2)


class Gemma3Text(Gemma2):
    model_type, architecture = "gemma3_text", "Gemma3ForCausalLM"
    defaults: ClassVar = Gemma2.defaults | {
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
        _ATTENTION_CAP: None,
        _LOGIT_CAP: None,
    }

    def _rotary(self, settings: ConfigReader) -> Any:
        """The layers with a window have settings of their own."""
        both = settings.within(settings.get("rope_parameters") or {})
        both.require("rope_type", "default")
        full, local = (
            {"rope_theta": settings.get(base)} | (both.get(kind) or {})
            for base, kind in [("rope_theta", FULL), ("rope_local_base_freq", SLIDING)]
        )
        both.require_all_read()
        full |= settings.get("rope_scaling") or {}
        sliding = self._sliding(settings)
        return one_or_all([rope.rotary_of(settings, local if x else full) for x in sliding])

    def _rotary_config(self, model: DecoderLM) -> dict[str, Any]:
        found = dict(zip(map(bool, windows_of(model)), rotaries_of(model), strict=True))
        full, local = (rope.config_of(found.get(x) or Rotary()) for x in (False, True))
        both = {FULL: full["rope_parameters"], SLIDING: local["rope_parameters"]}
        return full | {"rope_parameters": both, "rope_local_base_freq": local["rope_theta"]}

    def _own_options(self, settings: ConfigReader) -> dict[str, Any]:
        settings.require(_ATTENTION_CAP, None)  # transformers ignores it, and others don't.
        return super()._own_options(settings) | {"qk_norm": True}

    def _own_config(self, model: DecoderLM) -> dict[str, Any]:
        period = [*windows_of(model), None].index(None) + 1
        return super()._own_config(model) | {_ATTENTION_CAP: None, "sliding_window_pattern": period}

    def _sliding(self, settings: ConfigReader) -> list[bool]:
        period = settings.size("sliding_window_pattern")
        return llama.sliding_layers(settings, lambda i: (i + 1) % period)


class Gemma3(Gemma3Text):
    """The text model within one that also sees images. It is exported as `Gemma3Text`."""

    model_type, architecture = "gemma3", "Gemma3ForConditionalGeneration"
    prefix = "model.language_model."

    def settings(self, name: str, config: Mapping[str, Any]) -> ConfigReader:
        outer = {k: x for k, x in config.items() if x is not None and not _OF_IMAGES.fullmatch(k)}
        return super().settings(name, dict(outer.pop("text_config", {})) | outer)

    def views(self, name: str, shape: list[int]) -> dict[str, View]:
        if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", name):
            return {}
        return super().views(re.sub(r"^((language_)?model\.)+", "", name), shape)

    def _own_options(self, settings: ConfigReader) -> dict[str, Any]:
        settings.require(_LOGIT_CAP, None)  # As for the other cap.
        return super()._own_options(settings)
