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

    from ginrail.config import load_config
    from ginrail.training import Trainer
    from ginrail.training.plan import describe, plan

    load_config(options.config, options.gin_param, options.data)
    figures = plan(Trainer(), options.topology)  # type: ignore[call-arg]
    print(json.dumps(figures) if options.json else describe(figures))
