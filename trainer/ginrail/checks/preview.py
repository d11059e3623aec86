"""The first batch as a person can read it, and the model as a table."""

import itertools
import re
from collections import defaultdict
from typing import Any, NamedTuple

from tabulate import tabulate

from ginrail.checks.examples import ExampleView
from ginrail.data.interface import spec_of
from ginrail.runs.state import without_companions
from ginrail.training import Trainer
from ginrail.training.startup.preflight import Preflight

EXAMPLES, WARNINGS = 2, 20


class _Line(NamedTuple):
    """Of the table of layers."""

    path: str
    layer: str
    shape: str
    parameters: int
    copies: int = 1


def preview(trainer: Trainer) -> dict[str, Any]:
    preflight = trainer.preflight()
    view = ExampleView(preflight.batch, spec_of(trainer.data), preflight.splits)
    examples = map(view.parts, range(min(EXAMPLES, len(preflight.batch.target))))
    return {
        "data": preflight.splits.description,
        "details": dict(preflight.splits.details),
        "warnings": list(preflight.splits.notes),
        "batch": {name: f"{x.dtype}{list(x.shape)}" for name, x in view.arrays.items()},
        "examples": [{"chat": x["chat"]} if "chat" in x else x for x in examples],
        "layers": _layers(preflight),
        "parameters": preflight.steps.shapes.count_parameters(),
        "active_parameters": preflight.steps.shapes.count_active(),
    }


def describe(result: dict[str, Any]) -> str:
    batch = ", ".join(f"{name} {shape}" for name, shape in result["batch"].items())
    width = max([10, *map(len, result["details"])]) + 2
    details = [f"  {heading:<{width}}{text}" for heading, text in result["details"].items()]
    warnings = [f"  {'warning':<{width}}{note}" for note in result["warnings"][:WARNINGS]]
    lines = [f"Data   {result['data']}", *details, *warnings, f"Batch  {batch}"]
    for example in result["examples"]:
        lines += ["", *(f"  {name:<10}{value}" for name, value in example.items())]
    rows = [("path", "layer", "output or shape", "parameters")]
    for path, layer, shape, size, copies in _folded([_Line(**row) for row in result["layers"]]):
        each = f"{copies} x " if size and copies > 1 else ""
        rows.append((path, layer, shape, f"{each}{size:,}"))
    rows.append(("total", "", "", f"{result['parameters']:,}"))
    if result["active_parameters"] < result["parameters"]:
        rows.append(("active for each token", "", "", f"{result['active_parameters']:,}"))
    sides = "left", "left", "left", "right"
    table = tabulate(rows, tablefmt="plain", colalign=sides, disable_numparse=True)
    return "\n".join([*lines, "", table, ""])


def _layers(preflight: Preflight) -> list[dict[str, Any]]:
    """Each layer in the order of the calls, and under it its own parameters."""
    traced = preflight.steps.traced
    params, calls = without_companions(traced.variables).params, traced.structure.calls
    own: dict[str, list[str]] = defaultdict(list)
    children: dict[str, list[str]] = defaultdict(list)
    for paths, by_parent in [(params, own), (calls, children)]:
        for path in paths:
            parent = path.rpartition("/")[0]
            while parent and parent not in calls:
                parent = parent.rpartition("/")[0]
            by_parent[parent].append(path)
    rows: list[dict[str, Any]] = []

    def add_children(of: str) -> int:
        """Returns how many parameters they have."""
        added: list[dict[str, Any]] = [
            {"path": path, "layer": "", "shape": str(list(x.shape)), "parameters": x.size}
            for path, x in ((path, params[path]) for path in own[of])
        ]
        rows.extend(added)
        for path in children[of]:
            layer, output = calls[path]
            kind = getattr(layer, "__name__", type(layer).__name__).lstrip("_")
            rows.append(row := {"path": path, "layer": kind, "shape": output})
            row["parameters"] = add_children(path)
            added.append(row)
        return sum(row["parameters"] for row in added)

    add_children("")
    return rows


def _folded(lines: list[_Line]) -> list[_Line]:
    """Numbered layers whose lines are equal share them, as in blocks/{0..29}/attention."""
    by_name: dict[str, list[_Line]] = defaultdict(list)
    for line in lines:
        name, _, rest = line.path.partition("/")
        by_name[name].append(line._replace(path=rest))
    alike: dict[tuple[str, bool, tuple[_Line, ...]], list[str]] = defaultdict(list)
    for name, own in by_name.items():
        stem = re.sub(r"[0-9]+$", "", name)
        alike[stem, stem == name, tuple(own)].append(name.removeprefix(stem))
    return [
        line._replace(
            path=f"{stem}{_in_braces(numbers)}/{line.path}".strip("/"),
            copies=line.copies * len(numbers),
        )
        for (stem, _, own), numbers in alike.items()
        for line in (_folded(list(own)) if any(x.path for x in own) else own)
    ]


def _in_braces(numbers: list[str]) -> str:
    """As a shell would expand them."""
    gaps = {int(b) - int(a) for a, b in itertools.pairwise(numbers)}
    if len(numbers) > 2 and len(gaps) == 1:
        step = "" if gaps == {1} else f"..{gaps.pop()}"
        return f"{{{numbers[0]}..{numbers[-1]}{step}}}"
    return f"{{{','.join(numbers)}}}" if gaps else numbers[0]
