"""What a DecoderLM computes, in one form however it was spelt."""

from dataclasses import fields, replace
from typing import Any

from ginrail.layers import (
    DotProductAttention,
    Experts,
    LearntPositions,
    LocalAttention,
    Rotary,
    Router,
)
from ginrail_models import DecoderLM
from ginrail_models.blocks import FEED_FORWARD, by_layer

# DecoderLM's options that say only how it is trained.
_TRAINING = {"dropout", "init_stddev", "recompute", "residual_precision", "base_width"}


def architecture_of(model: DecoderLM) -> dict[str, Any]:
    """All that decides its logits, by option."""
    found = {x.name: getattr(model, x.name) for x in fields(DecoderLM) if x.name not in _TRAINING}
    found["n_kv_heads"] = model.n_kv_heads or model.n_heads
    found["d_head"] = head_size_of(model)
    found["rotary"] = one_or_all([x and _plain_rotary(x) for x in rotaries_of(model)])
    found["feed_forward"] = one_or_all(list(map(_plain_experts, by_layer(model, "feed_forward"))))
    found["embedding_scale"] = _rounded(model.embedding_scale)
    scale = _rounded(model.attention_scale or 0)
    found["attention_scale"] = None if scale in (0, _rounded(found["d_head"] ** -0.5)) else scale
    if isinstance(model.positions, LearntPositions):
        found["positions"] = LearntPositions(model.positions.max_len)
    if all(map(_is_exact, by_layer(model, "attention"))):
        caps = soft_caps_of(model)
        capped = f"the soft cap {one_or_all(caps)} and " if any(caps) else ""
        found["attention"] = f"exact, with {capped}the windows {windows_of(model)}"
    if None not in by_layer(model, "feed_forward"):
        return {name: x for name, x in found.items() if name not in FEED_FORWARD}
    return found


def head_size_of(model: DecoderLM) -> int:
    return model.d_head or max(1, model.d_model // model.n_heads)


def windows_of(model: DecoderLM) -> list[int | None]:
    return [getattr(pattern, "window", None) for pattern in by_layer(model, "attention")]


def soft_caps_of(model: DecoderLM) -> list[float | None]:
    caps = (getattr(pattern, "soft_cap", None) for pattern in by_layer(model, "attention"))
    return [cap and float(cap) for cap in caps]


def rotaries_of(model: DecoderLM) -> list[Any]:
    """A Rotary or False for each layer."""
    return [Rotary() if x is True else x for x in by_layer(model, "rotary")]


def renormalizes(experts: Experts) -> bool:
    given = getattr(experts.router, "renormalize", None)
    return experts.top_k > 1 if given is None else given


def one_or_all(values: list[Any]) -> Any:
    """One value, unless the layers differ."""
    return values[0] if values == values[:1] * len(values) else values


def _is_exact(pattern: Any) -> bool:
    is_causal = type(pattern) is DotProductAttention and pattern.causal
    return (is_causal or isinstance(pattern, LocalAttention)) and not pattern.next_values


def _plain_rotary(rotary: Rotary) -> Rotary:
    usual = _rounded(replace(rotary, attention_factor=None).gain)
    gain = _rounded(rotary.gain)
    return replace(rotary, attention_factor=None if gain == usual else gain)


def _plain_experts(layer: Any) -> Any:
    """Without their initializers and their loss."""
    if type(layer) is not Experts or type(router := layer.router) is not Router:
        return layer
    router = replace(router, renormalize=renormalizes(layer), balance_weight=None, init=Router.init)
    return replace(layer, router=router, init=Experts.init, output_init=Experts.output_init)


def _rounded(x: float) -> float:
    """So that a config may spell out a root."""
    return float(f"{x:.6g}")
