"""The sweep file. It is read as YAML's nodes, which keep their lines and leave 1e-3 as written."""

import math
import re
import typing
from pathlib import PurePath
from typing import Annotated, Any, NamedTuple, NoReturn

import yaml
from annotated_types import Ge, MinLen

from ginrail.base.errors import UsageError, did_you_mean
from ginrail.base.paths import as_path, names_in
from ginrail.base.ranges import Count, Natural, checked
from ginrail.base.shipped import SHIPPED
from ginrail.base.slurm import OptionsLoader
from ginrail.config.reading import MAX_BYTES, read_flag, text_of
from ginrail.config.statements import located
from ginrail.sweeps.search.formulas import NUMBER, Formula
from ginrail.sweeps.search.space import Choices, EarlyStopping, Range, Space

# How many values the whole file may list, and one range of a grid may span.
MAX_LISTED, MAX_GRID_RANGE = 100_000, 1_000_000

_OPTIONS = {
    "sampler": typing.get_type_hints(Space)["sampler"],
    "trials": Count,
    "population": Annotated[Count, Ge(2)],
    "metric": str,
    "direction": typing.get_type_hints(Space)["direction"],
    "seeds": Annotated[list[Natural], MinLen(1)],
    "slurm": dict[str, Any],
}
_STOPPING = typing.get_type_hints(EarlyStopping, include_extras=True)
_NAMES = *_OPTIONS, "early_stopping", "together", "derived"
_RANGES = {"uniform": float, "log_uniform": Annotated[float, Ge(1e-300)], "integer": int}


def read_space(name: str) -> Space:
    places = [as_path(name), as_path(SHIPPED / name), as_path(SHIPPED / "sweeps" / name)]
    path = next((path for path in places if path.exists() and not path.is_dir()), None)
    if path is None:
        known = [x for at in places for x in names_in(at.parent) if x.endswith((".yaml", ".yml"))]
        raise UsageError(
            f"The sweep {name} doesn't exist.{did_you_mean(PurePath(name).name, known)}"
        )
    if path.stat().length > MAX_BYTES:
        raise UsageError(f"{path} has over {MAX_BYTES:,} bytes, which is the limit. Cut it down.")
    try:
        return _Reader(str(path)).space(yaml.compose(text_of(path), yaml.SafeLoader))
    except (yaml.YAMLError, RecursionError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise UsageError(
            f"{path}:{line}: Can't read this as YAML: {getattr(error, 'problem', 'malformed')}. "
            "Indent with spaces, and put quotes around a value that begins with @ or %."
        ) from None


def _expanded_size(node: Any, known: dict[int, float]) -> float:
    """In characters, with each alias written out. One that holds itself has no end."""
    if id(node) not in known:
        known[id(node)] = math.inf
        if isinstance(node, yaml.ScalarNode):
            known[id(node)] = 1 + len(node.value)
        else:
            is_mapping = isinstance(node, yaml.MappingNode)
            items = [x for pair in node.value for x in pair] if is_mapping else node.value
            known[id(node)] = 1 + sum(_expanded_size(item, known) for item in items)
    return known[id(node)]


class _Line(NamedTuple):
    """The value of a `name: value`."""

    where: str
    node: Any

    def items(self) -> list[Any]:
        return self.node.value if isinstance(self.node, yaml.SequenceNode) else [self.node]

    def checked(self, name: str, annotation: Any) -> Any:
        with located(self.where):
            return checked(name, OptionsLoader("").construct_document(self.node), annotation)

    def refuse(self, problem: str) -> NoReturn:
        raise UsageError(f"{self.where}: {problem}")


class _Reader:
    def __init__(self, path: str) -> None:
        self._path, self._count = path, 0
        self._varied: dict[str, _Line] = {}

    def space(self, root: Any) -> Space:
        if root and _expanded_size(root, {}) > MAX_BYTES:
            raise UsageError(
                f"{self._path}: With its aliases written out, this has over {MAX_BYTES:,} "
                "characters, which is the limit. Cut it down."
            )
        axes: list[Choices | Range] = []
        options: dict[str, Any] = {}
        lines = self._lines(root) if root else {}
        for key, line in lines.items():
            if key in _OPTIONS:
                options[key] = line.checked(key, _OPTIONS[key])
            elif key == "early_stopping":
                options[key] = self._early_stopping(line)
            elif key == "derived":
                options[key] = [self._formula(*item) for item in self._lines(line.node).items()]
            elif key == "together":
                axes += [self._choices(self._lines(group)) for group in line.items()]
            elif key.islower() and (hint := did_you_mean(key, _NAMES, 0.75)):
                line.refuse(f"There is no option '{key}'.{hint}")
            elif isinstance(line.node, yaml.MappingNode):
                axes.append(self._range(key, line))
            else:
                axes.append(self._choices({key: line}))
        ranges = [axis for axis in axes if isinstance(axis, Range)]
        options.setdefault(
            "sampler", "pbt" if "population" in options else "tpe" if ranges else "grid"
        )
        if not axes:
            raise UsageError(
                f"{self._path}:1: Nothing varies. Add a line like Trainer.seed: [0, 1]."
            )
        for axis in ranges if options["sampler"] == "grid" else ():
            _require_grid(axis, lines[axis.key])
        if "seeds" in options:
            if "Trainer.seed" in self._varied:
                self._varied["Trainer.seed"].refuse("`seeds` sets this too. Drop one.")
            options["seeds"] = list(dict.fromkeys(options["seeds"]))
        if options["sampler"] == "pbt" or "population" in options:
            self._require_population(options, lines, axes)
        places = {key: line.where for key, line in self._varied.items()}
        return Space(axes, places, is_direction_stated="direction" in options, **options)

    def _require_population(
        self, options: dict[str, Any], lines: dict[str, _Line], axes: list[Choices | Range]
    ) -> None:
        if options["sampler"] != "pbt" or "population" not in options:
            lines["sampler"].refuse("Give `sampler: pbt` and `population: N` together, or neither.")
        for key in sorted(options.keys() & {"trials", "early_stopping"}):
            lines[key].refuse(f"All of a population's members train to the end. Drop `{key}`.")
        if len(options.get("seeds", ())) > 1:
            lines["seeds"].refuse("A population's members share one seed. Sweep once for each.")
        listed = (x for axis in axes if isinstance(axis, Choices) for x in axis.options)
        for key, value in (item for setting in listed for item in setting.items()):
            if not re.fullmatch(NUMBER, value):
                self._varied[key].refuse(
                    f"A population varies only numbers, and {key} has {value[:80]}. Bind it in "
                    "the config."
                )

    def _choices(self, lines: dict[str, _Line]) -> Choices:
        columns = {}
        for key, line in lines.items():
            _add_once(self._varied, key, line)
            columns[key] = values = list(map(self._as_gin, line.items()))
            if not 0 < len(values) == len(next(iter(columns.values()))):
                line.refuse(
                    f"{key} has {len(values)} values. Give at least one, and as many as whatever "
                    "varies together with it."
                )
        rows = dict.fromkeys(zip(*columns.values(), strict=True))
        return Choices([dict(zip(columns, row, strict=True)) for row in rows])

    def _range(self, key: str, line: _Line) -> Range:
        _add_once(self._varied, key, line)
        (name, ends), *others = self._lines(line.node).items()
        kind: Any = name.replace("-", "_")
        if others or kind not in _RANGES:
            line.refuse(
                "Write a range as {KIND: [low, high]}, where KIND is one of "
                f"{', '.join(_RANGES)}.{did_you_mean(kind, _RANGES)}"
            )
        number: Any = _RANGES[kind]
        low, high = ends.checked(f"The {kind} range", tuple[number, number])
        if not low < high < math.inf:
            line.refuse(f"The range is from {low} to {high}. Put the lower end first.")
        return Range(key, kind, low, high)

    def _formula(self, key: str, line: _Line) -> Formula:
        _add_once(self._varied, key, line)
        if not isinstance(line.node, yaml.ScalarNode):
            line.refuse(f"Give {key} one formula, such as 4 * d_model.")
        return Formula(key, line.node.value, line.where)

    def _early_stopping(self, line: _Line) -> EarlyStopping:
        lines = {"rule": line} if isinstance(line.node, yaml.ScalarNode) else self._lines(line.node)
        for key in lines.keys() - _STOPPING:
            hint = did_you_mean(key, _STOPPING) or f" It has {', '.join(_STOPPING)}."
            lines[key].refuse(f"early_stopping has no option '{key}'.{hint}")
        return EarlyStopping(**{key: x.checked(key, _STOPPING[key]) for key, x in lines.items()})

    def _lines(self, node: Any) -> dict[str, _Line]:
        if not isinstance(node, yaml.MappingNode) or not node.value:
            raise UsageError(f"{self._where(node)}: Write lines of the form `name: value` here.")
        lines: dict[str, _Line] = {}
        for key, value in node.value:
            _add_once(lines, str(key.value), _Line(self._where(key), value))
        return lines

    def _as_gin(self, node: Any) -> str:
        self._count += 1
        if self._count > MAX_LISTED:
            raise UsageError(
                f"{self._where(node)}: The file lists over {MAX_LISTED:,} values, which is the "
                "limit. Use a range."
            )
        if isinstance(node, yaml.SequenceNode):
            return f"[{', '.join(map(self._as_gin, node.value))}]"
        if isinstance(node, yaml.MappingNode):
            return "{" + ", ".join(": ".join(map(self._as_gin, item)) for item in node.value) + "}"
        text = "None" if node.tag.endswith(":null") else node.value
        with located(self._where(node)):
            return str(read_flag(f"value={text}")).removeprefix("value = ")

    def _where(self, node: Any) -> str:
        return f"{self._path}:{node.start_mark.line + 1}"


def _add_once(lines: dict[str, _Line], key: str, line: _Line) -> None:
    if lines.setdefault(key, line) is not line:
        line.refuse(f"{key} appears twice. Drop one.")


def _require_grid(axis: Range, line: _Line) -> None:
    if axis.kind != "integer":
        line.refuse("A grid has no ranges. List the values.")
    if axis.high - axis.low >= MAX_GRID_RANGE:
        line.refuse(
            f"This range has over {MAX_GRID_RANGE:,} values, which is the limit for a grid. "
            "Narrow it, or set `sampler: random`."
        )
