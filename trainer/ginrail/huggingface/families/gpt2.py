"""GPT-2."""

from typing import Any, ClassVar

from ginrail.huggingface.families.base import Family, Tensor
from ginrail.huggingface.families.settings import ConfigReader, activation_name
from ginrail.layers import LayerNorm, LearntPositions
from ginrail_models import DecoderLM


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
            "activation_function": activation_name(model.activation),
            "tie_word_embeddings": model.tied,
            **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
        }

    def tensor(self, path: str) -> Tensor:
        """Its kernels are [inputs, outputs] like ours."""
        tensor = super().tensor(path)
        return Tensor(tensor.name) if tensor.name.startswith(self.prefix) else tensor
