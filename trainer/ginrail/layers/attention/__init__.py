"""Self-attention, and the patterns that decide which keys a query sees."""

from ginrail.layers.attention.cross import CrossAttention
from ginrail.layers.attention.dot_product import DotProductAttention
from ginrail.layers.attention.local import LocalAttention
from ginrail.layers.attention.lsh import LSHAttention
from ginrail.layers.attention.rotary import Rotary
from ginrail.layers.attention.self_attention import Pattern, SelfAttention

__all__ = [
    "CrossAttention",
    "DotProductAttention",
    "LSHAttention",
    "LocalAttention",
    "Pattern",
    "Rotary",
    "SelfAttention",
]
