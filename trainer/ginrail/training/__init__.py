"""The Trainer, and the losses and metrics that it reports."""

from ginrail.training.metrics import accuracy, bits_per_byte, cross_entropy, squared_error
from ginrail.training.trainer import Trainer

__all__ = ["Trainer", "accuracy", "bits_per_byte", "cross_entropy", "squared_error"]
