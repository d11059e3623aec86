"""A report as one HTML page that needs nothing else, or as a PNG."""

import io
import re
import warnings
from collections.abc import Sequence
from html import escape
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from ginrail.errors import UsageError, first_line
from ginrail.paths import as_path, write_whole
from ginrail.reports.figures import WIDTH, Curves, Effects, Text
from ginrail.reports.runs import Run, Sweep, read_all
from ginrail.reports.tables import Table, tables

# Names stay text, and a $ in one stays a $.
_STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 9}
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>ginrail report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em; }
svg { width: 100%; height: auto; }
div { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: 0.2em 1.2em 0.2em 0; border-bottom: 1px solid #ddd; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f5f5f5; padding: 1em; }
</style>
<h1>ginrail report</h1>
"""


def write_report(paths: Sequence[str], output: str) -> int:
    """Returns the number of runs in it."""
    file = as_path(output)
    if file.suffix.lower() not in (".html", ".htm", ".png"):
        raise UsageError(f"--output is {output}. End its name with .html or .png.")
    runs, sweeps = read_all(paths)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser has its own fonts.
        content = (_picture if file.suffix.lower() == ".png" else _page)(runs, sweeps)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, content)
    except OSError as error:
        raise UsageError(
            f"Can't write {file}: {first_line(error)}. Name another --output."
        ) from None
    return len(runs)


def _picture(runs: Sequence[Run], sweeps: Sequence[Sweep]) -> bytes:
    texts = [Text(*item) for item in tables(runs, []).items()]
    return _drawn([Curves(runs), *map(Effects, sweeps), *texts], "png")


def _page(runs: Sequence[Run], sweeps: Sequence[Sweep]) -> bytes:
    sections = [("Learning curves", _svg(Curves(runs)))]
    sections += [(f"{x.metric} against each parameter", _svg(Effects(x))) for x in sweeps]
    sections += [(title, _table(table)) for title, table in tables(runs, sweeps).items()]
    sections += [
        (f"A sample of {x.name}", f"<pre>{escape(x.sample)}</pre>") for x in runs if x.sample
    ]
    body = "".join(f"<h2>{escape(title)}</h2>\n{content}\n" for title, content in sections)
    return (_HEAD + body).encode(errors="replace")


def _table(table: Table) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    return (
        f"<div><table>{row(table[0], 'th')}{''.join(row(x, 'td') for x in table[1:])}</table></div>"
    )


def _svg(part: Any) -> str:
    return re.sub(r"(?s)\A.*?(?=<svg)|<metadata>.*?</metadata>", "", _drawn([part], "svg").decode())


def _drawn(parts: Sequence[Any], form: str) -> bytes:
    heights, content = [part.height for part in parts], io.BytesIO()
    figure = Figure((WIDTH, sum(heights)), layout="constrained")
    places = figure.subfigures(len(parts), squeeze=False, height_ratios=heights)
    for part, place in zip(parts, places.flat, strict=True):
        part.draw(place)
    figure.savefig(content, format=form, dpi=90)
    return content.getvalue()
