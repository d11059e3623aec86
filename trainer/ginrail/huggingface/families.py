"""Each family's config keys and weight names, used in both directions."""

import abc
import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, ClassVar, NamedTuple

from ginrail.base.errors import UsageError
from ginrail.huggingface.settings import ACTIVATIONS, ConfigReader, rotary_settings
from ginrail.layers import (
    DotProductAttention,
    LayerNorm,
    LearntPositions,
    LocalAttention,
    RMSNorm,
    Rotary,
)
from ginrail_models import DecoderLM
from ginrail_models.blocks import FEED_FORWARD, by_layer

HEAD = "lm_head.weight"
# DecoderLM's options that say only how it is trained.
_TRAINING = {"dropout", "init_stddev", "recompute", "residual_precision", "base_width"}


class Tensor(NamedTuple):
    """Where a parameter lies among theirs: in part `part` of `parts` along the last axis."""

    name: str
    is_transposed: bool = False
    part: int = 0
    parts: int = 1

    def shape_for(self, ours: tuple[int, ...]) -> list[int]:
        return [*ours[:-1], ours[-1] * self.parts][:: -1 if self.is_transposed else 1]


class Family(abc.ABC):
    model_type: str
    architecture: str
    # What stands before every name but the head's. Some files leave it out.
    prefix: str
    context_key: str
    # Our layers' paths, with N for a block's number, and their modules' names.
    modules: ClassVar[dict[str, str]]

    @abc.abstractmethod
    def model(self, settings: ConfigReader) -> DecoderLM: ...

    @abc.abstractmethod
    def config(self, model: DecoderLM) -> dict[str, Any]:
        """As near to the model as the family comes."""

    def tensor(self, path: str) -> Tensor:
        layer, _, leaf = path.rpartition("/")
        if layer == "head":
            return Tensor(HEAD, is_transposed=True)
        number = re.search(r"\d+", layer)
        module = self.modules[re.sub(r"\d+", "N", layer)].replace("N", number[0] if number else "")
        return Tensor(
            f"{self.prefix}{module}.{'bias' if leaf == 'bias' else 'weight'}", leaf == "kernel"
        )


class GPT2(Family):
    model_type, architecture = "gpt2", "GPT2LMHeadModel"
    prefix, context_key = "transformer.", "n_positions"
    modules: ClassVar = {
        "embedding": "wte",
        "positions": "wpe",
        "blocks/N/attention/norm": "h.N.ln_1",
        "blocks/N/attention/query": "h.N.attn.c_attn",
        "blocks/N/attention/key": "h.N.attn.c_attn",
        "blocks/N/attention/value": "h.N.attn.c_attn",
        "blocks/N/attention/output": "h.N.attn.c_proj",
        "blocks/N/feed_forward/norm": "h.N.ln_2",
        "blocks/N/feed_forward/up": "h.N.mlp.c_fc",
        "blocks/N/feed_forward/down": "h.N.mlp.c_proj",
        "norm": "ln_f",
    }

    def model(self, settings: ConfigReader) -> DecoderLM:
        settings.require("scale_attn_weights", True)
        settings.require("scale_attn_by_inverse_layer_idx", False)
        settings.require("add_cross_attention", False)
        return DecoderLM(
            vocab_size=settings.size("vocab_size", 50257),
            d_model=settings.size("n_embd", 768),
            d_ff=settings.size("n_inner", 4 * settings.size("n_embd", 768)),
            n_layers=settings.size("n_layer", 12),
            n_heads=settings.size("n_head", 12),
            positions=LearntPositions(settings.size("n_positions", 1024)),
            rotary=False,
            norm=LayerNorm(float(settings.get("layer_norm_epsilon", 1e-5))),
            activation=settings.activation("activation_function", "gelu_new"),
            gated=False,
            bias=True,
            attention_bias="all",
            tied=settings.require("tie_word_embeddings", True, False),
        )

    def config(self, model: DecoderLM) -> dict[str, Any]:
        return {
            "vocab_size": model.vocab_size,
            "n_embd": model.d_model,
            "n_inner": model.d_ff,
            "n_layer": model.n_layers,
            "n_head": model.n_heads,
            # llama.cpp reads the second.
            **dict.fromkeys(["n_positions", "n_ctx"], getattr(model.positions, "max_len", 1024)),
            "layer_norm_epsilon": getattr(model.norm, "epsilon", 1e-5),
            "activation_function": _activation(model),
            "tie_word_embeddings": model.tied,
            **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
        }

    def tensor(self, path: str) -> Tensor:
        """Its kernels are [inputs, outputs] like ours, and queries, keys and values are one."""
        tensor, joined = super().tensor(path), ["query", "key", "value"]
        if (layer := path.split("/")[-2]) in joined:
            return Tensor(tensor.name, part=joined.index(layer), parts=3)
        return tensor if tensor.name == HEAD else Tensor(tensor.name)


class Llama(Family):
    model_type, architecture = "llama", "LlamaForCausalLM"
    prefix, context_key = "model.", "max_position_embeddings"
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
            "rotary": settings.rotary(),
            "norm": RMSNorm(float(settings.get("rms_norm_eps", 1e-6))),
            "activation": settings.activation("hidden_act", "silu"),
            "tied": settings.require("tie_word_embeddings", False, True),
        }
        return DecoderLM(**options | self._own_options(settings))

    def config(self, model: DecoderLM) -> dict[str, Any]:
        rotary = _rotary_of(model)
        return {
            "vocab_size": model.vocab_size,
            "hidden_size": model.d_model,
            "intermediate_size": model.d_ff,
            "num_hidden_layers": model.n_layers,
            "num_attention_heads": model.n_heads,
            "num_key_value_heads": model.n_kv_heads or model.n_heads,
            "head_dim": model.d_head or model.d_model // model.n_heads,
            **rotary_settings(rotary if isinstance(rotary, Rotary) else Rotary()),
            "rms_norm_eps": getattr(model.norm, "epsilon", 1e-6),
            "hidden_act": _activation(model),
            "tie_word_embeddings": model.tied,
            **self._own_config(model),
        }

    def _own_options(self, settings: ConfigReader) -> dict[str, Any]:
        return {"bias": settings.require("mlp_bias", False, True), **_attention_bias(settings)}

    def _own_config(self, model: DecoderLM) -> dict[str, Any]:
        return {"mlp_bias": model.bias, "attention_bias": model.attention_bias != "none"}


class Mistral(Llama):
    model_type, architecture = "mistral", "MistralForCausalLM"

    def _own_options(self, settings: ConfigReader) -> dict[str, Any]:
        return {"attention": DotProductAttention(window=settings.get("sliding_window", 4096))}

    def _own_config(self, model: DecoderLM) -> dict[str, Any]:
        return {"sliding_window": windows_of(model)[0]}


class Qwen2(Llama):
    model_type, architecture = "qwen2", "Qwen2ForCausalLM"

    def _own_options(self, settings: ConfigReader) -> dict[str, Any]:
        settings.require("use_mrope", False)
        return {"attention_bias": "qkv", **self._patterns(settings)}

    def _own_config(self, model: DecoderLM) -> dict[str, Any]:
        windows = windows_of(model)
        return {
            "use_sliding_window": any(windows),
            "sliding_window": max(filter(None, windows), default=None),
            "max_window_layers": windows.count(None),
            "layer_types": ["sliding_attention" if x else "full_attention" for x in windows],
        }

    def _patterns(self, settings: ConfigReader) -> dict[str, Any]:
        window, first = settings.get("sliding_window", 4096), settings.get("max_window_layers", 28)
        window = window if settings.get("use_sliding_window") else None
        layers = range(settings.size("num_hidden_layers"))
        usual = ["sliding_attention" if i >= first else "full_attention" for i in layers]
        kinds = settings.get("layer_types") or usual
        if len(kinds) != len(layers) or set(kinds) - {"sliding_attention", "full_attention"}:
            raise settings.refusal("layer_types", kinds)
        patterns = [
            DotProductAttention(window=window if x == "sliding_attention" else None) for x in kinds
        ]
        return {"attention": patterns[0] if len(set(patterns)) == 1 else patterns}


class Qwen3(Qwen2):
    model_type, architecture = "qwen3", "Qwen3ForCausalLM"

    def _own_options(self, settings: ConfigReader) -> dict[str, Any]:
        own = {"qk_norm": True, "d_head": settings.size("head_dim", 128)}
        return own | _attention_bias(settings) | self._patterns(settings)

    def _own_config(self, model: DecoderLM) -> dict[str, Any]:
        return super()._own_config(model) | {"attention_bias": model.attention_bias != "none"}


FAMILIES = {x.model_type: x for x in (Llama(), Mistral(), Qwen2(), Qwen3(), GPT2())}


def family_of(name: str, config: Mapping[str, Any]) -> Family:
    if (model_type := config.get("model_type")) not in list(FAMILIES):
        raise UsageError(
            f"{name} is of the family '{model_type}'. ginrail reads {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def model_of(name: str, config: Mapping[str, Any]) -> DecoderLM:
    settings = ConfigReader(name, config)
    try:
        model = family_of(name, config).model(settings)
    except UsageError:
        raise
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{name}: Its config.json has a value of the wrong type ({error})."
        ) from None
    settings.require_all_read()
    return model


def architecture_of(model: DecoderLM) -> dict[str, Any]:
    """All that decides its logits, in one form however it was spelt."""
    found = {x.name: getattr(model, x.name) for x in fields(DecoderLM) if x.name not in _TRAINING}
    found["n_kv_heads"] = model.n_kv_heads or model.n_heads
    found["d_head"] = model.d_head or model.d_model // model.n_heads
    found["rotary"] = _rotary_of(model)
    if isinstance(model.positions, LearntPositions):
        found["positions"] = LearntPositions(model.positions.max_len)
    if all(map(_is_exact, by_layer(model, "attention"))):
        found["attention"] = f"exact, with the windows {windows_of(model)}"
    if None not in by_layer(model, "feed_forward"):
        return {name: x for name, x in found.items() if name not in FEED_FORWARD}
    return found


def windows_of(model: DecoderLM) -> list[int | None]:
    return [getattr(pattern, "window", None) for pattern in by_layer(model, "attention")]


def _is_exact(pattern: Any) -> bool:
    is_causal = type(pattern) is DotProductAttention and pattern.causal
    return is_causal or isinstance(pattern, LocalAttention)


def _rotary_of(model: DecoderLM) -> Any:
    """One value, unless the layers differ."""
    rotaries = [Rotary() if x is True else x for x in by_layer(model, "rotary")]
    return rotaries[0] if len(set(rotaries)) == 1 else rotaries


def _activation(model: DecoderLM) -> str:
    return next(theirs for theirs, ours in ACTIVATIONS.items() if ours == model.activation)


def _attention_bias(settings: ConfigReader) -> dict[str, Any]:
    return {"attention_bias": "all" if settings.require("attention_bias", False, True) else "none"}
