"""A report as a file, in the format that its name ends with."""

from ginrail.base.errors import UsageError, first_line
from ginrail.base.paths import as_path, write_whole
from ginrail.reports import tables
from ginrail.reports.figures import effect_plots, lineage_plots, metric_plots
from ginrail.reports.figures.drawing import drawn
from ginrail.reports.figures.layout import Plot
from ginrail.reports.figures.scaling import ScalingPlot
from ginrail.reports.figures.tables import TablePicture
from ginrail.reports.ownership import SVG_MARK, is_ours
from ginrail.reports.page import page, results_title
from ginrail.reports.report import Report
from ginrail.reports.scaling import Scaling
from ginrail.reports.table_formats import as_csv, as_latex, as_markdown

_ENDINGS = ".html", ".htm", ".png", ".pdf", ".svg", ".csv", ".md", ".tex"


def write(report: Report, output: str, scaling: Scaling | None = None) -> None:
    file = as_path(output)
    if (ending := file.suffix.lower()) not in _ENDINGS:
        endings = ".pdf, .svg, .csv, .md, .tex, .html or .png"
        raise UsageError(f"--output is {output}. End its name with {endings}.")
    try:
        # An empty file, as from mktemp, has nothing to lose.
        if file.exists() and (old := file.read_bytes()) and not is_ours(old):
            raise UsageError(
                f"{file} exists, and `ginrail report` didn't write it. Remove it, or name another "
                "--output."
            )
        content = _content(report, scaling, ending)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, content.encode(errors="replace") if isinstance(content, str) else content)
    except OSError as error:
        raise UsageError(
            f"Can't write {file}: {first_line(error)}. Name another --output."
        ) from None


def _content(report: Report, scaling: Scaling | None, ending: str) -> str | bytes:
    """With `scaling`, a page gains a section, and a figure or a table is of the fit alone."""
    match ending:
        case ".png":
            return drawn(_picture(report, scaling), "png")
        case ".pdf":
            return drawn(_for_paper(report, scaling), "pdf")
        case ".svg":
            return f"{SVG_MARK}\n".encode() + drawn(_for_paper(report, scaling), "svg")
        case ".csv":
            return as_csv(report)
        case ".md" | ".tex":
            table = scaling.table() if scaling else tables.results(report)
            return as_markdown(table) if ending == ".md" else as_latex(table)
    return page(report, scaling)


def _picture(report: Report, scaling: Scaling | None) -> list[Plot]:
    if scaling:
        table = scaling.table()
        return [ScalingPlot(scaling), TablePicture(Scaling.TITLE, table, len(table.rows))]

    def pictured(title: str, table: tables.Table) -> list[Plot]:
        return [TablePicture(title, table)] if table.rows else []

    return [
        *pictured(results_title(report), tables.results(report)),
        *lineage_plots(report),
        *metric_plots(report),
        *effect_plots(report),
        *pictured("Bindings that differ", tables.all_differences(report)),
        *pictured("Resumes", tables.resumes(report)),
    ]


def _for_paper(report: Report, scaling: Scaling | None) -> list[Plot]:
    if scaling:
        return [ScalingPlot(scaling, is_for_paper=True)]
    if not (report.plotted or report.breakdowns):
        raise UsageError("These runs have logged nothing to draw yet. Train further first.")
    return [*lineage_plots(report, is_for_paper=True), *metric_plots(report, is_for_paper=True)]
