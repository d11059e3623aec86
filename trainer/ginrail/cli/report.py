"""`ginrail report`."""

import json
from typing import Any

from absl.flags import FloatParser, ListParser

from ginrail.cli.arguments import JSON, Flag

USAGE = "ginrail report RUN... [--output=FILE]"
FLAGS = [
    Flag(
        "output=FILE",
        "A page (.html, .png), a figure (.pdf, .svg) or a table (.csv, .md, .tex).",
        "report.html",
    ),
    Flag("metrics=A,B", "Names or patterns, as in train/loss,wiki/loss.", [], ListParser()),
    Flag("x=AXIS", "The x axis: steps, tokens, examples, flops or time.", "steps"),
    Flag("log_x", "A logarithmic x axis."),
    Flag("log_y", "Logarithmic y axes."),
    Flag("smoothing=X", "The weight of a moving average of training curves.", 0.0, FloatParser()),
    Flag("scaling", "Draw IsoFLOP curves, and fit the loss against size and tokens."),
    JSON,
]


def run(flags: Any, *folders: str) -> None:
    from ginrail.reports.report import Report, View
    from ginrail.reports.scaling import Scaling
    from ginrail.reports.writing import write

    view = View(flags.metrics, flags.x.lower(), flags.log_x, flags.log_y, flags.smoothing)
    report = Report(folders, view)
    numbers = report.numbers() if flags.json else {}
    scaling = Scaling(report) if flags.scaling else None
    write(report, flags.output, scaling)
    if scaling and flags.json:
        numbers["scaling"] = scaling.numbers()
    elif scaling:
        print(scaling)
    result = {"runs": len(report.runs), "output": flags.output, **numbers}
    print(json.dumps(result) if flags.json else "Wrote {runs} run(s) to {output}".format(**result))
