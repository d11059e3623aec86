"""Compares population-based training with a random search, for docs/population.md.

usage: scripts/run python scripts/compare_population.py --data=input.txt [--runs=FOLDER]

The search trains the population's first settings to the end, so both take as many steps, from the
same draws. It can be stopped and started again.
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

from ginrail.base.shipped import SHIPPED

BINDINGS = {
    "SEQ_LEN": 32,
    "DecoderLM.d_model": 32,
    "DecoderLM.d_ff": 64,
    "DecoderLM.n_layers": 1,
    "DecoderLM.n_heads": 2,
    "DotProductAttention.dropout": None,
    "Trainer.log_every": 50,
    "Trainer.eval_examples": 512,
}


def write_splits(text: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    a, b = len(text) * 18 // 20, len(text) * 19 // 20
    for name, part in {"train": text[:a], "validation": text[a:b], "test": text[b:]}.items():
        if not (file := folder / f"{name}.txt").exists():
            file.write_text(part)


def swept(flags: argparse.Namespace, sweep: Path, seed: int, folder: Path) -> dict[str, Any]:
    """The winner's figures, and the sweep's summary."""
    if not (folder / "best.gin").exists():
        bindings = BINDINGS | {"STEPS": flags.steps, "Trainer.seed": seed}
        command = ["ginrail", "sweep", "--config=decoder_tiny.gin", f"--sweep={sweep}"]
        command += [f"--data={flags.runs / 'data'}", f"--output_dir={folder}"]
        subprocess.run([*command, *(f"--gin.{k}={x}" for k, x in bindings.items())], check=True)
    summary = json.loads((folder / "sweep.json").read_text())
    complete = [x for x in summary["trials"] if x["state"] == "complete"]
    best = min(complete, key=lambda x: x["value"])
    log = (folder / f"trials/{best['trial']:03}/metrics.jsonl").read_text()
    return summary | {
        "validation": best["value"],
        "test": json.loads(log.splitlines()[-1])["test/loss"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--runs", type=Path, default=Path("runs/population"))
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags = parser.parse_args()
    write_splits(flags.data.read_text(), flags.runs / "data")
    for seed in flags.seeds:
        evolved = swept(flags, SHIPPED / "sweeps/population.yaml", seed, flags.runs / f"pbt{seed}")
        first = [x["setting"] for x in evolved["trials"][: evolved["population"]]]
        draws = flags.runs / f"random{seed}.yaml"
        draws.write_text(json.dumps({"together": {k: [x[k] for x in first] for k in first[0]}}))
        searched = swept(flags, draws, seed, draws.with_suffix(""))
        for name, x in {"population": evolved, "random search": searched}.items():
            print(f"seed {seed}, {name}: validation {x['validation']:.4f}, test {x['test']:.4f}")


if __name__ == "__main__":
    main()
