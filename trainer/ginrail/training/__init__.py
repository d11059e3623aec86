"""The Trainer, what it minimises, and the metrics that it reports."""

from ginrail.huggingface.importing import PretrainedLM
from ginrail.layers.lora import LoRA
from ginrail.training.callbacks.base import Callback, Run
from ginrail.training.callbacks.generation import GeneratedText, Samples
from ginrail.training.callbacks.stopping import EarlyStopping
from ginrail.training.metrics import (
    accuracy,
    binary_cross_entropy,
    bit_error_rate,
    bits_per_byte,
    bits_per_dim,
    cross_entropy,
    cross_entropy_with_z_loss,
    negative_log_likelihood,
    smoothed_cross_entropy,
    squared_error,
)
from ginrail.training.objectives.base import Companion, Objective
from ginrail.training.objectives.bradley_terry import BradleyTerry
from ginrail.training.objectives.current_model import CurrentModel
from ginrail.training.objectives.distill import Distill
from ginrail.training.objectives.dpo import DPO
from ginrail.training.objectives.grpo import GRPO
from ginrail.training.objectives.models import Models, StepModel
from ginrail.training.open_run import OpenRun
from ginrail.training.rewards import exact_match, final_number
from ginrail.training.trackers.wandb import WandB
from ginrail.training.trainer import Trainer

__all__ = [
    "DPO",
    "GRPO",
    "BradleyTerry",
    "Callback",
    "Companion",
    "CurrentModel",
    "Distill",
    "EarlyStopping",
    "GeneratedText",
    "LoRA",
    "Models",
    "Objective",
    "OpenRun",
    "PretrainedLM",
    "Run",
    "Samples",
    "StepModel",
    "Trainer",
    "WandB",
    "accuracy",
    "binary_cross_entropy",
    "bit_error_rate",
    "bits_per_byte",
    "bits_per_dim",
    "cross_entropy",
    "cross_entropy_with_z_loss",
    "exact_match",
    "final_number",
    "negative_log_likelihood",
    "smoothed_cross_entropy",
    "squared_error",
]
