"""From plots to the bytes of a PNG, a PDF or an SVG."""

import io
import re
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from ginrail.parallel.messages import warn
from ginrail.reports.figures.layout import Plot
from ginrail.reports.ownership import MARK

_STYLE: dict[str, Any] = {
    # Names stay text, and a $ in one stays a $.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": MARK,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "axes.grid": True,
    "axes.linewidth": 0.6,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": "medium",
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 6),
    "grid.color": "0.92",
    "grid.linewidth": 0.5,
    "axes.axisbelow": True,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "xtick.minor.pad": 5,  # In line with the major labels.
    "lines.markersize": 2.5,
}
# Without a date, the same runs give the same bytes.
_METADATA: dict[str, dict[str, Any]] = {
    "png": {"Software": MARK},
    "pdf": {"Creator": MARK, "CreationDate": None},
    "svg": {},
}


def drawn(parts: Sequence[Plot], form: str) -> bytes:
    """The parts, one above the other."""
    style: Any = ["default", _STYLE | {"font.size": parts[0].font_size}]
    with matplotlib.style.context(style), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        heights, content = [part.height for part in parts], io.BytesIO()
        figure = Figure((max(part.width for part in parts), sum(heights)), layout="constrained")
        places = figure.subfigures(len(parts), squeeze=False, height_ratios=heights)
        for part, place in zip(parts, places.flat, strict=True):
            part.draw(place)
        figure.savefig(content, format=form, dpi=120, metadata=_METADATA[form])
    if form == "svg":  # Its viewer has fonts of its own.
        return re.sub(rb"(?s)\A.*?(?=<svg)|<metadata>.*?</metadata>", b"", content.getvalue())
    if any(re.match("Glyph .* missing", str(warning.message)) for warning in caught):
        warn("The figure's font lacks some of the names' letters. An .svg or .html shows them.")
    return content.getvalue()
