"""The model under test, with a few real examples."""

import functools
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ginrail.core import Variables, transform
from ginrail.core.structure import observed_structure
from ginrail.data.interface import spec_of
from ginrail.data.loading.batches import Batch
from ginrail.training import Objective, Trainer
from ginrail_models import DecoderClassifier

EXAMPLES, MAX_TOKENS = 2, 1024
# Of an output's difference, as a share of the largest output.
TOLERANCE = 1e-3


class CheckFailed(Exception):
    """What a check found, and what to look for."""


class NotApplicable(Exception):
    """Why a check says nothing about this model."""


class ModelUnderTest:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.model = trainer, transform(trainer.model)
        batch, self.is_packed = trainer.preflight().batch, spec_of(trainer.data).is_packed
        self.objective = trainer.objective
        if self.objective and self.objective.samples_targets:
            # With no weights yet, its replies are equal and teach nothing. The prompts stand in.
            prompts = batch.inputs[0]
            batch = Batch(batch.inputs, prompts, np.ones(prompts.shape, np.float32))
            self.objective = None
        # The input of which the target is the next token. Data with no task shows it by example.
        shifted = (index for index, x in enumerate(batch.inputs) if _is_shifted(x, batch))
        declared = {"language modelling": 0, "translation": 1}
        self.history = declared.get(spec_of(trainer.data).task, next(shifted, None))
        if isinstance(trainer.model, DecoderClassifier):  # It may read such data, for rewards.
            self.history = None
        padding = trainer.preflight().steps.options.padding
        self.is_padded = any(is_tokens(x) and (x[:, -1] == padding).any() for x in batch.inputs)
        length = None if self.history is None else MAX_TOKENS
        self.batch: Batch = jax.tree.map(
            lambda x: x[:EXAMPLES, :length] if x.ndim > 1 else x[:EXAMPLES], batch
        )
        with observed_structure() as self.structure:
            self._first = jax.jit(self.model.init)(jax.random.key(0), *self.batch.inputs)
        self._apply = jax.jit(self.model.apply, static_argnames="mode")
        self.variables = functools.cache(self._variables)

    def outputs(self, seed: int, inputs: Any, mode: str = "eval") -> np.ndarray:
        output, _ = self._apply(self.variables(seed), jax.random.key(seed), *inputs, mode=mode)
        return np.asarray(jax.tree.leaves(output)[0], np.float32)

    def _variables(self, seed: int) -> Variables:
        """Away from initial zeros, behind which a fault could hide."""
        rng = np.random.default_rng(seed)

        def moved(x: np.ndarray) -> np.ndarray:
            return (x + 0.02 * rng.standard_normal(x.shape)).astype(x.dtype)

        return replace(self._first, params=jax.tree.map(moved, jax.device_get(self._first.params)))


def has_prepare(objective: Objective | None) -> bool:
    """Whether it does work of its own before each step."""
    return objective is not None and type(objective).prepare is not Objective.prepare


def is_tokens(x: np.ndarray) -> bool:
    return x.ndim == 2 and x.dtype.kind in "iu"


def differences(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each index of the second axis, the largest as a share of the largest value."""
    gaps = np.nan_to_num(np.abs(a - b), nan=np.inf).reshape(len(a), (*a.shape, 1)[1], -1)
    return gaps.max((0, 2)) / max(np.abs(a).max(), 1e-6)


def _is_shifted(x: np.ndarray, batch: Batch) -> bool:
    if not is_tokens(x) or x.shape != batch.target.shape or x.shape[1] < 2:
        return False
    return bool((x[:, 1:] == batch.target[:, :-1]).all())
