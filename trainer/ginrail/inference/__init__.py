"""Using what a run has learnt."""

from ginrail.inference.model import TrainedModel, load

__all__ = ["TrainedModel", "load"]
