"""`ginrail plan`."""

import json
import os
from typing import Any

from ginrail.cli.arguments import CONFIG, JSON, Flag

USAGE = "ginrail plan --config=FILE [--topology=h100:2x8] [--search] [--json] [--gin.A.b=1 ...]"
FLAGS = [
    *CONFIG,
    Flag("topology=NAME", "Hosts x GPUs, such as h100:2x8, or a TPU slice, such as v5e:4x4."),
    Flag("search", "Try the meshes and choices of recomputation, and list those that fit."),
    JSON,
]


def run(flags: Any) -> None:
    if flags.topology:
        # The accelerator's library is needed only as a compiler.
        os.environ["JAX_PLATFORMS"] = "cpu"

    from ginrail.checks.plan import describe, plan
    from ginrail.checks.search import describe_search, search
    from ginrail.config.loading import load

    find, described = (search, describe_search) if flags.search else (plan, describe)
    config = load(flags.config, flags.gin_param, flags.data)
    with config.locating():
        figures = find(config.trainer(), flags.topology)
    print(json.dumps(figures) if flags.json else described(figures))
