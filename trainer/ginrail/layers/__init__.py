"""Layers: immutable descriptions that run inside a transform."""

from ginrail.layers.attention import (
    DotProductAttention,
    LocalAttention,
    LSHAttention,
    SelfAttention,
)
from ginrail.layers.combinators import Branch, Chunked, Parallel, Residual, Select, Serial
from ginrail.layers.dense import Dense, Embedding, FeedForward, Flatten
from ginrail.layers.dropout import Dropout
from ginrail.layers.initializers import Constant, Normal, VarianceScaling
from ginrail.layers.norms import BatchNorm, LayerNorm
from ginrail.layers.positions import AxialPositions
from ginrail.layers.reversible import ReversibleBlock, ReversibleStack

__all__ = [
    "AxialPositions",
    "BatchNorm",
    "Branch",
    "Chunked",
    "Constant",
    "Dense",
    "DotProductAttention",
    "Dropout",
    "Embedding",
    "FeedForward",
    "Flatten",
    "LSHAttention",
    "LayerNorm",
    "LocalAttention",
    "Normal",
    "Parallel",
    "Residual",
    "ReversibleBlock",
    "ReversibleStack",
    "Select",
    "SelfAttention",
    "Serial",
    "VarianceScaling",
]
