"""Kills, preempts and damages real runs, and checks that no work is lost.

usage: scripts/run python scripts/drill.py [--short] [--seed=N] [DRILL ...]
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

from drills import damage, failures, kills, meshes, mixed, topology

DRILLS = {
    "kills": kills,
    "topology": topology,
    "damage": damage,
    "failures": failures,
    "meshes": meshes,
    "mixed": mixed,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("drills", nargs="*", metavar="DRILL", help=", ".join(DRILLS))
    parser.add_argument("--short", action="store_true", help="fewer repetitions, as in CI")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.drills) - set(DRILLS):
        parser.error(f"no drill {min(unknown)}: choose from {', '.join(DRILLS)}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{scratch}/cache")
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        for name in options.drills or DRILLS:
            start, folder = time.monotonic(), Path(scratch, name)
            folder.mkdir()
            for finding in DRILLS[name].run(folder, random.Random(options.seed), options.short):
                print(f"{name}: {finding}", flush=True)
            print(f"{name}: passed in {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
