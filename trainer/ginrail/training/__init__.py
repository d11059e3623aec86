"""The Trainer, and the losses and metrics that it reports."""

from ginrail.training.metrics import (
    accuracy,
    binary_cross_entropy,
    bit_error_rate,
    bits_per_byte,
    bits_per_dim,
    cross_entropy,
    negative_log_likelihood,
    smoothed_cross_entropy,
    squared_error,
)
from ginrail.training.trainer import Trainer

__all__ = [
    "Trainer",
    "accuracy",
    "binary_cross_entropy",
    "bit_error_rate",
    "bits_per_byte",
    "bits_per_dim",
    "cross_entropy",
    "negative_log_likelihood",
    "smoothed_cross_entropy",
    "squared_error",
]
