"""`ginrail plan`."""

import json
import os

from absl import flags

from ginrail.cli.arguments import Arguments, new_flags

USAGE = "ginrail plan --config=FILE [--topology=v5e:4x4] [--json] [--gin.Trainer.sharded=True ...]"
FLAGS = new_flags(config=True, data=True)
flags.DEFINE_string(
    "topology", None, "A TPU slice, such as v5e:4x4, in place of the local devices.", FLAGS
)


def run(arguments: Arguments) -> None:
    options = arguments.flags
    if options.topology:
        os.environ["JAX_PLATFORMS"] = "cpu"  # The TPU's library is needed only as a compiler.

    from ginrail.checks.plan import describe, plan
    from ginrail.config.loading import load

    config = load(options.config, options.gin_param, options.data)
    with config.locating():
        figures = plan(config.trainer(), options.topology)
    print(json.dumps(figures) if options.json else describe(figures))
