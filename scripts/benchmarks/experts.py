"""Both passes of `Experts`, beside a `FeedForward` with the same active FLOPs.

usage: scripts/run python scripts/benchmarks/experts.py [--rounds=7] [--skew=0] [SHAPE ...]
A shape is TOKENS,WIDTH,HIDDEN,EXPERTS,TOP_K. The two layers take turns, and medians are printed.
With --skew, all tokens have that much in common, and so favour some experts.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ginrail.core import Layer, transform
from ginrail.layers import Experts, FeedForward

SHAPES = ["4096,256,512,8,2", "1024,128,192,8,2", "4096,512,256,64,4"]


def both_passes(layer: Layer, x: np.ndarray) -> Callable[[], Any]:
    model = transform(layer)
    variables = jax.jit(model.init)(jax.random.key(0), x)

    def loss(params: Any, x: jax.Array) -> jax.Array:
        y, _ = model.apply(replace(variables, params=params), None, x, mode="train")
        return (y * y).sum()

    gradient, inputs = jax.jit(jax.grad(loss, (0, 1))), jax.device_put(x)
    return lambda: jax.block_until_ready(gradient(variables.params, inputs))


def seconds(action: Callable[[], Any]) -> tuple[float, float]:
    """By the clock, and of all cores."""
    start = time.perf_counter(), time.process_time()
    action()
    return time.perf_counter() - start[0], time.process_time() - start[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--skew", type=float, default=0)
    flags = parser.parse_args()
    for shape in flags.shapes:
        tokens, width, hidden, n_experts, top_k = map(int, shape.split(","))
        x = np.random.default_rng(0).standard_normal((1, tokens, width), np.float32)
        x += flags.skew * x[:, :1]
        dense = FeedForward(top_k * hidden, "silu", bias=False, gated=True)
        actions = [both_passes(layer, x) for layer in (Experts(hidden, n_experts, top_k), dense)]
        times = [list(map(seconds, actions)) for _ in range(1 + flags.rounds)][1:]
        ours, theirs = np.median(times, 0)
        print(
            f"{shape}: experts {1000 * ours[0]:.1f} ms, dense {1000 * theirs[0]:.1f} ms, "
            f"{ours[0] / theirs[0]:.2f}x; in CPU time {ours[1] / theirs[1]:.2f}x"
        )


if __name__ == "__main__":
    main()
