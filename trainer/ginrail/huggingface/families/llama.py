"""Llama, and the families that differ from it in an option or two."""

from collections.abc import Callable
from typing import Any, ClassVar

from ginrail.huggingface.architecture import head_size_of, one_or_all, rotaries_of, windows_of
from ginrail.huggingface.families import rope
from ginrail.huggingface.families.base import Family
from ginrail.huggingface.families.settings import ConfigReader, activation_name
from ginrail.layers import DotProductAttention, RMSNorm, Rotary
from ginrail_models import DecoderLM

SLIDING, FULL = "sliding_attention", "full_attention"
OUTPUT_NORMS = {
    "blocks/N/attention/output_norm": "layers.N.post_attention_layernorm",
    "blocks/N/feed_forward/output_norm": "layers.N.post_feedforward_layernorm",
}


class Llama(Family):
    model_type, architecture = "llama", "LlamaForCausalLM"
    prefix, context_key = "model.", rope.CONTEXT
    activation_key = "hidden_act"
    modules: ClassVar = {
        "embedding": "embed_tokens",
        "blocks/N/attention/norm": "layers.N.input_layernorm",
        "blocks/N/attention/query": "layers.N.self_attn.q_proj",
        "blocks/N/attention/key": "layers.N.self_attn.k_proj",
        "blocks/N/attention/value": "layers.N.self_attn.v_proj",
        "blocks/N/attention/output": "layers.N.self_attn.o_proj",
        "blocks/N/attention/query_norm": "layers.N.self_attn.q_norm",
        "blocks/N/attention/key_norm": "layers.N.self_attn.k_norm",
        "blocks/N/feed_forward/norm": "layers.N.post_attention_layernorm",
        "blocks/N/feed_forward/gate": "layers.N.mlp.gate_proj",
        "blocks/N/feed_forward/up": "layers.N.mlp.up_proj",
        "blocks/N/feed_forward/down": "layers.N.mlp.down_proj",
        "norm": "norm",
    }

    def model(self, settings: ConfigReader) -> DecoderLM:
        settings.get(self.context_key)
        heads, width = settings.size("num_attention_heads"), settings.size("hidden_size")
        options: dict[str, Any] = {
            "vocab_size": settings.size("vocab_size"),
            "d_model": width,
            "d_ff": settings.size("intermediate_size"),
            "n_layers": settings.size("num_hidden_layers"),
            "n_heads": heads,
            "n_kv_heads": settings.size("num_key_value_heads", heads),
            "d_head": settings.size("head_dim", max(1, width // heads)),
            "rotary": self._rotary(settings),
            "norm": RMSNorm(float(settings.get("rms_norm_eps", 1e-6))),
            "activation": settings.activation(self.activation_key, "silu"),
            "tied": settings.require("tie_word_embeddings", False, True),
        }
        return DecoderLM(**options | self._own_options(settings))

    def config(self, model: DecoderLM) -> dict[str, Any]:
        return {
            "vocab_size": model.vocab_size,
            "hidden_size": model.d_model,
            "intermediate_size": model.d_ff,
            "num_hidden_layers": model.n_layers,
            "num_attention_heads": model.n_heads,
            "num_key_value_heads": model.n_kv_heads or model.n_heads,
            "head_dim": head_size_of(model),
            **self._rotary_config(model),
            "rms_norm_eps": getattr(model.norm, "epsilon", 1e-6),
            "hidden_act": activation_name(model.activation),
            "tie_word_embeddings": model.tied,
            **self._own_config(model),
        }

    def _rotary(self, settings: ConfigReader) -> Any:
        return rope.rotary_of(settings, rope.parameters_in(settings))

    def _rotary_config(self, model: DecoderLM) -> dict[str, Any]:
        return rope.config_of(first_rotary(model))

    def _own_options(self, settings: ConfigReader) -> dict[str, Any]:
        return {"bias": settings.require("mlp_bias", False, True), **bias_option(settings)}

    def _own_config(self, model: DecoderLM) -> dict[str, Any]:
        return {"mlp_bias": model.bias, **bias_config(model)}


class Mistral(Llama):
    model_type, architecture = "mistral", "MistralForCausalLM"
    defaults: ClassVar = {"sliding_window": 4096}

    def _own_options(self, settings: ConfigReader) -> dict[str, Any]:
        return {"attention": DotProductAttention(window=settings.get("sliding_window"))}

    def _own_config(self, model: DecoderLM) -> dict[str, Any]:
        return {"sliding_window": windows_of(model)[0]}


class Qwen2(Llama):
    model_type, architecture = "qwen2", "Qwen2ForCausalLM"

    def _own_options(self, settings: ConfigReader) -> dict[str, Any]:
        settings.require("use_mrope", False)
        return {"attention_bias": "qkv", "attention": self._patterns(settings)}

    def _own_config(self, model: DecoderLM) -> dict[str, Any]:
        windows = windows_of(model)
        own = {"use_sliding_window": any(windows), "max_window_layers": windows.count(None)}
        return own | windows_config(model)

    def _patterns(self, settings: ConfigReader) -> Any:
        window, first = settings.get("sliding_window", 4096), settings.get("max_window_layers", 28)
        window = window if settings.get("use_sliding_window") else None
        return patterns(sliding_layers(settings, lambda i: i >= first), window)


class Qwen3(Qwen2):
    model_type, architecture = "qwen3", "Qwen3ForCausalLM"

    def _own_options(self, settings: ConfigReader) -> dict[str, Any]:
        own = {"qk_norm": True, "d_head": settings.size("head_dim", 128)}
        return own | bias_option(settings) | {"attention": self._patterns(settings)}

    def _own_config(self, model: DecoderLM) -> dict[str, Any]:
        return super()._own_config(model) | bias_config(model)


class SmolLM3(Llama):
    model_type, architecture = "smollm3", "SmolLM3ForCausalLM"
    defaults: ClassVar = {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}

    def _rotary(self, settings: ConfigReader) -> Any:
        rotary = super()._rotary(settings)
        return one_or_all([bool(turns) and rotary for turns in self._turning(settings)])

    def _own_options(self, settings: ConfigReader) -> dict[str, Any]:
        settings.get("max_window_layers")  # Left over from Qwen2.
        turning, slides = self._turning(settings), settings.get("use_sliding_window")
        sliding = sliding_layers(settings, lambda i: slides and not turning[i])
        attention = patterns(sliding, settings.get("sliding_window"))
        return super()._own_options(settings) | {"attention": attention}

    def _own_config(self, model: DecoderLM) -> dict[str, Any]:
        turning = [int(bool(rotary)) for rotary in rotaries_of(model)]
        own = {"no_rope_layers": turning, "use_sliding_window": any(windows_of(model))}
        return super()._own_config(model) | own | windows_config(model)

    def _turning(self, settings: ConfigReader) -> list[int]:
        """Despite its name, `no_rope_layers` has a 1 for each layer with rotary positions."""
        count = settings.size("num_hidden_layers")
        period = settings.size("no_rope_layer_interval", 4)
        found = settings.get("no_rope_layers") or [(i + 1) % period for i in range(count)]
        if len(found) < count:
            raise settings.refusal("no_rope_layers", found)
        return found[:count]


class Olmo2(Llama):
    model_type, architecture = "olmo2", "Olmo2ForCausalLM"
    modules: ClassVar = Llama.modules | OUTPUT_NORMS
    defaults: ClassVar = {"rms_norm_eps": 1e-5}

    def _own_options(self, settings: ConfigReader) -> dict[str, Any]:
        return {"block_norms": "after", "qk_norm": "all_heads", **bias_option(settings)}

    def _own_config(self, model: DecoderLM) -> dict[str, Any]:
        return bias_config(model)


def first_rotary(model: DecoderLM) -> Rotary:
    return next(filter(None, rotaries_of(model)), Rotary())


def bias_option(settings: ConfigReader) -> dict[str, Any]:
    return {"attention_bias": "all" if settings.require("attention_bias", False, True) else "none"}


def bias_config(model: DecoderLM) -> dict[str, Any]:
    return {"attention_bias": model.attention_bias != "none"}


def sliding_layers(settings: ConfigReader, by_default: Callable[[int], Any]) -> list[bool]:
    """Whether each layer has a window."""
    layers = range(settings.size("num_hidden_layers"))
    kinds = settings.get("layer_types") or [SLIDING if by_default(i) else FULL for i in layers]
    if len(kinds) != len(layers) or set(kinds) - {SLIDING, FULL}:
        raise settings.refusal("layer_types", kinds)
    return [kind == SLIDING for kind in kinds]


def patterns(sliding: list[bool], window: int | None, soft_cap: float | None = None) -> Any:
    windows = [window if slides else None for slides in sliding]
    return one_or_all([DotProductAttention(window=x, soft_cap=soft_cap) for x in windows])


def windows_config(model: DecoderLM, unused: int | None = None) -> dict[str, Any]:
    windows = windows_of(model)
    return {
        "sliding_window": max(filter(None, windows), default=unused),
        "layer_types": [SLIDING if window else FULL for window in windows],
    }
