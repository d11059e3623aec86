"""Models, each built from ginrail's layers."""

from ginrail_models.mlp import MLP
from ginrail_models.reformer import ReformerLM

__all__ = ["MLP", "ReformerLM"]
