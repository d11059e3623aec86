"""Measurements that need JAX in the process. run.py starts each in one of its own."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ginrail.config import load_config
from ginrail.core import transform
from ginrail.decoding import Decoder
from ginrail.training import Trainer
from ginrail.training.plan import count_flops, example_batch
from ginrail.training.program import Program


def seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - start


def ceiling() -> dict[str, float]:
    """FLOP/s of a large matrix product, at its median like the steps."""
    rates = {}
    for dtype in ("float32", "bfloat16"):
        size = 2048 if jax.default_backend() == "cpu" else 8192
        x, multiply = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(jnp.matmul)
        times = [seconds(lambda: multiply(x, x)) for _ in range(20)]  # noqa: B023
        rates[dtype] = 2 * size**3 / statistics.median(times)
    return rates


def flops(*workloads: str) -> dict[str, int]:
    counts = {}
    for workload in workloads:
        load_config(f"bench_{workload}.gin")
        trainer = Trainer()
        step, arguments = Program(trainer, jax.devices()).update_shapes(example_batch(trainer))
        counts[workload] = count_flops(jax.make_jaxpr(step)(*arguments).jaxpr)
    return counts


def decoding() -> dict[str, float]:
    """Two decodings take turns, one near position 1,000 and one near 16,000."""
    load_config("bench_r16k.gin")
    model, rng = transform(Trainer().model), np.random.default_rng(0)
    decoder = Decoder(
        model, jax.jit(model.init)(jax.random.key(0), np.zeros((1, 8), np.int32)), 16384
    )
    caches = {position: decoder.start(1) for position in (1000, 16000)}

    def step(position: int) -> jax.Array:
        logits, caches[position] = decoder.step(
            caches[position], rng.integers(256, size=1, dtype=np.int32)
        )
        return logits

    for position in caches:
        for _ in range(position - 100):
            step(position).block_until_ready()
    times = [[seconds(lambda: step(position)) for position in caches] for _ in range(200)]  # noqa: B023
    return dict(zip(map(str, caches), np.median(times, 0).tolist(), strict=True))


def overhead() -> dict[str, list[float]]:
    """Seconds for 50 steps of reformer.gin: by the Trainer, with its logging and one checkpoint,
    and by the bare compiled step. They take turns, since a machine's speed drifts."""
    times: dict[str, list[float]] = {"trainer": [], "bare": []}
    load_config("reformer.gin", ["Trainer.steps=226", "Trainer.eval_every=1000"])
    spare = Trainer()
    program, first, entries = (
        Program(spare, jax.devices()),
        spare.rehearse(),
        spare.nontrainable_params,
    )
    states, resumed = [program.initialize(first.shapes, first.batch, None)], [0.0]

    def bare(count: int) -> Any:
        for step in range(count):
            states[0], _ = program.update(states[0], step + 1, entries, first.batch)
        return states[0]

    def take_turns(history: Any, step: int) -> dict[str, float]:
        """As a schedule, which runs between steps. Halfway between saves, none is under way."""
        if step % 50 == 25:
            jax.block_until_ready(trainer.variables)
            if step > 25:
                times["trainer"].append(time.perf_counter() - resumed[0])
                times["bare"].append(seconds(lambda: bare(50)))
            resumed[0] = time.perf_counter()
        return {}

    seconds(lambda: bare(2))
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(output_dir=folder, schedule=[*spare.schedule, take_turns])
        trainer.train()
    return times


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
