"""Optimizers, which are Optax transformations, and schedules."""

from ginrail.optim.optimizers import SGD, Adafactor, Adam, AdamW, RMSProp
from ginrail.optim.schedules import DecayOnStall, MultifactorSchedule, PiecewiseSchedule
from ginrail.optim.sm3 import SM3

__all__ = [
    "SGD",
    "SM3",
    "Adafactor",
    "Adam",
    "AdamW",
    "DecayOnStall",
    "MultifactorSchedule",
    "PiecewiseSchedule",
    "RMSProp",
]
