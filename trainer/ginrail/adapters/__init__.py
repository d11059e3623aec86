"""Modules of Flax and Haiku as layers. Each library is imported only when its adapter is used."""

from ginrail.adapters.haiku import Haiku
from ginrail.adapters.linen import Linen
from ginrail.adapters.nnx import NNX

__all__ = ["NNX", "Haiku", "Linen"]
