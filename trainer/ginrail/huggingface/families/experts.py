"""Mixtures of experts: Mixtral and Qwen3-MoE."""

import re
from dataclasses import replace
from typing import Any, ClassVar

from ginrail.huggingface.architecture import one_or_all, renormalizes, windows_of
from ginrail.huggingface.families import llama
from ginrail.huggingface.families.base import View
from ginrail.huggingface.families.settings import ConfigReader, activation_name
from ginrail.layers import Experts, Router
from ginrail_models import DecoderLM
from ginrail_models.blocks import by_layer

_OURS = "blocks/N/feed_forward/layer"
# transformers 5 can save all of a layer's experts in two tensors, each of which has these of ours.
_STACKS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


def _modules(block: str, **experts: str) -> dict[str, str]:
    found = {f"{_OURS}/{k}": f"layers.N.{block}.experts.{{}}.{x}" for k, x in experts.items()}
    return llama.Llama.modules | found | {f"{_OURS}/router": f"layers.N.{block}.gate"}


class Sparse(llama.Llama):
    count_key: str
    hidden_key: str

    def model(self, settings: ConfigReader) -> DecoderLM:
        model = super().model(settings)
        layers = self._feed_forwards(settings, model)
        if None not in layers:  # These two would have no effect, and DecoderLM would say so.
            model = replace(model, d_ff=DecoderLM.d_ff, activation=DecoderLM.activation)
        return replace(model, feed_forward=one_or_all(layers))

    def config(self, model: DecoderLM) -> dict[str, Any]:
        experts = _first_experts(model)
        return super().config(model) | {
            self.count_key: experts.n_experts,
            self.hidden_key: experts.hidden,
            "num_experts_per_tok": experts.top_k,
            "hidden_act": activation_name(experts.activation),
        }

    def views(self, name: str, shape: list[int]) -> dict[str, View]:
        found = re.fullmatch(r".*layers\.(\d+)\.mlp\.(gate\.weight|experts\.(\w+))", name)
        if not found or (found[3] and (found[3] not in _STACKS or len(shape) != 3)):
            return super().views(name, shape)
        ours = _OURS.replace("N", found[1])
        if not found[3]:
            return {self.tensor(f"{ours}/router/kernel").name: View(shape)}
        parts = [self.tensor(f"{ours}/{x}/kernel") for x in _STACKS[found[3]]]
        rows = [(shape[1] + i) // len(parts) for i in range(len(parts))]
        return {
            part.of_expert(expert).name: View([rows[i], shape[2]], expert, i * rows[0])
            for expert in range(shape[0])
            for i, part in enumerate(parts)
        }

    def _feed_forwards(self, settings: ConfigReader, model: DecoderLM) -> list[Experts | None]:
        return [self._experts(settings, model, renormalize=True)]

    def _experts(self, settings: ConfigReader, model: DecoderLM, renormalize: bool) -> Experts:
        return Experts(
            settings.size(self.hidden_key),
            settings.size("num_local_experts", settings.get("num_experts")),
            settings.size("num_experts_per_tok"),
            # By default, transformers fine-tunes with no balancing loss either.
            router=Router(renormalize=renormalize, balance_weight=None),
            activation=model.activation,
        )


class Mixtral(Sparse, llama.Mistral):
    model_type, architecture = "mixtral", "MixtralForCausalLM"
    count_key, hidden_key = "num_local_experts", "intermediate_size"
    modules: ClassVar = _modules("block_sparse_moe", gate="w1", down="w2", up="w3")
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }


class Qwen3Moe(Sparse):
    model_type, architecture = "qwen3_moe", "Qwen3MoeForCausalLM"
    count_key, hidden_key = "num_experts", "moe_intermediate_size"
    modules: ClassVar = _modules("mlp", gate="gate_proj", up="up_proj", down="down_proj")
    defaults: ClassVar = {
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }

    def _own_options(self, settings: ConfigReader) -> dict[str, Any]:
        settings.get("max_window_layers")  # Here all layers have the window, or none.
        settings.require("qkv_bias", False)
        settings.require("use_qk_norm", True)
        settings.require("shared_expert_intermediate_size", 0, None)
        slides, window = bool(settings.get("use_sliding_window")), settings.get("sliding_window")
        if set(llama.sliding_layers(settings, lambda _: slides)) != {slides}:
            raise settings.refusal("layer_types", settings.get("layer_types"))
        own = {"qk_norm": True, "attention": llama.patterns([slides], window)}
        return own | llama.bias_option(settings)

    def _own_config(self, model: DecoderLM) -> dict[str, Any]:
        window, layers = windows_of(model)[0], by_layer(model, "feed_forward")
        return llama.bias_config(model) | {
            "use_sliding_window": bool(window),
            "sliding_window": window,
            "norm_topk_prob": renormalizes(_first_experts(model)),
            "decoder_sparse_step": 1,
            "mlp_only_layers": [i for i, layer in enumerate(layers) if layer is None],
        }

    def _feed_forwards(self, settings: ConfigReader, model: DecoderLM) -> list[Experts | None]:
        experts = self._experts(settings, model, settings.require("norm_topk_prob", False, True))
        dense, step = settings.get("mlp_only_layers") or (), settings.size("decoder_sparse_step", 1)
        return [None if i in dense or (i + 1) % step else experts for i in range(model.n_layers)]


def _first_experts(model: DecoderLM) -> Experts:
    found = (x for x in by_layer(model, "feed_forward") if isinstance(x, Experts))
    return next(found, Experts(model.d_ff, activation=model.activation))
