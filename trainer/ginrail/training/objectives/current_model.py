"""The model between steps, for callbacks and for an objective's `prepare`."""

import copy
import functools
import json
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from ginrail.base.errors import UsageError
from ginrail.core import Transformed, Variables
from ginrail.data.interface import DataSpec
from ginrail.data.tokenizers import Artifacts, Vocabulary
from ginrail.data.tokenizers.interface import vocabulary_of
from ginrail.decoding import Completion, Sampler
from ginrail.decoding.placement import with_layers_as_views
from ginrail.generation.model import BoundModel
from ginrail.parallel import hosts
from ginrail.runs.state import without_companions


class CurrentModel(BoundModel):
    """The model with a run's current weights, in evaluation mode.

    In `prepare`, give each row of the batch as many prompts: their noise then follows from the
    seed, the step and the example. On several hosts, all must make the same calls, though each may
    bring its own prompts. There `predict` and `log_probs` need the weights to fit one device.

    Args:
        model, spec, artifacts, sequence_parts: the Trainer's own. Only the Trainer makes one.
    """

    def __init__(
        self, model: Transformed, spec: DataSpec, artifacts: Artifacts, sequence_parts: int = 1
    ) -> None:
        super().__init__(model)
        self._spec, self.sequence_parts = spec, sequence_parts
        self._vocabulary = functools.cache(lambda: vocabulary_of(spec.tokenizer, artifacts, "It"))
        # With none, it gives zeros of the right shapes.
        self._weights: Variables | None = None
        # Within `prepare`: what makes this batch's noise its own, and its rows in the global batch.
        self._seed, self._rows = 0, np.zeros(1, int)

    def at(self, weights: Variables | None, place: Sequence[int] = (), rows: Any = (0,)) -> Self:
        other = copy.copy(self)
        other._weights, other._rows, other._decoders = weights, np.asarray(rows), {}
        if place:
            other._seed = int(np.random.SeedSequence(place).generate_state(1, np.uint64)[0])
        return other

    @property
    def has_weights(self) -> bool:
        """If not, it gives zeros, and only the shapes of what `prepare` makes will be used."""
        return self._weights is not None

    def of_all_hosts(self, value: Any) -> list[Any]:
        """Each host's `value`, which JSON must be able to hold. They can so agree on a shape."""
        return hosts.exchange(value) if self.has_weights else [value]

    @property
    def vocabulary(self) -> Vocabulary:
        """What turns text into the run's tokens and back."""
        return self._vocabulary()

    @property
    def context(self) -> int:
        # The most tokens that a prompt may have.
        if self._spec.task == "translation" or not self._spec.length:
            raise UsageError(
                "Only a language model generates, and its data's spec must have a length."
            )
        return self._spec.length

    @functools.cached_property
    def variables(self) -> Variables:  # type: ignore[override]
        return with_layers_as_views(without_companions(self._weights or Variables({})))

    def predict(self, *inputs: Any) -> Any:
        if self._weights is not None:
            return super().predict(*inputs)
        arguments = jax.random.key(0), *map(np.asarray, inputs)
        shapes, _ = jax.eval_shape(self.transformed.init_with_output, *arguments)
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)

    @functools.cached_property
    def _local(self) -> Variables:
        own = without_companions(self._weights or Variables({}))
        if hosts.is_alone():
            return own
        return jax.device_put(multihost_utils.process_allgather(own, tiled=True))

    def _in_windows(self, tokens: np.ndarray, context: int) -> np.ndarray:
        if self._weights is None:
            return np.zeros(len(tokens[1:]), np.float32)
        return super()._in_windows(tokens, context)

    def _numbers(self, count: int) -> Sequence[int]:
        each, extra = divmod(count, len(self._rows))
        if count == 1 and extra:  # It is for no row in particular.
            return [self._seed]
        if extra:
            raise UsageError(
                f"`prepare` samples {count} prompts for {len(self._rows)} rows. Give each row as "
                "many."
            )
        return [self._seed + each * row + n for row in self._rows.tolist() for n in range(each)]

    def _completions(
        self, numbered: Sequence[tuple[int, list[int]]], max_tokens: int, sampler: Sampler
    ) -> list[Completion]:
        if self._weights is None:
            return [Completion([0] * max_tokens) for _ in numbered]
        if hosts.is_alone():
            return super()._completions(numbered, max_tokens, sampler)
        # The hosts decode one batch together. What several of them ask for is in it once.
        different = map(json.loads, set(self.of_all_hosts(json.dumps(numbered))))
        joint = sorted((number, tokens) for own in different for number, tokens in own)
        found = super()._completions(joint, max_tokens, sampler)
        by_prompt = {(n, *tokens): x for (n, tokens), x in zip(joint, found, strict=True)}
        return [by_prompt[n, *tokens] for n, tokens in numbered]
