"""A mixture of experts: a router, the dispatch of tokens, and the experts' grouped products."""

from ginrail.layers.experts.layer import Experts
from ginrail.layers.experts.router import Router

__all__ = ["Experts", "Router"]
