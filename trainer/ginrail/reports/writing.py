"""A report as a file, in the format that its name ends with."""

from collections.abc import Callable

from ginrail.base.errors import UsageError, first_line
from ginrail.base.paths import as_path, write_whole
from ginrail.reports import tables
from ginrail.reports.drawing import drawn
from ginrail.reports.figures import Effects, TablePicture, plots
from ginrail.reports.lineage import lineages
from ginrail.reports.ownership import SVG_MARK, is_ours
from ginrail.reports.page import page, results_title
from ginrail.reports.report import Report
from ginrail.reports.scaling import Scaling
from ginrail.reports.scaling_figure import ScalingFigure
from ginrail.reports.table_formats import as_csv, as_html, as_latex, as_markdown
from ginrail.sweeps.results import keys_of

_Formats = dict[str, Callable[[Report], str | bytes]]


def write(report: Report, output: str, scaling: Scaling | None = None) -> None:
    file = as_path(output)
    formats = _FORMATS | (_formats_of(scaling) if scaling else {})
    if (render := formats.get(file.suffix.lower())) is None:
        endings = ".pdf, .svg, .csv, .md, .tex, .html or .png"
        raise UsageError(f"--output is {output}. End its name with {endings}.")
    try:
        # An empty file, as from mktemp, has nothing to lose.
        if file.exists() and (old := file.read_bytes()) and not is_ours(old):
            raise UsageError(
                f"{file} exists, and `ginrail report` didn't write it. Remove it, or name another "
                "--output."
            )
        content = render(report)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, content.encode(errors="replace") if isinstance(content, str) else content)
    except OSError as error:
        raise UsageError(
            f"Can't write {file}: {first_line(error)}. Name another --output."
        ) from None


def _picture(report: Report) -> bytes:
    others = {
        "Bindings that differ": tables.all_differences(report),
        "Resumes": tables.resumes(report),
    }
    results = tables.results(report)
    parts = [
        *([TablePicture(results_title(report), results)] if results.rows else []),
        *lineages(report.sweeps),
        *plots(report),
        *(Effects(x) for x in report.sweeps if keys_of(x.results) and not x.population),
        *(TablePicture(title, table) for title, table in others.items() if table.rows),
    ]
    return drawn(parts, "png")


def _figure(report: Report, form: str) -> bytes:
    if not (report.plotted or report.breakdowns):
        raise UsageError("These runs have logged nothing to draw yet. Train further first.")
    return drawn(
        [*lineages(report.sweeps, is_for_paper=True), *plots(report, is_for_paper=True)], form
    )


def _formats_of(scaling: Scaling) -> _Formats:
    """A page gains a section, and a figure or a table is of the fit alone."""
    title, table = "Scaling laws", scaling.table()
    figure, for_paper = ScalingFigure(scaling), [ScalingFigure(scaling, is_for_paper=True)]

    def with_fit(report: Report) -> str:
        return page(report, [(title, drawn([figure], "svg").decode() + as_html(table))])

    return {
        ".html": with_fit,
        ".htm": with_fit,
        ".png": lambda _: drawn([figure, TablePicture(title, table, len(table.rows))], "png"),
        ".pdf": lambda _: drawn(for_paper, "pdf"),
        ".svg": lambda _: f"{SVG_MARK}\n".encode() + drawn(for_paper, "svg"),
        ".md": lambda _: as_markdown(table),
        ".tex": lambda _: as_latex(table),
    }


_FORMATS: _Formats = {
    ".html": page,
    ".htm": page,
    ".png": _picture,
    ".pdf": lambda report: _figure(report, "pdf"),
    ".svg": lambda report: f"{SVG_MARK}\n".encode() + _figure(report, "svg"),
    ".csv": as_csv,
    ".md": lambda report: as_markdown(tables.results(report)),
    ".tex": lambda report: as_latex(tables.results(report)),
}
