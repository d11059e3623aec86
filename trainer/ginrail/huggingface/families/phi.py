"""Phi-3 and Phi-4, whose projections are fused."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ginrail.huggingface.families import rope
from ginrail.huggingface.families.llama import Llama, Mistral, first_rotary
from ginrail.huggingface.families.settings import ConfigReader
from ginrail.layers import DotProductAttention, Rotary
from ginrail_models import DecoderLM

_SCALINGS = {"default": "none"} | dict.fromkeys(["longrope", "su", "yarn"], "longrope")


class Phi3(Mistral):
    model_type, architecture = "phi3", "Phi3ForCausalLM"
    modules: ClassVar = Llama.modules | {
        "blocks/N/attention/query": "layers.N.self_attn.qkv_proj",
        "blocks/N/attention/key": "layers.N.self_attn.qkv_proj",
        "blocks/N/attention/value": "layers.N.self_attn.qkv_proj",
        "blocks/N/feed_forward/gate": "layers.N.mlp.gate_up_proj",
        "blocks/N/feed_forward/up": "layers.N.mlp.gate_up_proj",
    }
    defaults: ClassVar = {"rms_norm_eps": 1e-5, rope.CONTEXT: 4096, rope.ORIGINAL: 4096}

    def inherited(self, base: Mapping[str, Any], model: DecoderLM) -> dict[str, Any]:
        """How it reads the long texts that we refuse."""
        scaling = base.get("rope_scaling") or base.get("rope_parameters") or {}
        if first_rotary(model).scaling != "longrope" or "long_factor" not in scaling:
            return {}
        keys = "rope_scaling", "rope_parameters", "sliding_window", rope.CONTEXT
        return {key: base.get(key, self.defaults.get(key)) for key in keys}

    def _rotary(self, settings: ConfigReader) -> Rotary:
        parameters = rope.parameters_in(settings)
        return rope.rotary_of(settings, parameters, _SCALINGS, may_be_partial=True)

    def _rotary_config(self, model: DecoderLM) -> dict[str, Any]:
        rotary = first_rotary(model)
        config = rope.config_of(rotary, _SCALINGS) | {rope.FRACTION: rotary.fraction}
        if rotary.scaling == "longrope":
            config |= dict.fromkeys([rope.ORIGINAL, rope.CONTEXT], rotary.original_max_len)
        return config

    def _own_options(self, settings: ConfigReader) -> dict[str, Any]:
        # Its repositories still have the code that transformers took over, and that code's keys.
        code = dict(settings.get("auto_map") or {}).get("AutoModelForCausalLM")
        if code and not str(code).endswith(f"modeling_phi3.{self.architecture}"):
            raise settings.refusal("auto_map", code)
        for key in ("attention_bias", "mlp_bias", "lm_head_bias"):
            settings.require(key, False)
        for key in ("full_attn_mod", "interpolate_factor"):
            settings.require(key, 1)
        rotary, window = self._rotary(settings), settings.get("sliding_window")
        if rotary.scaling == "longrope" and window and window >= rotary.original_max_len:
            window = None  # It hides nothing, and decoding's cache would be as long.
        return {"attention": DotProductAttention(window=window)}
