"""Trains experts and dense models of equal active FLOPs, for the study in docs/experts.md.

usage: taskset -c 0 scripts/run python scripts/experts_study.py FOLDER [--steps=N] [--only=NAME]
Finished runs are skipped. Time is the process's CPU time in steps, so pin it to one core.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from ginrail.config import load_config
from ginrail.training import Trainer

COMMON = ["DecoderLM.dropout = None", "DotProductAttention.dropout = None", "DecoderLM.n_heads = 2"]
COMMON += ["Trainer.eval_every = 100000", "Trainer.eval_examples = 256", "Trainer.log_every = 50"]
COMMON += ["MultifactorSchedule.constant = 0.008"]
DENSE = "decoder_tiny.gin", "DecoderLM.d_ff = 256"
EXPERTS = "moe_tiny.gin", "Experts.hidden = 128"
BY_BIAS = "Router.balance_weight = None", "Router.bias_rate = 0.001"
# Each one's config and bindings, seeds, and multiple of the steps.
VARIANTS = {
    "dense": (DENSE, [0, 1], 1),
    "experts, loss": (EXPERTS, [0, 1], 1),
    "experts, bias": ((*EXPERTS, *BY_BIAS), [0], 1),
    "dense, longer": (DENSE, [0, 1], 1.5),
}


def trained(config: str, *bindings: str, steps: int, seed: int) -> dict[str, Any]:
    load_config(config, [*COMMON, *bindings, f"STEPS = {steps}", f"Trainer.seed = {seed}"])
    with tempfile.TemporaryDirectory() as folder, Trainer(output_dir=folder).open() as run:
        run.advance(1)  # which compiles
        start = time.process_time()
        run.advance(steps - 2)
        seconds = time.process_time() - start
        bits = run.advance()["bits_per_byte"]  # The last step is followed by the evaluation.
        loads = [x for path, x in run.variables.state.items() if path.endswith("expert_load")]
        loads = [len(load) * share for load in loads for share in load.tolist()]
    return {"seconds": seconds, "bits": bits, "loads": loads}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--only", choices=VARIANTS, action="append")
    flags = parser.parse_args()
    flags.folder.mkdir(parents=True, exist_ok=True)
    for name in flags.only or VARIANTS:
        (bindings, seeds, multiple), runs = VARIANTS[name], []
        for seed in seeds:
            if not (file := flags.folder / f"{name} {seed}.json").exists():
                found = trained(*bindings, steps=round(multiple * flags.steps), seed=seed)
                file.write_text(json.dumps(found))
            runs.append(json.loads(file.read_text()))
        loads = [load for run in runs for load in run["loads"]] or [1]
        seconds = statistics.mean(run["seconds"] for run in runs)
        scores = ", ".join(f"{run['bits']:.3f}" for run in runs)
        print(f"| {name} | {seconds:.1f} | {scores} | {min(loads):.2f} to {max(loads):.2f} |")


if __name__ == "__main__":
    main()
