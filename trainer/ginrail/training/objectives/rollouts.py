"""Prompts and their sampled replies as a batch, and a model's pass over that.

The input has the prompts. The target has each prompt's replies, end to end. A reply is fed the last
token of its prompt first, so each of its positions is scored, and none of the prompt's.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ginrail.core import Layer
from ginrail.core.frame import current_frame
from ginrail.core.sequences import sequence_parts
from ginrail.data.loading.batches import Batch
from ginrail.decoding.cached import padded_length
from ginrail.generation.groups import Groups
from ginrail.training.objectives.current_model import CurrentModel
from ginrail.training.objectives.models import StepModel


def in_rows(
    inputs: np.ndarray,
    prompts: list[list[int]],
    replies: list[list[list[Any]]],
    advantages: np.ndarray,
    max_tokens: int,
    model: CurrentModel,
) -> Batch:
    """`inputs` has the `prompts`, padded. `replies` and `advantages` are by prompt and reply."""

    def divisible(length: int) -> int:
        return math.ceil(length / model.sequence_parts) * model.sequence_parts

    (rows, size), start = advantages.shape, divisible(inputs.shape[1])
    needed = max(model.of_all_hosts(max(sum(map(len, group)) for group in replies)))
    width = divisible(min(padded_length(needed, per_doubling=2), size * max_tokens))
    length = min(divisible(start + min(max_tokens, width)), model.context)

    fed, target = np.zeros((2, rows, width), np.int32)
    mask, advantage = np.zeros((2, rows, width), np.float32)
    # After its end, a path stays where nothing is scored or read.
    paths = np.full((rows, length, size), start - 1, np.int32)
    for row, (prompt, group) in enumerate(zip(prompts, replies, strict=True)):
        stop = 0
        for index, reply in enumerate(group):
            own = np.arange(stop, stop := stop + len(reply))
            fed[row, own], target[row, own] = [prompt[-1], *reply[:-1]], reply
            mask[row, own], advantage[row, own] = 1, advantages[row, index]
            path = [*range(len(prompt) - 1), *(start + own)]
            paths[row, : len(path), index] = path
    padded = np.pad(inputs, [(0, 0), (0, start - inputs.shape[1])], "edge")
    return Batch((padded,), target, mask, {"fed": fed, "advantage": advantage, "paths": paths})


@contextlib.contextmanager
def on_replies(models: Sequence[StepModel], batch: Batch) -> Iterator[tuple[list[Layer], Any]]:
    """Runs models of one layer up to their heads. Gives those, and for this device's positions:
    each model's features, the targets, whether they count, and their advantages."""
    given = batch.inputs[0], batch.features["fed"], batch.features["paths"]
    prompts, fed, paths = map(_of_all_devices, given)
    groups, start = Groups(paths), prompts.shape[1]
    scored = batch.target, batch.mask != 0, batch.features["advantage"]
    arrays = [jnp.pad(_of_all_devices(x), [(0, 0), (start, 0)]) for x in scored]
    arrays.append(jnp.concatenate([prompts, fed], 1))
    layer = groups.sharing_prompts(models[0].layer)
    *arrays, tokens = map(_own_part, arrays if layer else map(groups.unfolded, arrays))

    frame = current_frame()
    with contextlib.nullcontext() if layer else groups.apart():
        seed, split = frame.seed, frame.sequence
        frame.sequence = split and split._replace(length=tokens.shape[1])
        frame.seed = seed._replace(weights=None if seed.weights is None else 1.0 * arrays[1])
        features, heads = zip(
            *(x.with_layer(layer or x.layer).features_and_head(tokens) for x in models), strict=True
        )
        first = start if layer and not split else 0
        if frame.seed.weights is not None:
            frame.seed = seed._replace(weights=frame.seed.weights[:, first:])
        yield list(heads), jax.tree.map(lambda x: x[:, first:], (features, *arrays))
        frame.seed, frame.sequence = seed, split


def _of_all_devices(x: jax.Array) -> jax.Array:
    split = current_frame().sequence
    return jax.lax.all_gather(x, split.axis_name, axis=1, tiled=True) if split else x


def _own_part(x: jax.Array) -> jax.Array:
    if not (split := current_frame().sequence):
        return x
    return x.reshape(len(x), sequence_parts(), -1)[:, jax.lax.axis_index(split.axis_name)]
