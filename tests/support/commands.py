"""The commands in this process, which saves the seconds that starting one takes."""

import contextlib
import gc
import io
from pathlib import Path
from typing import NamedTuple

# Its first import closes the stream that absl logs to, unless that is still sys.stderr.
import submitit  # noqa: F401

from ginrail.cli import main

CASES = Path(__file__).parents[1] / "cases"
# A language model and a classifier that train in a moment.
MICRO = f"--config={CASES / 'micro.gin'}", f"--data={CASES / 'prose.txt'}"
CLASSIFIER = f"--config={CASES / 'small_classifier.gin'}", f"--data={CASES / 'three.csv'}"


class Ended(NamedTuple):
    stdout: str
    stderr: str


def command(*arguments, status=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        actual = main.run(list(map(str, arguments)))
    gc.unfreeze()
    assert actual == status, err.getvalue()
    return Ended(out.getvalue(), err.getvalue())
