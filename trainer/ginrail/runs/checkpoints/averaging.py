"""The mean of several checkpoints' weights, read a few arrays at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath

from ginrail.base.errors import RunFailure, UsageError
from ginrail.core.frame import ByPath
from ginrail.layers import lora
from ginrail.runs.checkpoints import listing
from ginrail.runs.checkpoints.damage import Damaged
from ginrail.runs.lazy import fetched, from_storage
from ginrail.runs.record import Record
from ginrail.runs.state import TrainState


def mean_of(
    directory: epath.Path, states: Sequence[TrainState], records: Sequence[Record]
) -> tuple[TrainState, Record]:
    """Of checkpoints in order of step. Whatever has no mean, such as a count, is the last one's."""
    arrays, last = [state.by_name() for state in states], records[-1]
    _require_alike(arrays, records)
    constants = dict(states[-1].variables.constants)

    def read(index: int, names: Any) -> ByPath:
        step = records[index].step
        try:
            return fetched({name: arrays[index][name] for name in names})
        except Damaged as damage:
            if step not in listing.finished_steps(directory):
                raise UsageError(f"{directory} no longer has step {step}. Choose others.") from None
            raise RunFailure(
                f"Checkpoint {directory / str(step)} is damaged: {damage}. Leave it out."
            ) from None

    def means(like: ByPath) -> ByPath:
        # What every checkpoint has alike, such as frozen weights, is read once and stays exact.
        found = read(-1, like)
        names = [name for name in like if is_varied(name)]
        sums = {name: found.pop(name).astype(jnp.float32) for name in names}
        for index in range(len(records) - 1):
            sums = jax.block_until_ready(jax.tree.map(jnp.add, sums, read(index, names)))
        return found | {k: (x / len(records)).astype(like[k].dtype) for k, x in sums.items()}

    def is_varied(name: str) -> bool:
        is_control = name.removeprefix("state/") in constants
        has_mean = jnp.issubdtype(arrays[-1][name].dtype, jnp.floating) and not is_control
        return has_mean and any(x.arrays[name] != last.arrays[name] for x in records)

    adapters = list(filter(lora.is_factor, arrays[-1]))
    mean = from_storage({k: x for k, x in arrays[-1].items() if not lora.is_factor(k)}, means)
    changed: dict[str, Any] = {}
    if adapters:
        # The mean of products isn't the product of means. Side by side, the factors give it.
        each = [read(index, adapters) for index in range(len(records))]
        for name in adapters:
            rank_axis = -1 if name.endswith(lora.DOWN) else -2
            mean[name] = jnp.concatenate([x[name] for x in each], rank_axis)
        patterns, rank, scale, dropout = constants[lora.SETTINGS]
        changed[lora.SETTINGS] = patterns, rank * len(records), scale / len(records), dropout
    state = states[-1].filled(mean)
    state = state._replace(variables=replace(state.variables, constants=constants | changed))
    return state, replace(
        last,
        constants=last.constants | changed,
        averaged_steps=[x.step for x in records],
        last_evaluation=None,
        best_evaluation=None,
    )


def _require_alike(arrays: Sequence[ByPath], records: Sequence[Record]) -> None:
    forms = [
        ({k: array.shape for k, array in own.items()}, x.artifacts, x.constants.get(lora.SETTINGS))
        for own, x in zip(arrays, records, strict=True)
    ]
    if odd := [x.step for x, form in zip(records, forms, strict=True) if form != forms[-1]]:
        raise UsageError(
            f"Steps {odd[0]} and {records[-1].step} differ in their arrays, adapters or tokenizer, "
            "and so have no average. Choose steps from one side of that change."
        )
