"""Bindings that follow from others by arithmetic. A formula is parsed, and never run as code."""

import ast
import graphlib
import math
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ginrail.base.errors import UsageError, did_you_mean

MAX_LENGTH = 200
# As gin writes one.
NUMBER = r"-?[\d.]+(e[-+]?\d+)?"

_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: lambda x, y: math.floor(_tidied(x / y)),
    ast.Pow: math.pow,  # In floats, a huge power overflows at once.
    ast.USub: operator.neg,
}
_OF_ONE: dict[str, Callable[..., float]] = {
    f.__name__: f for f in (round, math.floor, math.ceil, math.sqrt, math.log2)
}
_OF_SEVERAL: dict[str, Callable[..., float]] = {"min": min, "max": max}


@dataclass(frozen=True)
class Formula:
    key: str
    text: str
    where: str

    def __post_init__(self) -> None:
        if len(self.text) > MAX_LENGTH:
            raise self.error(f"is over {MAX_LENGTH} characters long. Split it")
        list(self.names())

    def __str__(self) -> str:
        return ast.unparse(self._tree)

    def names(self) -> Iterator[str]:
        waiting = [self._tree]
        while waiting:
            if name := _name_of(node := waiting.pop()):
                yield name
            else:
                waiting += self._operation(node)[1]

    def value(self, numbers: Mapping[str, float]) -> str:
        """As a config would write it. A whole number is an integer, however it came about."""

        def evaluated(node: ast.expr) -> float:
            if name := _name_of(node):
                return numbers[name]
            function, operands = self._operation(node)
            if not math.isfinite(result := float(function(*map(evaluated, operands)))):
                raise OverflowError
            return result

        try:
            number = _tidied(evaluated(self._tree))
        except (ArithmeticError, ValueError) as error:
            given = ", ".join(f"{name}={x:g}" for name, x in numbers.items())
            problem = "is too large" if isinstance(error, OverflowError) else "is undefined"
            raise self.error(f"{problem}{given and f' for {given}'}. Change it") from None
        return repr(number).removesuffix(".0")

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.where}: The formula for {self.key} {problem}.")

    @cached_property
    def _tree(self) -> ast.expr:
        try:  # A macro may keep the % that it has in a config.
            return ast.parse(re.sub(r"%(?=[^\W\d])", " ", self.text).strip(), mode="eval").body
        except (SyntaxError, ValueError):
            raise self.error("can't be read. Write one like 4 * d_model") from None

    def _operation(self, node: ast.expr) -> tuple[Callable[..., float], Sequence[ast.expr]]:
        match node:
            case ast.Constant(int() | float() as number) if not isinstance(number, bool):
                return lambda: number, []
            case ast.BinOp(left, kind, right) if type(kind) in _OPERATORS:
                return _OPERATORS[type(kind)], [left, right]
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)], [operand]
            case ast.Call(ast.Name(name), [operand], []) if name in _OF_ONE:
                return lambda x: _OF_ONE[name](_tidied(x)), [operand]
            case ast.Call(ast.Name(name), [_, _, *_] as operands, []) if name in _OF_SEVERAL:
                return _OF_SEVERAL[name], operands
        raise self.error(
            f"has `{ast.unparse(node)}`. Use only numbers, bindings, + - * / // ** and "
            f"{', '.join(_OF_ONE | _OF_SEVERAL)}"
        )


class Derivation:
    """A sweep's formulas, with each of their names traced to the binding that gives its value."""

    def __init__(
        self, formulas: Sequence[Formula], varied: Collection[str], config: Mapping[str, str]
    ) -> None:
        self._varied, self._config = varied, config
        self.inputs = {x: {name: self._key(name, x) for name in x.names()} for x in formulas}
        by_key = {x.key: x for x in formulas}
        graph = {x.key: keys.values() for x, keys in self.inputs.items()}
        try:
            order = list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            raise by_key[circle[0]].error(
                f"is in a cycle: {' -> '.join(circle)}. List one's values"
            ) from None
        self._order = [by_key[key] for key in order if key in by_key]

    def completed(self, setting: Mapping[str, str]) -> dict[str, str]:
        """With the derived bindings."""
        own = dict(setting)
        for formula in self._order:
            numbers = {}
            for name, key in self.inputs[formula].items():
                # A setting from before an accepted change may lack it.
                text = own.get(key) or self._config.get(key, "unbound")
                if not re.fullmatch(NUMBER, text):
                    raise formula.error(f"needs a number, but {key} is {text[:80]}")
                numbers[name] = float(text)
            own[formula.key] = formula.value(numbers)
        return own

    def source_of(self, key: str) -> str:
        """The macro that the config gives it, if any, unless the sweep sets it."""
        for _ in self._config:  # Loading the config reports a cycle of macros.
            value = self._config.get(key, "")
            if key in self._varied or not value.startswith("%"):
                break
            key = value[1:]
        return key

    def _key(self, name: str, formula: Formula) -> str:
        """The end of a key will do. The sweep's bindings come before the config's."""
        known = [*self._varied, *self._config]
        for keys in [name] * (name in known), self._varied, self._config:
            found = [key for key in keys if re.search(rf"(^|[./]){re.escape(name)}$", key)]
            if len(found) > 1:
                raise formula.error(f"has '{name}', which may be {' or '.join(found)}. Say which")
            if found and (key := self.source_of(found[0])) in known:
                return key
        hint = did_you_mean(name, {*known, *(key.rpartition(".")[2] for key in known)} - {name})
        raise formula.error(
            f"has '{name}', which neither the sweep nor the config binds.{hint} Bind it, or "
            "write its value"
        )


def _name_of(node: Any) -> str:
    text = ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute) else ""
    return text if all(map(str.isidentifier, text.split("."))) else ""


def _tidied(x: float) -> float:
    """So that 0.1 * 30 is 3."""
    return float(f"{x:.14g}")
