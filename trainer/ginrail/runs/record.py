"""All that a checkpoint holds besides arrays."""

import ast
import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ginrail.base.bookmarks import Bookmark
from ginrail.base.direction import Goal
from ginrail.base.errors import UsageError
from ginrail.runs.migrations import migrated

# Of checkpoints, exports and config.gin. Raise it with any change that an older release would
# misread, such as a new field of the record.
FORMAT_VERSION = 3
# In a set's fingerprint, before a digest of the examples that it lacks for being trained on.
WITHOUT = " without "

Row = dict[str, float]


@dataclass
class Record:
    step: int = 0
    # Where each stage so far began in the data, and last where the next step does.
    bookmarks: tuple[Bookmark, ...] = ()
    # The evaluations that schedules see. One made only because the run ended is left out, so
    # that an extended run equals one that was that long from the start.
    history: list[Row] = field(default_factory=list)
    last_evaluation: Row | None = None
    best_evaluation: Row | None = None
    skipped: int = 0
    skipped_in_a_row: int = 0
    # The largest loss and gradient norm since the last training row, for the next one.
    peaks: Row = field(default_factory=dict)
    # The schedules' values at `step`, and what a resumed run is compared with.
    entries: dict[str, float] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    # What those of the settings that have one would have been by default.
    defaults: dict[str, str] = field(default_factory=dict)
    fingerprint: str = ""
    # That of each of Trainer.eval_sets, by the prefix of its metrics.
    set_fingerprints: dict[str, str] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    # The shape and dtype of each of the model's inputs, for one example.
    inputs: list[dict[str, Any]] = field(default_factory=list)
    # For each name: its shape, dtype and checksum.
    arrays: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The summed weight of the targets so far, such as the number of tokens, if it is known.
    targets_seen: float | None = None
    # The arrays that lie in this folder beside the checkpoints, written once.
    frozen: list[str] = field(default_factory=list)
    frozen_folder: str = ""
    # The SHA-256 of each file in tokenizer/, if it is known, and of the user's modules.
    artifacts: dict[str, str] | None = None
    code: dict[str, str] = field(default_factory=dict)
    # A digest of what that code computes, for each part of the run in which it takes part.
    computation: dict[str, str] = field(default_factory=dict)
    # What each callback keeps, and why one of them finished the run.
    callbacks: dict[str, Any] = field(default_factory=dict)
    finished_by: str = ""
    # Whether this checkpoint is never deleted.
    is_permanent: bool = False
    # Earlier steps that are known to stay too, so that pruning needn't read their records.
    kept: list[int] = field(default_factory=list)
    # If the weights are the mean of several checkpoints', their steps.
    averaged_steps: list[int] = field(default_factory=list)

    @property
    def is_evaluated(self) -> bool:
        return self.last_evaluation is not None and self.last_evaluation["step"] == self.step

    @property
    def has_ema(self) -> bool:
        return self.settings.get("Trainer.ema_decay", "None") != "None"

    @property
    def goal(self) -> Goal:
        """The one that the run had at this step."""
        metric, stated = (
            ast.literal_eval(self.settings.get(f"Trainer.{name}", default))
            for name, default in [("best_metric", "'loss'"), ("higher_is_better", "None")]
        )
        return Goal.of(metric, stated)

    def note_evaluation(self, row: Row, goal: Goal) -> bool:
        """Returns whether it is the best so far."""
        self.last_evaluation = row
        if is_best := goal.best([self.best_evaluation or {}, row]) is row:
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
        require_known_format(version := contents.pop("format_version"), where)
        contents = migrated(contents, version)
        return cls(bookmarks=tuple(map(Bookmark.of, contents.pop("bookmarks"))), **contents)


def described(inputs: Sequence[Any]) -> list[dict[str, Any]]:
    """A batch's inputs, as `Record.inputs` holds them."""
    return [{"shape": x.shape[1:], "dtype": x.dtype.name} for x in inputs]


def digests(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in sorted(files.items())}


def changes_between(
    old: Mapping[str, str], new: Mapping[str, str], absent: str = "unset"
) -> dict[str, str]:
    """For each name whose value differs, a line such as 'Trainer.seed: 0 -> 1'."""
    names = [name for name in sorted({*old, *new}) if old.get(name) != new.get(name)]
    return {name: f"{name}: {old.get(name, absent)} -> {new.get(name, absent)}" for name in names}


def are_comparable(stored: str, now: str) -> bool:
    """Two fingerprints. One whose hash was redefined starts with its version, as in '2:'."""
    return len({x[:2] if re.match(r"\d:", x) else "" for x in (stored, now)}) == 1


def differ(stored: str, now: str) -> bool:
    """Whether two fingerprints are known to be of different data."""
    return stored != now and are_comparable(stored, now)


def require_known_format(version: int, where: Any, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise UsageError(
            f"{where} has format version {version}, and this ginrail reads up to version "
            f"{newest}. Upgrade ginrail to open it."
        )


def _digest(contents: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()
