"""What the user's own code computes, so that an edit of it can be told from a new comment."""

import contextlib
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from ginrail.base.user_code import is_users
from ginrail.core import transform
from ginrail.data.loading.batches import Batch
from ginrail.data.loading.indexed import fingerprint
from ginrail.data.loading.sources import HostShard, Splits
from ginrail.optim import described_by
from ginrail.runs.record import digests
from ginrail.training.metrics import Metric
from ginrail.training.nontrainable import Nontrainable
from ginrail.training.objectives.base import Objective
from ginrail.training.objectives.grpo import GRPO
from ginrail.training.objectives.preparing import Preparation
from ginrail.training.options import Options
from ginrail.training.settings import modules_of
from ginrail.training.step.options import StepOptions
from ginrail.training.step.scored import Scored

MODEL, METRICS = "the model", "the metrics"
# Enough to show how rows interact, and the same whatever the batch and the devices.
_ROWS = 2


def code_digests(modules: Iterable[str]) -> dict[str, str]:
    """Of the files of those modules that are the user's own."""
    files = {name: file for name in modules if (file := file_of(name))}
    return digests({name: x.read_bytes().replace(b"\r\n", b"\n") for name, x in files.items()})


def code_in_use(modules: Collection[str]) -> dict[str, str]:
    """If any of `modules` is the user's, the digests of all theirs, since it may use any."""
    if not any(map(file_of, modules)):
        return {}
    # Unless it defines a part of the run, the main script is only what started it.
    return code_digests({*sys.modules} - {"__main__", "__mp_main__"} | {*modules})


def file_of(module: str) -> Path | None:
    """If it is the user's own."""
    file = inspect.getattr_static(sys.modules.get(module), "__file__", None) or ""
    return Path(file) if is_users(module, file) and Path(file).is_file() else None


def of_model(options: Options, inputs: Sequence[dict[str, Any]]) -> dict[str, str]:
    """For inputs as a record describes them. It needs no data."""

    def digest() -> str:
        model, key = transform(options.model), jax.random.key(0)
        shapes = [
            jax.ShapeDtypeStruct((_ROWS, *x["shape"]), jax.dtypes.canonicalize_dtype(x["dtype"]))
            for x in inputs
        ]
        return program_digest(model.apply, jax.eval_shape(model.init, key, *shapes), key, *shapes)

    return _of_parts({MODEL: (options.model, digest)})


def of_training(options: Options, splits: Splits) -> dict[str, str]:
    """A digest for each part of a run in which the user's code takes part."""

    prepare = Preparation(options, splits.kept, HostShard(_ROWS))

    def batch() -> Batch:
        return prepare.first_batch(splits, 0)

    def scores(metrics: Mapping[str, Metric]) -> str:
        plain = replace(StepOptions.of(options), loss_chunk_size=sys.maxsize)
        scored = transform(Scored(plain, metrics))

        def learn(key: jax.Array, batch: Batch) -> Any:
            variables = scored.init(key, batch)

            def loss(params: Any) -> Any:
                totals, new = scored.apply(
                    replace(variables, params=params), key, batch, mode="train"
                )
                return sum(total for total, _ in totals.values()), (totals, new.state)

            return jax.grad(loss, has_aux=True)(variables.params)

        return program_digest(learn, jax.random.key(0), batch())

    def update() -> str:
        nontrainable = Nontrainable(options)

        def step(key: jax.Array, hyperparameters: Any, batch: Batch) -> Any:
            variables = transform(options.model).init(key, *batch.inputs)
            with described_by(variables.constants):
                return nontrainable.optimizer.first_update(hyperparameters, variables.params)

        return program_digest(
            step, jax.random.key(0), nontrainable.first_inputs().hyperparameters, batch()
        )

    def schedule() -> str:
        steps = sorted({round(1.2**power) for power in range(80)})
        entries = Nontrainable(options).entries
        return fingerprint([list(entries([], step).values()) for step in steps])

    prepares = options.objective and type(options.objective).prepare is not Objective.prepare
    rewards = options.objective.reward if isinstance(options.objective, GRPO) else None
    objective = type(options.objective) if rewards else options.objective
    return _of_parts(
        {
            "the loss or its gradient": (
                [options.model, options.loss, objective],
                lambda: scores({}),
            ),
            # Plain Python has no digest.
            "the objective's `prepare`": (objective if prepares else None, lambda: ""),
            "the reward": (rewards, lambda: ""),
            METRICS: (options.metrics, lambda: scores(options.metrics)),
            "the optimizer": (options.optimizer, update),
            "the schedule": (options.schedule, schedule),
            "the data": (options.data, lambda: fingerprint(jax.tree.leaves(batch()))),
        }
    )


def differences(
    before: dict[str, str], now: dict[str, str], but: Collection[str] = ()
) -> list[str]:
    """The parts that compute something else, or of which that can't be ruled out."""
    return [part for part, x in now.items() if part not in but and (not x or x != before.get(part))]


def _of_parts(parts: dict[str, tuple[Any, Callable[[], str]]]) -> dict[str, str]:
    found = {}
    for name, (value, digest) in parts.items():
        if any(map(file_of, modules_of(value))):
            found[name] = ""
            # Code that runs only within the step has no digest, so any edit counts as a change.
            with contextlib.suppress(Exception):
                found[name] = digest()
    return found


def program_digest(function: Callable[..., Any], *arguments: Any) -> str:
    lowered = jax.jit(lambda *x: function(*x)).trace(*arguments).lower(lowering_platforms=("cpu",))
    # The names of functions are all that a program keeps of the source.
    text = re.sub(r"(func\.func \w+ |call |module )@\S+?(?=[( ])", r"\1", lowered.as_text())
    return hashlib.sha256(text.encode()).hexdigest()[:16]
