"""All that a checkpoint holds besides arrays."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ginrail.data.batches import Position
from ginrail.errors import UsageError

# Of run folders and checkpoints. Raise it with any change that an older release would misread.
FORMAT_VERSION = 1

Row = dict[str, float]


@dataclass
class Record:
    step: int = 0
    position: Position = field(default_factory=Position)
    # The evaluations that schedules see. One made only because the run ended is left out, so
    # that an extended run equals one that was that long from the start.
    history: list[Row] = field(default_factory=list)
    last_evaluation: Row | None = None
    best_evaluation: Row | None = None
    skipped: int = 0
    skipped_in_a_row: int = 0
    # The schedules' values at `step`, and what a resumed run is compared with.
    entries: dict[str, float] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    fingerprint: str = ""
    constants: dict[str, Any] = field(default_factory=dict)
    # The shape and dtype of each of the model's inputs, for one example.
    inputs: list[dict[str, Any]] = field(default_factory=list)
    # For each name: its shape, dtype and checksum.
    arrays: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def is_evaluated(self) -> bool:
        return self.last_evaluation is not None and self.last_evaluation["step"] == self.step

    def note_evaluation(self, row: Row, metric: str, higher_is_better: bool) -> bool:
        """Returns whether it is the best so far."""
        self.last_evaluation, sign = row, -1 if higher_is_better else 1
        best = sign * (self.best_evaluation or {}).get(metric, sign * math.inf)
        if is_best := sign * row[metric] < best:
            self.best_evaluation = row
        return is_best

    def sealed(self) -> dict[str, Any]:
        contents = dataclasses.asdict(self) | {"format_version": FORMAT_VERSION}
        return contents | {"sha256": _digest(contents)}

    @classmethod
    def unsealed(cls, sealed: dict[str, Any], where: Any) -> "Record":
        contents = dict(sealed)
        if contents.pop("sha256") != _digest(contents):
            raise ValueError("its record doesn't match its checksum")
        require_known_format(contents.pop("format_version"), where)
        return cls(position=Position(*contents.pop("position")), **contents)


def described(inputs: Sequence[Any]) -> list[dict[str, Any]]:
    """A batch's inputs, as `Record.inputs` holds them."""
    return [{"shape": x.shape[1:], "dtype": x.dtype.name} for x in inputs]


def require_known_format(version: int, where: Any, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise UsageError(
            f"{where} has format version {version}, and this ginrail reads up to version "
            f"{newest}. Upgrade ginrail to open it."
        )


def _digest(contents: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()
