"""`ginrail report`."""

import json

from absl import flags

from ginrail.cli.arguments import Arguments, new_flags

USAGE = "ginrail report RUN... [--output=FILE]"
FLAGS = new_flags(bindings=False)
flags.DEFINE_string(
    "output",
    "report.html",
    "A page (.html, .png), a figure (.pdf, .svg) or a table (.csv, .md, .tex).",
    FLAGS,
)
flags.DEFINE_list("metrics", [], "Names or patterns, as in train/loss,wiki/loss.", FLAGS)
flags.DEFINE_string("x", "steps", "The x axis: steps, tokens, examples, flops or time.", FLAGS)
flags.DEFINE_bool("log_x", False, "A logarithmic x axis.", FLAGS)
flags.DEFINE_bool("log_y", False, "Logarithmic y axes.", FLAGS)
flags.DEFINE_float(
    "smoothing", 0.0, "The weight of a moving average of training curves.", flag_values=FLAGS
)


def run(arguments: Arguments) -> None:
    from ginrail.reports.report import Report, View
    from ginrail.reports.writing import write

    given = arguments.flags
    view = View(given.metrics, given.x.lower(), given.log_x, given.log_y, given.smoothing)
    report = Report(arguments.runs, view)
    numbers = report.numbers() if given.json else {}
    write(report, given.output)
    result = {"runs": len(report.runs), "output": given.output, **numbers}
    print(json.dumps(result) if given.json else "Wrote {runs} run(s) to {output}".format(**result))
