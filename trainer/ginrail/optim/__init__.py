"""Optimizers, which are Optax transformations, and schedules."""

from ginrail.optim.groups import ParameterGroups
from ginrail.optim.muon import Muon
from ginrail.optim.optimizers import SGD, Adafactor, Adam, AdamW, RMSProp
from ginrail.optim.schedules import (
    DecayOnStall,
    MultifactorSchedule,
    PiecewiseSchedule,
    WarmupCosine,
    WarmupStableDecay,
)
from ginrail.optim.sm3 import SM3

# None of these looks at one tensor to update another, so they can be mapped over stacked layers.
PER_TENSOR = (SGD, SM3, Adafactor, Adam, AdamW, Muon, RMSProp)

__all__ = [
    "SGD",
    "SM3",
    "Adafactor",
    "Adam",
    "AdamW",
    "DecayOnStall",
    "MultifactorSchedule",
    "Muon",
    "ParameterGroups",
    "PiecewiseSchedule",
    "RMSProp",
    "WarmupCosine",
    "WarmupStableDecay",
]
