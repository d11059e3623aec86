"""Trains the models of docs/attention.md, then prints its table and draws its figure.

Pin it to one core, as with `taskset -c 0`. A finished run isn't trained again.
"""

import argparse
import itertools
import json
import math
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from matplotlib.figure import Figure

from ginrail.config import load_config
from ginrail.training import Trainer

WIDTH, HIDDEN, HEADS, WINDOW = 64, 128, 2, 32
# For a run at 1,024 tokens. Longer rows make fewer steps, so both grow as the length's root.
BUDGETS = {"FLOPs": 2.5e11, "time": 8.0}


class SecondLayer(NamedTuple):
    pattern: str
    next_values: bool
    rotary: bool

    def flops_per_token(self, length: int) -> float:
        """Of the whole model's products, in both passes. A key that is masked costs nothing."""
        keys = WINDOW + (length / 2 if self.pattern == "DotProductAttention" else 2 * WINDOW)
        projections = (8 - self.next_values) * WIDTH
        return 6 * WIDTH * (projections + 2 * 3 * HIDDEN + 2 * 256 + 2 * keys)


LAYERS = {
    "lsh": SecondLayer("LSHAttention", True, False),
    "exact": SecondLayer("DotProductAttention", True, False),
    "local": SecondLayer("LocalAttention", True, True),
    # Those above are the figure's.
    "plain-local": SecondLayer("LocalAttention", False, True),
    "plain-exact": SecondLayer("DotProductAttention", False, True),
    "lsh-rotary": SecondLayer("LSHAttention", True, True),
    "exact-rotary": SecondLayer("DotProductAttention", True, True),
    "local-no-rotary": SecondLayer("LocalAttention", True, False),
}


class Cell(NamedTuple):
    text: str
    length: int
    layer: str

    @property
    def batch_size(self) -> int:
        return max(1, 2048 // self.length)


def bindings(cell: Cell, steps: int) -> list[str]:
    """For a run of about so many steps. Every local or LSH second layer sees 64 keys."""
    layer = LAYERS[cell.layer]
    values = {
        "SEQ_LEN": cell.length,
        "STEPS": 10**9,
        "ReformerLM.d_model": WIDTH,
        "ReformerLM.d_ff": HIDDEN,
        "ReformerLM.n_heads": HEADS,
        "ReformerLM.recompute": "'none'",
        "ReformerLM.attention": f"[@LocalAttention(), @second/{layer.pattern}()]",
        "ReformerLM.rotary": [True, layer.rotary],
        f"second/{layer.pattern}.next_values": layer.next_values,
        # A constant rate, with weights averaged over about the last tenth, lets a run end anywhere.
        "WarmupStableDecay.peak": 0.02,
        "WarmupStableDecay.warmup_steps": min(10, steps // 10),
        "Trainer.ema_decay": max(0.0, 1 - 10 / steps),
        "Trainer.batch_size": cell.batch_size,
        "Trainer.eval_examples": 2**17 // cell.length,
        "Trainer.log_every": 100,
        "Trainer.eval_every": 10**9,
        "Trainer.checkpoint_every": 10**9,
        "Trainer.checkpoint_seconds": 10**9,
    }
    if layer.pattern == "LocalAttention":
        values["second/LocalAttention.window"] = 2 * WINDOW
    if layer.pattern == "LSHAttention":
        values["LSHAttention.n_buckets"] = 2 * round(math.sqrt(cell.length) / 2)
    return [f"{name} = {value}" for name, value in values.items()]


def measure(cell: Cell, path: str | None, budget: float, seed: int) -> dict[str, Any]:
    """One run, which is evaluated as it reaches each budget."""
    budget *= math.sqrt(cell.length / 1024)
    step_flops = cell.batch_size * cell.length * LAYERS[cell.layer].flops_per_token(cell.length)
    steps, limit = max(2, round(budget * BUDGETS["FLOPs"] / step_flops)), budget * BUDGETS["time"]
    load_config("reformer_fast.gin", [*bindings(cell, steps), f"Trainer.seed = {seed}"], data=path)
    found: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder, Trainer(output_dir=folder).open() as run:
        run.advance(1)  # It compiles, so it is charged at the others' mean.
        clock, count = 0.0, 1
        while len(found) < len(BUDGETS):
            start = time.process_time()
            run.advance(count)
            jax.block_until_ready(run.variables)
            clock += time.process_time() - start
            each = clock / (run.step - 1)
            left = {"FLOPs": steps - run.step, "time": round(limit / each) - run.step}
            left = {name: n for name, n in left.items() if name not in found}
            for name in [name for name, n in left.items() if n <= 0]:
                bits = run.evaluate()["bits_per_byte"]
                found[name] = {"bits_per_byte": bits, "steps": run.step, "seconds": each * run.step}
            count = max(1, min(run.step * 4, *(n // 2 if n > 0 else 10**9 for n in left.values())))
    return found


def table(results: dict[Cell, Any], layers: Sequence[str]) -> str:
    lines = [["text", "tokens", "equal", *layers], ["---"] * (3 + len(layers))]
    for (text, length), budget in itertools.product(dict.fromkeys(x[:2] for x in results), BUDGETS):
        ends = [results[Cell(text, length, layer)][budget] for layer in layers]
        figures = [f"{end['bits_per_byte']:.3f} ({end['steps']:,})" for end in ends]
        lines.append([text, f"{length:,}", budget, *figures])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(results: dict[Cell, Any], file: Path) -> None:
    texts, lengths, layers = (list(dict.fromkeys(x)) for x in zip(*results, strict=True))
    figure = Figure((11, 3 * len(texts)), layout="constrained")
    grid = figure.subplots(len(texts), len(BUDGETS), sharey=True, squeeze=False)
    for axes, (text, budget) in zip(grid.flat, itertools.product(texts, BUDGETS), strict=True):
        for place, length in enumerate(lengths):
            bits = [results[Cell(text, length, x)][budget]["bits_per_byte"] for x in layers]
            places = [place + (i + 0.5) / (len(layers) + 0.6) - 0.43 for i in range(len(layers))]
            colors = [f"C{i}" for i in range(len(layers))]
            bars = axes.bar(places, bits, 0.95 / (len(layers) + 0.6), color=colors)
            axes.bar_label(bars, fmt="%.2f", size=8)
            best = bits.index(min(bits))
            axes.plot(places[best], bits[best] / 2, "w*", markersize=14)
        axes.set_xticks(range(len(lengths)), [f"{length:,} tokens" for length in lengths])
        axes.set(title=f"{text.capitalize()}, equal {budget}", ymargin=0.1)
    figure.supylabel("held-out bits per byte (a star marks the lowest)", size="medium")
    figure.legend(bars, layers, loc="outside upper center", ncols=len(layers), title="second layer")
    figure.savefig(file, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prose", help="a text file; without one, only code is trained on")
    parser.add_argument("--code", help="by default, Python's standard library")
    parser.add_argument("--budget", type=float, default=1.0, help=f"a multiple of {BUDGETS}")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 4096, 16384])
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS)[:3])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/attention"))
    flags = parser.parse_args()
    paths = {"code": flags.code} | ({"prose": flags.prose} if flags.prose else {})
    flags.output_dir.mkdir(parents=True, exist_ok=True)
    results = {}
    for cell in itertools.starmap(Cell, itertools.product(paths, flags.lengths, flags.layers)):
        path = paths[cell.text]
        name = *cell, Path(path or "python").name, f"budget{flags.budget}", f"seed{flags.seed}"
        file = flags.output_dir / f"{'_'.join(map(str, name))}.json"
        if not file.exists():
            file.write_text(json.dumps(measure(cell, path, flags.budget, flags.seed)))
        results[cell] = json.loads(file.read_text())
    print(table(results, flags.layers))
    draw(results, flags.output_dir / "attention.png")


if __name__ == "__main__":
    main()
