"""A report as one HTML page that needs nothing else."""

from html import escape

from ginrail.reports import tables
from ginrail.reports.figures import effect_plots, lineage_plots, metric_plots
from ginrail.reports.figures.curves import named
from ginrail.reports.figures.drawing import drawn
from ginrail.reports.figures.layout import Plot
from ginrail.reports.figures.scaling import ScalingPlot
from ginrail.reports.metrics import summary
from ginrail.reports.ownership import HTML_START
from ginrail.reports.report import Report
from ginrail.reports.scaling import Scaling
from ginrail.reports.table_formats import as_html

_HEAD = """<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em; }
svg { width: 100%; height: auto; }
div { overflow: auto; max-height: 24em; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: 0.2em 1.2em 0.2em 0; border-bottom: 1px solid #ddd; }
th { position: sticky; top: 0; background: white; }
.number { text-align: right; white-space: nowrap; }
p { color: #555; font-size: 0.9em; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f5f5f5; padding: 1em; }
</style>
<h1>ginrail report</h1>
"""


def results_title(report: Report) -> str:
    rankings = [
        f"{x.name} by {'highest' if x.direction == 'maximize' else 'lowest'} {x.metric}"
        for x in report.sweeps
        if not x.difference
    ]
    return f"Ranking of {', and of '.join(rankings)}" if rankings else "Results"


def page(report: Report, scaling: Scaling | None) -> str:
    sections = []
    if scaling:
        sections.append((Scaling.TITLE, _svg(ScalingPlot(scaling)) + as_html(scaling.table())))
    sections += [
        (results_title(report), as_html(tables.results(report, lists_trials=True))),
        *(("Population", _svg(x)) for x in lineage_plots(report)),
        ("Learning curves", _svg(*metric_plots(report)) + _caption(report)),
        *((f"{x.sweep.metric} against each parameter", _svg(x)) for x in effect_plots(report)),
        ("Bindings that differ", as_html(tables.all_differences(report))),
        ("Resumes", as_html(tables.resumes(report))),
        *((f"Trials of {x.name}", as_html(tables.trials(x))) for x in report.sweeps),
    ]
    for run in (group.runs[0] for group in named(report)):
        if run.sample:
            sections.append((f"A sample of {run.name}", f"<pre>{escape(run.sample)}</pre>"))
    body = "".join(f"<h2>{escape(title)}</h2>\n{html}\n" for title, html in sections if html)
    return HTML_START + _HEAD + body


def _svg(*plots: Plot) -> str:
    return drawn(plots, "svg").decode()


def _caption(report: Report) -> str:
    sentences = []
    if any(len(group.runs) > 1 for group in report.groups):
        sentences.append("A line is the mean over seeds, and its band one standard deviation.")
    if others := [metric for metric in report.logged if metric not in report.plotted]:
        sentences.append(f"--metrics can also show {summary(others)}.")
    return f"<p>{escape(' '.join(sentences))}</p>"
