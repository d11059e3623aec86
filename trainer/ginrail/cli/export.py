"""`ginrail export`."""

import json

from absl import flags

from ginrail.cli.arguments import Arguments, new_flags

USAGE = "ginrail export RUN --output=DIR [--checkpoint=best]"
FLAGS = new_flags(checkpoint=True)
flags.DEFINE_string("output", None, "A new or empty folder.", FLAGS)


def run(arguments: Arguments) -> None:
    from ginrail.inference import load

    options = arguments.flags
    model = load(arguments.runs[0], options.checkpoint, options.gin_param)
    model.export(options.output)
    result = {"step": model.step, "output": options.output}
    print(
        json.dumps(result) if options.json else "Exported step {step} to {output}".format(**result)
    )
