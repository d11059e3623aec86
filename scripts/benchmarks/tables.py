"""The benchmark's figures, as Markdown and as a plot."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

LENGTHS = {"r4k": 4096, "r16k": 16384, "r64k": 65536}
LESS_ARITHMETIC = "ginrail, activations kept: less arithmetic"


def describe(found: dict[str, Any]) -> str:
    lines = []
    if "steps" in found:
        head = (
            "workload",
            "trainer",
            "s/step",
            "speed over Trax",
            "peak MiB",
            "compile s",
            "of ceiling",
        )
        lines += [*table(head, _steps(found)), ""]
    return "\n".join([*lines, *table(("measure", "figure"), _others(found))])


def plot(found: dict[str, Any], file: Path) -> None:
    figure, runs = Figure((10, 3.6), layout="constrained"), _runs(found)
    time, memory = figure.subplots(1, 2)
    for who in runs["r64k"]:
        speeds = [1e6 * _median(runs[name][who], "step") / n for name, n in LENGTHS.items()]
        time.plot(list(LENGTHS.values()), speeds, "o-", label=who)
        memory.plot(list(LENGTHS.values()), [_median(runs[x][who], "mib") for x in LENGTHS], "o-")
    for axes, title in [(time, "microseconds per token"), (memory, "peak MiB")]:
        axes.set(title=title, xlabel="tokens", xscale="log", ylim=(0, None))
        axes.set_xticks(list(LENGTHS.values()), [f"{n:,}" for n in LENGTHS.values()])
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(file, dpi=90)


def _steps(found: dict[str, Any]) -> Iterator[Sequence[str]]:
    for name, entrants in _runs(found).items():
        for who, runs in entrants.items():
            theirs, own = ([run["step"] for run in x] for x in (entrants["Trax"], runs))
            dtype = "bfloat16" if "bfloat16" in who else "float32"
            best = found["steps"]["flops"][name] / _median(found["steps"]["ceilings"], dtype)
            is_whole = "ginrail" in who and who != LESS_ARITHMETIC
            yield (
                name,
                who,
                f"{_median(runs, 'step'):#.4g}",
                "" if who == "Trax" else ratio(theirs, own),
                f"{_median(runs, 'mib'):,.0f}",
                ""
                if who in found.get("others", {}).get(name, {})
                else f"{_median(runs, 'compile'):.1f}",
                f"{best / _median(runs, 'step'):.0%}" if is_whole else "",
            )


def _others(found: dict[str, Any]) -> Iterator[Sequence[str]]:
    if steps := found.get("steps"):
        for dtype in ("float32", "bfloat16"):
            yield (
                f"the ceiling in {dtype}, GFLOP/s",
                _spread([x[dtype] / 1e9 for x in steps["ceilings"]], 0),
            )
        short, long = (steps["runs"].get(name, {}).get("ginrail", []) for name in ("r4k", "r64k"))
        if ratios := [b["step"] / 16 / a["step"] for a in short for b in long]:
            yield "time per token at 65,536 over that at 4,096", _spread(ratios)
    if runs := found.get("exact"):
        yield (
            "a DecoderLM step of 4,096 tokens, Flax NNX's, and the speed over it",
            f"{_median(runs, 'decoder'):.2f} s, {_median(runs, 'flax'):.2f} s; "
            + ratio([x["flax"] for x in runs], [x["decoder"] for x in runs]),
        )
    for dtype, run in zip(["float32", "bfloat16"], found.get("precision", []), strict=False):
        yield (
            f"reformer.gin in {dtype}",
            "{bits_per_byte:.3f} bits/byte, {seconds:.0f} s, {mib:,.0f} MiB".format(**run),
        )
    if run := found.get("longest"):
        yield "one step of 524,288 tokens", f"{run['step']:.0f} s, {run['mib'] / 1024:.2f} GiB"
    if run := found.get("decoding"):
        yield (
            "a token at position 1,000 and at 16,000",
            " and ".join(f"{1e3 * x:.2f} ms" for x in run.values()),
        )
    if run := found.get("overhead"):
        extra = [a - b for a, b in zip(run["trainer"], run["bare"], strict=True)]
        yield "the Trainer's overhead, %", _spread([100 * x / run["full"][0] for x in extra], 1)
    for size, (first, second) in found.get("corpus", {}).items():
        figures = f"{first['seconds']:.2f} s and {second['seconds']:.2f} s; {first['mib']:.0f} MiB"
        yield f"{size} MB of text: time to the first batch, cold and cached; heap memory", figures
    for kind, sizes in found.get("records", {}).items():
        for count, (first, second) in sizes.items():
            yield (
                f"{int(count):,} {kind}: CPU time to the first batch, cold and cached; peak memory",
                f"{first['cpu_seconds']:.0f} s and {second['cpu_seconds']:.2f} s; "
                f"{first['mib']:.0f} and {second['mib']:.0f} MiB",
            )
    if run := found.get("starting"):
        yield "`train --help`, seconds", _spread(run["help"])
        yield "a resume to the end of its first step, seconds", _spread(run["resume"])


def _runs(found: dict[str, Any]) -> dict[str, dict[str, list[dict[str, float]]]]:
    return {
        name: entrants | {who: [run] for who, run in found.get("others", {}).get(name, {}).items()}
        for name, entrants in found["steps"]["runs"].items()
    }


def _median(runs: Iterable[dict[str, float]], name: str) -> float:
    return statistics.median(run[name] for run in runs)


def ratio(theirs: Sequence[float], ours: Sequence[float]) -> str:
    """That of the medians, which a reader can check, then the lowest and highest of any round."""
    middle = f"{statistics.median(theirs) / statistics.median(ours):.2f}"
    rounds = [a / b for a, b in zip(theirs, ours, strict=False)]
    return f"{middle} ({min(rounds):.2f} to {max(rounds):.2f})" if len(rounds) > 1 else middle


def _spread(values: Sequence[float], digits: int = 2) -> str:
    middle, low, high = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows]]
