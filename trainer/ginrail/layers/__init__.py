"""Layers: immutable descriptions that run inside a transform."""

from ginrail.layers.attention import (
    CrossAttention,
    DotProductAttention,
    LocalAttention,
    LSHAttention,
    Pattern,
    Rotary,
    SelfAttention,
)
from ginrail.layers.combinators import Branch, Chunked, Parallel, Residual, Select, Serial
from ginrail.layers.convolution import AvgPool, Conv, MaxPool
from ginrail.layers.dense import Dense, Embedding, FeedForward
from ginrail.layers.dropout import Dropout
from ginrail.layers.experts import Experts, Router
from ginrail.layers.flows import ActNorm, AffineCoupling, Dequantize, Flow, InvertibleConv, Squeeze
from ginrail.layers.initializers import Constant, Normal, Orthogonal, VarianceScaling
from ginrail.layers.memory import NTM
from ginrail.layers.norms import BatchNorm, LayerNorm, RMSNorm
from ginrail.layers.positions import AxialPositions, LearntPositions
from ginrail.layers.recurrent import GRU, LSTM
from ginrail.layers.reversible import ReversibleBlock, ReversibleStack
from ginrail.layers.shapes import Flatten, Pick, Reshape, Slice

__all__ = [
    "GRU",
    "LSTM",
    "NTM",
    "ActNorm",
    "AffineCoupling",
    "AvgPool",
    "AxialPositions",
    "BatchNorm",
    "Branch",
    "Chunked",
    "Constant",
    "Conv",
    "CrossAttention",
    "Dense",
    "Dequantize",
    "DotProductAttention",
    "Dropout",
    "Embedding",
    "Experts",
    "FeedForward",
    "Flatten",
    "Flow",
    "InvertibleConv",
    "LSHAttention",
    "LayerNorm",
    "LearntPositions",
    "LocalAttention",
    "MaxPool",
    "Normal",
    "Orthogonal",
    "Parallel",
    "Pattern",
    "Pick",
    "RMSNorm",
    "Reshape",
    "Residual",
    "ReversibleBlock",
    "ReversibleStack",
    "Rotary",
    "Router",
    "Select",
    "SelfAttention",
    "Serial",
    "Slice",
    "Squeeze",
    "VarianceScaling",
]
