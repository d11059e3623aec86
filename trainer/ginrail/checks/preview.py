"""The first batch as a person can read it, and the model as a table."""

import math
from typing import Any

import numpy as np

from ginrail.data import labels
from ginrail.data.mixture import leading
from ginrail.data.tokenizers import END, PADDING, Vocabulary
from ginrail.training import Trainer
from ginrail.training.rehearsal import Rehearsal
from ginrail.training.trainer import rehearse

EXAMPLES, CHARACTERS = 2, 160


def preview(trainer: Trainer) -> dict[str, Any]:
    rehearsal = rehearse(trainer)
    batch, kept = rehearsal.batch, rehearsal.splits.kept
    tokenizer = getattr(leading(trainer.data), "tokenizer", None)
    vocabulary = tokenizer and tokenizer.open(kept.get(tokenizer.file_name, b""))
    names = rehearsal.splits.input_name
    names = list(names) if isinstance(names, tuple | list) else ["input"]
    arrays = dict(zip([*names, "target"], [*batch.inputs, batch.target], strict=True))

    def shown(name: str, x: np.ndarray) -> str:
        if x.ndim == 0 and (classes := labels.names_in(kept)):
            return f"{x} ({classes[x]})"
        is_text = vocabulary and x.ndim == 1 and name != "documents"
        return _as_text(x, vocabulary) if is_text else _as_numbers(x)  # type: ignore[arg-type]

    return {
        "data": rehearsal.splits.description,
        "batch": {name: f"{x.dtype}{list(x.shape)}" for name, x in arrays.items()},
        "examples": [
            {name: shown(name, x[row]) for name, x in arrays.items()}
            for row in range(min(EXAMPLES, len(batch.target)))
        ],
        "layers": _layers(rehearsal),
        "parameters": rehearsal.shapes.count_parameters(),
    }


def describe(result: dict[str, Any]) -> str:
    batch = ", ".join(f"{name} {shape}" for name, shape in result["batch"].items())
    lines = [f"Data   {result['data']}", f"Batch  {batch}"]
    for example in result["examples"]:
        lines += ["", *(f"  {name:<10}{value}" for name, value in example.items())]
    rows = [("path", "layer", "output or shape", "parameters")]
    rows += [
        (row["path"], row["layer"], row["shape"], f"{row['parameters']:,}")
        for row in result["layers"]
    ]
    rows.append(("total", "", "", f"{result['parameters']:,}"))
    a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
    table = [f"{w:<{a}}  {x:<{b}}  {y:<{c}}  {z:>{d}}" for w, x, y, z in rows]
    return "\n".join([*lines, "", *table, ""])


def _layers(rehearsal: Rehearsal) -> list[dict[str, Any]]:
    """Each layer in the order of the calls, and under it its own parameters."""
    params, calls = rehearsal.shapes.variables.params, rehearsal.calls
    rows = []

    def parent(path: str) -> str:
        return max((other for other in calls if path.startswith(f"{other}/")), key=len, default="")

    parents = {path: parent(path) for path in [*calls, *params]}

    def add_children(of: str) -> None:
        for path, x in params.items():
            if parents[path] == of:
                shape, size = str(list(x.shape)), math.prod(x.shape)
                rows.append({"path": path, "layer": "", "shape": shape, "parameters": size})
        for path, (layer, output) in calls.items():
            if parents[path] == of:
                size = sum(
                    math.prod(x.shape) for k, x in params.items() if k.startswith(f"{path}/")
                )
                kind = getattr(layer, "__name__", type(layer).__name__).lstrip("_")
                rows.append({"path": path, "layer": kind, "shape": output, "parameters": size})
                add_children(path)

    add_children("")
    return rows


def _as_text(tokens: np.ndarray, vocabulary: Vocabulary) -> str:
    text = "".join(
        vocabulary.decode(int(t) for t in tokens[:CHARACTERS] if t not in (PADDING, END))
    )
    return repr(text[:CHARACTERS]) + ("..." if max(len(tokens), len(text)) > CHARACTERS else "")


def _as_numbers(x: np.ndarray) -> str:
    if x.ndim > 1:
        return f"{list(x.shape)} values from {x.min():.3g} to {x.max():.3g}, mean {x.mean():.3g}"
    return np.array2string(x, max_line_width=10**6, precision=3, threshold=24, edgeitems=10)
