"""Sweeps the rate at four widths, with muP and without, and draws the figure of docs/mup.md.

usage: scripts/run python scripts/mup_sweep.py --data=input.txt [--runs=FOLDER] [--figure=FILE]

It can be stopped and started again. A finished run isn't trained again.
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from ginrail.data import Characters, Text
from ginrail.optim import AdamW, WarmupCosine
from ginrail.training import Trainer
from ginrail_models import DecoderLM

BASE, WIDTHS, D_HEAD = 32, (32, 64, 128, 256), 16
# Of the peak rates, to base 2. Lower ones are added until the best isn't the lowest.
EXPONENTS = range(-10, -2)
STEPS = 200


def loss_of(flags: argparse.Namespace, width: int, base_width: int | None, exponent: int) -> float:
    # At the base width, both sides are the same run.
    base_width = None if width == BASE else base_width
    folder = flags.runs / f"width_{width}_base_{base_width}_rate_{exponent}"
    if not (result := folder.with_suffix(".json")).exists():
        trainer = Trainer(
            DecoderLM(
                68, width, 3 * width, 2, width // D_HEAD, d_head=D_HEAD, base_width=base_width
            ),
            Text(flags.data, 32, tokenizer=Characters(68)),
            folder,
            steps=STEPS,
            batch_size=16,
            optimizer=AdamW,
            # As a schedule, so that a width's runs share one compiled step.
            schedule=WarmupCosine(2.0**exponent, warmup_steps=STEPS // 5),
            clip_norm=1.0,
            eval_every=STEPS,
            eval_examples=256,
        )
        result.write_text(json.dumps(trainer.train()))
    return json.loads(result.read_text())["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--runs", type=Path, default=Path("runs/mup"))
    parser.add_argument("--figure", default="docs/mup.png")
    flags, figure = parser.parse_args(), Figure((8, 3.4), layout="constrained")
    sides = {"without muP": None, f"base_width = {BASE}": BASE}
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, (title, base) in zip(panels, sides.items(), strict=True):
        for width in WIDTHS:
            losses = {exponent: loss_of(flags, width, base, exponent) for exponent in EXPONENTS}
            while (best := min(losses, key=losses.__getitem__)) == min(losses):
                losses = {best - 1: loss_of(flags, width, base, best - 1)} | losses
            print(f"{title}, width {width}: {losses[best]:.3f} at 2^{best}")
            rates = [2.0**exponent for exponent in losses]
            (line,) = axes.plot(rates, list(losses.values()), ".-", label=f"width {width}")
            axes.plot(2.0**best, losses[best], "*", color=line.get_color(), markersize=13)
        axes.set_xscale("log", base=2)
        axes.set(title=title, xlabel="peak learning rate")
    panels[0].set_ylabel("held-out loss, nats")
    panels[1].legend()
    figure.savefig(flags.figure, dpi=100)


if __name__ == "__main__":
    main()
