"""GRPO's sampling of a batch's replies as one program, so that a plan can size it."""

from typing import Any, NamedTuple

import jax

from ginrail.core import Variables, transform
from ginrail.data.interface import spec_of
from ginrail.data.loading.batches import Batch
from ginrail.decoding.cached import Cache, Cached, capacity_for
from ginrail.runs.lazy import bytes_per_device
from ginrail.runs.state import without_companions
from ginrail.training import GRPO
from ginrail.training.options import Options
from ginrail.training.step.compiled import CompiledSteps


class Sampling(NamedTuple):
    program: Any
    # Its one argument, as shapes.
    variables: Variables
    # On all devices together.
    cache_bytes: int


def sampling_of(options: Options, steps: CompiledSteps, batch: Batch) -> Sampling | None:
    """None if the objective isn't GRPO, or if the model doesn't decode from a cache."""
    objective, context = options.objective, spec_of(options.data).length
    if not (isinstance(objective, GRPO) and context):
        return None
    longest = min(batch.inputs[0].shape[1], context - 1)
    capacity = min(capacity_for(longest + objective.max_tokens), context)
    decoder = Cached(transform(options.model, options.precision), capacity)
    # Neighbours differ in length, as real prompts do. Equal ones would be read only once.
    prompts = [[n % 2] * max(1, longest - n % 2) for n in range(steps.options.batch_size)]
    prompts = [prompt for prompt in prompts for _ in range(objective.group_size)]

    def sample(variables: Variables) -> tuple[jax.Array, Cache]:
        def next_token(_: int, last: tuple[jax.Array, Cache]) -> tuple[jax.Array, Cache]:
            logits, cache = last
            return decoder.step(variables, cache, logits.argmax(-1))

        first = decoder.prefill(variables, prompts)
        return jax.lax.fori_loop(0, objective.max_tokens, next_token, first)

    program = jax.jit(sample, keep_unused=True)
    variables = without_companions(steps.stacked_shapes.variables)
    try:
        _, cache = jax.eval_shape(program, variables)
    except Exception:  # A run then takes a full pass for each token.
        return None
    return Sampling(program, variables, bytes_per_device(cache)) if cache.state else None
