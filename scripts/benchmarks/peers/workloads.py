"""The sizes of configs/bench_*.gin, and the timing of a peer's step. Each peer's Python runs it."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

VOCAB, WIDTH, HIDDEN, HEADS, CHUNK, HASHES, RATE = 256, 256, 1024, 4, 64, 2, 1e-3

NAME, STEPS = sys.argv[1], int(sys.argv[2])
BATCH, LENGTH, LAYERS = {
    "r4k": (1, 4096, 4),
    "r4k_deep": (1, 4096, 12),
    "r16k": (1, 16384, 4),
    "r64k": (1, 65536, 4),
    "t256": (16, 256, 4),
}[NAME]
# Two buckets for each chunk, in the two factors that ginrail takes.
_FIRST = 2 ** ((LENGTH // 32).bit_length() - 1 >> 1)
BUCKETS = [_FIRST, LENGTH // 32 // _FIRST]


def report(step: Callable[[np.ndarray], Any]) -> None:
    """`step` takes tokens [batch, length], and returns when the weights are updated."""
    rng, seconds = np.random.default_rng(0), []
    for _ in range(STEPS):
        tokens, start = (
            rng.integers(VOCAB, size=(BATCH, LENGTH), dtype=np.int32),
            time.perf_counter(),
        )
        step(tokens)
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"seconds": seconds, "compile": seconds[0] - min(seconds)}))
