"""Tables as HTML, Markdown, LaTeX and CSV. In each, a name is text and never markup."""

import html
import re
from collections.abc import Callable
from typing import Any

from ginrail.reports.labels import printable
from ginrail.reports.ownership import CSV_FIRST, CSV_LAST, LATEX_MARK, MARKDOWN_MARK
from ginrail.reports.report import Report
from ginrail.reports.tables import Cell, Number, Table, setting_columns
from ginrail.runs.totals import Scale
from ginrail.sweeps.results import csv_of

_LATEX = {c: f"\\{c}" for c in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    # After the end of a row, these would be its arguments.
    "[": "{[}",
    "*": "{*}",
}


def as_html(table: Table) -> str:
    def row(cells: list[Any], tag: str) -> str:
        texts = [_text(cell, html.escape, "<strong>{}</strong>") for cell in cells]
        inner = (f"<{tag}{kind}>{text}</{tag}>" for kind, text in zip(kinds, texts, strict=True))
        return f"<tr>{''.join(inner)}</tr>\n"

    kinds = [' class="number"' * table.is_numeric(n) for n in range(len(table.header))]
    rows = row(table.header, "th") + "".join(row(cells, "td") for cells in table.rows)
    notes = f"<p>{html.escape(' '.join(table.notes))}</p>" if table.notes else ""
    return f"<div><table>{rows}</table></div>{notes}" if table.rows else notes


def as_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        # An underscore inside a word is plain.
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    rule = ["---:" if table.is_numeric(n) else "---" for n in range(len(table.header))]
    head, *rows = _texts(table, escape, "**{}**")
    lines = [f"| {' | '.join(cells)} |" for cells in (head, rule, *rows)]
    notes = ["", escape(printable(" ".join(table.notes)))] if table.notes else []
    return "\n".join([MARKDOWN_MARK, "", *lines, *notes, ""])


def as_latex(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))

    kinds = "".join("r" if table.is_numeric(n) else "l" for n in range(len(table.header)))
    head, *rows = (" & ".join(cells) + r" \\" for cells in _texts(table, escape, r"\textbf{{{}}}"))
    notes = [
        rf"\multicolumn{{{len(kinds)}}}{{l}}{{\footnotesize {escape(printable(note))}}} \\"
        for note in table.notes
    ]
    body = [r"\toprule", head, r"\midrule", *rows, r"\bottomrule", *notes]
    start = [LATEX_MARK, r"% It needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{kinds}}}"]
    return "\n".join([*start, *body, r"\end{tabular}", ""])


def as_csv(report: Report) -> str:
    """The results for a program: nothing is rounded, and each figure has a column."""
    groups = report.groups
    columns: list[tuple[str, list[Any]]] = []
    for key in setting_columns(groups):
        columns.append((key, [x.bindings.get(key, "").strip("'") for x in groups]))
    for metric in report.tabulated:
        scores = [group.score(metric) for group in groups]
        columns.append((metric.heading, [x and x.mean for x in scores]))
        columns.append((f"{metric.heading} spread", [x and x.spread for x in scores]))
        if any(subsets := [x and x.subset for x in scores]):
            columns.append((f"{metric.heading} subset", subsets))
    columns += [(name, [getattr(x.scale, name) for x in groups]) for name in Scale._fields]
    rows: list[list[Any]] = [[*CSV_FIRST, *(name for name, _ in columns), *CSV_LAST]]
    for n, x in enumerate(groups):
        steps = min((run.steps for run in x.runs), default=0)
        own, names = [cells[n] for _, cells in columns], ", ".join(run.name for run in x.runs)
        rows.append([x.rank, x.label, x.seeds, steps, *own, x.note, names])
    return csv_of(rows)


def _texts(table: Table, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    return [[_text(cell, escape, bold) for cell in row] for row in table.lines]


def _text(cell: Cell, escape: Callable[[str], str], bold: str) -> str:
    text = escape(printable(str(cell)))
    return bold.format(text) if isinstance(cell, Number) and cell.is_best else text
