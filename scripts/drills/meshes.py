"""A sample of the meshes of 8 devices that uses every axis, against one device."""

import itertools
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from drills.processes import losses, train, train_on_hosts, trainer
from ginrail.parallel.mesh import OPTIONS

STEPS, DEVICES, SAMPLED = 20, 8, 4
# With 8 heads, so that a sequence or a layer can span all the devices.
CONFIGS = {
    "decoder_tiny": ["--config=decoder_tiny.gin"],
    "reformer_tiny": ["--config=reformer_tiny.gin", "--gin.ReformerLM.n_heads=8"],
    "moe_tiny": ["--config=moe_tiny.gin"],
}
# For 2 hosts of 2 devices. What spans the hosts is a sequence, then each layer, then the experts.
SPANNING = [
    {"sequence_parallel": 2, "tensor_parallel": 2, "sharded": True},
    {"tensor_parallel": 4},
    {"expert_parallel": 2, "tensor_parallel": 2, "sharded": True},
]


def run(scratch: Path, rng: random.Random, short: bool) -> Iterator[str]:
    for name in ["decoder_tiny"] if short else CONFIGS:
        flags = [*CONFIGS[name], f"--gin.MultifactorSchedule.steps={STEPS}"]
        flags += trainer(steps=STEPS, batch_size=16, log_every=1, eval_examples=16)
        train(scratch / name, *flags).ends(0)
        for index, mix in enumerate([] if short else _sample(rng)):
            folder = scratch / f"{name}-{index}"
            train(folder, *flags, *trainer(**mix), devices=DEVICES).ends(0)
            gap = _gap(folder, scratch / name)
            yield f"{name}: with {mix}, {STEPS} steps' losses are within {gap:.1e}"

        folder, mix = scratch / f"{name}-moved", rng.choice(list(_mixes()))
        for index, mesh in enumerate(SPANNING[:1] if short else SPANNING, 1):
            spanning = trainer(steps=4 * index, **mesh)
            for host in train_on_hosts(folder, *flags, *spanning, envs=[{}, {}], devices=2):
                host.ends(0)
        train(folder, *flags, *trainer(steps=14)).ends(0)
        train(folder, *flags, *trainer(**mix), devices=DEVICES).ends(0)
        gap = _gap(folder, scratch / name)
        yield f"{name}: on 2 hosts, then 1 device, then {mix}: within {gap:.1e}"


def _mixes() -> Iterator[dict[str, Any]]:
    for *sizes, microbatches in itertools.product(*[[1, 2, 4, 8]] * len(OPTIONS), [1, 2]):
        mix = dict(zip(OPTIONS.values(), sizes, strict=True), microbatches=microbatches)
        if math.prod(sizes) == DEVICES:
            yield mix | {"replicas": 1}
        if math.prod(sizes) <= DEVICES and mix["replicas"] < DEVICES:
            yield mix | {"sharded": True}


def _sample(rng: random.Random) -> list[dict[str, Any]]:
    while True:
        mixes = rng.sample(list(_mixes()), SAMPLED)
        used = {name for mix in mixes for name, size in mix.items() if size > 1}
        taken = (math.prod(x[name] for name in OPTIONS.values()) for x in mixes if "sharded" in x)
        if used == {*OPTIONS.values(), "microbatches"} and min(taken) < DEVICES:
            return mixes


def _gap(folder: Path, reference: Path) -> float:
    pairs = zip(*([*losses(x), losses(x, "eval")[-1]] for x in (folder, reference)), strict=True)
    gap = max(abs(a[1] - b[1]) for a, b in pairs)
    assert gap < 1e-3, f"The losses of {folder} differ by {gap}."
    return gap
