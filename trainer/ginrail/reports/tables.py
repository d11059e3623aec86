"""A report's tables, each a list of rows with the header first."""

from collections.abc import Sequence

from ginrail.reports.runs import Run, Sweep, differences
from ginrail.sweeps.display import brief
from ginrail.training.console import describe_devices

Table = list[list[str]]


def tables(runs: Sequence[Run], sweeps: Sequence[Sweep]) -> dict[str, Table]:
    found = {
        "Last evaluation": _last_evaluations(runs),
        "Bindings that differ": _differences(runs),
        "Resumes": _resumes(runs),
        **{f"Trials of {sweep.name}": _trials(sweep) for sweep in sweeps},
    }
    return {title: table for title, table in found.items() if len(table) > 1}


def _last_evaluations(runs: Sequence[Run]) -> Table:
    names = list(dict.fromkeys(name for run in runs for name in run.names("eval")))
    table = [["run", "step", *names]]
    for run in runs:
        for row in [row for row in run.rows if row["split"] == "eval"][-1:]:
            values = ["" if row.get(name) is None else f"{row[name]:.4f}" for name in names]
            table.append([run.name, str(row["step"]), *values])
    return table


def _differences(runs: Sequence[Run]) -> Table:
    """With the longer side down the page."""
    table = [["", *(run.name for run in runs)]]
    table += [[key, *map(brief, values)] for key, values in differences(runs).items()]
    return list(map(list, zip(*table, strict=True))) if 1 < len(table) <= len(runs) else table


def _resumes(runs: Sequence[Run]) -> Table:
    return [["run", "from step", "time", "devices"]] + [
        [run.name, str(start["step"]), start["time"], describe_devices(start["devices"])]
        for run in runs
        for start in run.resumes
    ]


def _trials(sweep: Sweep) -> Table:
    keys = sweep.keys()
    table = [["trial", *keys, "state", "steps", sweep.metric, "cause"]]
    for x in sweep.results:
        setting = [brief(x.setting.get(key, "")) for key in keys]
        value = "" if x.value is None else f"{x.value:.4f}"
        table.append([str(x.trial), *setting, x.state, str(x.steps), value, x.cause])
    return table
