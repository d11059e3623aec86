"""The plots that a report has, each drawn into a part of a Matplotlib figure."""

from ginrail.reports.figures.breakdowns import Breakdowns
from ginrail.reports.figures.curves import Curves
from ginrail.reports.figures.effects import Effects
from ginrail.reports.figures.layout import Plot
from ginrail.reports.figures.lineage import Lineage
from ginrail.reports.report import Report
from ginrail.sweeps.results import keys_of


def metric_plots(report: Report, is_for_paper: bool = False) -> list[Plot]:
    """The curves, and any breakdowns. --metrics may ask for those alone."""
    breakdowns = Breakdowns(report, is_for_paper)
    if not breakdowns.panels:
        return [Curves(report, is_for_paper)]
    return [Curves(report, is_for_paper), breakdowns] if report.plotted else [breakdowns]


def lineage_plots(report: Report, is_for_paper: bool = False) -> list[Lineage]:
    return [Lineage(x, is_for_paper) for x in report.sweeps if x.population and x.results]


def effect_plots(report: Report) -> list[Effects]:
    return [Effects(x) for x in report.sweeps if keys_of(x.results) and not x.population]
