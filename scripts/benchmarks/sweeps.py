"""32 small trials on 2 workers from a cold cache, beside another checkout of ginrail.

usage: scripts/run python scripts/benchmarks/sweeps.py [--other=CHECKOUT]
For release 0.2: git worktree add ../ginrail-0.2 fc79250
The cost of a further trial is the CPU time of all processes, from the end of the 8th trial to that
of the 24th. Its steps are timed by the trials' own logs, on a core each.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from processes import HUGE_PAGES, OFFLINE

TRIALS, STEPS, EARLY, LATE = 32, 40, 8, 24
SPACE = {
    "MultifactorSchedule.constant": [round(0.001 * 1.5**n, 5) for n in range(TRIALS // 2)],
    "seeds": [1, 2],
}
FLAGS = "--config=decoder_tiny.gin", f"--gin.STEPS={STEPS}", "--gin.SEQ_LEN=16", "--workers=2"


def cpu_seconds(root: psutil.Process) -> float:
    total = 0.0
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])  # With its children that have ended.
    return total


def measured(checkout: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as out:
        Path(home, "rates.yaml").write_text(json.dumps(SPACE))
        environment = os.environ | OFFLINE | HUGE_PAGES | {"GINRAIL_CACHE": f"{home}/cache"}
        environment["PYTHONPATH"] = f"{checkout / 'trainer'}:{checkout / 'models'}"
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        command = [sys.executable, "-m", "ginrail.cli.main", "sweep", *FLAGS, "--sweep=rates.yaml"]
        start, used, said = time.perf_counter(), [], []
        process = psutil.Popen(
            [*command, "--output_dir=out"],
            cwd=home,
            env=environment,
            stdout=out,
            stderr=subprocess.PIPE,
            text=True,
        )
        for line in process.stderr:
            said.append(line)
            if " complete at step " in line:
                used.append((time.perf_counter() - start, cpu_seconds(process)))
        if process.wait() or len(used) != TRIALS:
            sys.exit("".join(said))
        seconds = time.perf_counter() - start
        logs = [x.read_text() for x in sorted(Path(home).glob("out/trials/*/metrics.jsonl"))]
    rows = [json.loads(line) for log in logs[EARLY:LATE] for line in log.splitlines()]
    steps = STEPS / statistics.median(x["steps_per_second"] for x in rows if x["split"] == "train")
    each = (used[LATE - 1][1] - used[EARLY - 1][1]) / (LATE - EARLY)
    figures = {"seconds": seconds, "first trial ends": used[0][0], "CPU a trial": each}
    return figures | {"its steps": steps, "beyond them": each - steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", type=Path, help="A checkout to compare with.")
    other = parser.parse_args().other
    found = []
    for checkout in [Path(__file__).parents[2], *([other] if other else [])]:
        found.append(measured(checkout.resolve()))
        print(checkout, *(f"{name} {x:.2f}" for name, x in found[-1].items()), sep="  ")
    if other:
        ours, theirs = found
        print(f"{theirs['seconds'] / ours['seconds']:.2f}x its speed")


if __name__ == "__main__":
    main()
