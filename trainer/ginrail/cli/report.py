"""`ginrail report`."""

import json

from absl import flags

from ginrail.cli.arguments import Arguments, new_flags

USAGE = "ginrail report RUN... [--output=FILE]"
FLAGS = new_flags(bindings=False)
flags.DEFINE_string("output", "report.html", "An .html or .png file. A RUN may be a sweep.", FLAGS)


def run(arguments: Arguments) -> None:
    from ginrail.reports.writing import write_report

    options = arguments.flags
    result = {"runs": write_report(arguments.runs, options.output), "output": options.output}
    print(
        json.dumps(result) if options.json else "Wrote {runs} run(s) to {output}".format(**result)
    )
