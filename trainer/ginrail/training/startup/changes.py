"""What may change between a checkpoint and the run that resumes from it."""

import ast
import contextlib
import math
import shlex
from collections import UserList
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ginrail.base.errors import UsageError
from ginrail.base.paths import as_path
from ginrail.base.ranges import Trait
from ginrail.base.stages import ranges_of
from ginrail.data.loading.sources import Splits
from ginrail.data.loading.tf_data import Streamed
from ginrail.runs.folder import RunFolder
from ginrail.runs.record import Record, are_comparable, digests
from ginrail.training.nontrainable import Entries, Nontrainable
from ginrail.training.options import Options
from ginrail.training.settings import Settings


def review(
    folder: RunFolder,
    stored: Record,
    settings: Settings,
    splits: Splits,
    others: list[str],
    accept: bool,
) -> list[str]:
    """Returns a line for each change, or refuses those that would change what is learnt.

    The `others` are such changes that the caller has found.
    """
    changes = settings.changes_since(stored)
    changes.pop("Trainer.output_dir", None)
    lines = list(changes.values())
    refused = [
        line
        for name, line in changes.items()
        if not settings.has(name, Trait.MAY_CHANGE)
        and not _follows_steps(name, stored.settings, settings.values)
    ]
    way_back = resume_advice(folder) if refused else ""  # Not for other data or code.
    if not are_comparable(stored.fingerprint, splits.fingerprint):
        lines.append("the data's fingerprint is of a new kind, so a change until now can't be told")
    elif stored.fingerprint != splits.fingerprint:
        lines.append(f"the data's fingerprint: {stored.fingerprint} -> {splits.fingerprint}")
        refused.append(lines[-1])
    lines += others
    refused += others
    for name, digest in (stored.artifacts or {}).items():
        if digests(splits.kept).get(name) != digest:
            lines.append(f"tokenizer/{name} isn't the one that it was trained with")
            refused.append(lines[-1])
    if refused and not accept:
        raise UsageError(
            f"This run was trained to step {stored.step} with another config, code or data:\n"
            + "".join(f"  {line}\n" for line in refused)
            + "Pass --accept_changes to continue from there anyway, or use another --output_dir."
            + way_back
        )
    return lines


@contextlib.contextmanager
def advice_on_upgrade(folder: RunFolder, configs: Sequence[str]) -> Iterator[None]:
    """An old run's command may now be refused before it is even compared with the run."""
    try:
        yield
    except UsageError as error:
        is_other = folder.has_old_config() and folder.config not in map(as_path, configs)
        if is_other and (advice := resume_advice(folder)) not in str(error):
            error.add_note(advice.strip())
        raise


def resume_advice(folder: RunFolder) -> str:
    """A line with the command that resumes a run, if its config describes it."""
    if not folder.has_complete_config():
        return ""
    command = shlex.join(["train", f"--config={folder.config}", f"--output_dir={folder.path}"])
    return f"\nTo resume it as it began: {command}"


def require_skips_ahead(stored: Record, options: Options) -> None:
    """What a step has done can't be changed once it is past."""
    before = ast.literal_eval(stored.settings.get("Trainer.skip_steps", "[]"))
    old, new = (
        {step for own in ranges_of(x) for step in range(own.start, min(own.stop, stored.step + 1))}
        for x in (before, options.skip_steps)
    )
    if step := min(old ^ new, default=0):
        raise UsageError(
            f"Trainer.skip_steps has changed for step {step}, which is past: this checkpoint is of "
            f"step {stored.step}. Undo that, or name an earlier one in Trainer.branch_from."
        )


def require_same_windows(changed: Collection[str], splits: Splits) -> None:
    if "Text.seq_len" in changed and isinstance(splits.train, Streamed):
        raise UsageError(
            "Text.seq_len has changed, but streamed text can't be cut anew without repeating or "
            "skipping some. Undo that, or start a run from these weights with Trainer.init_from."
        )


def for_the_schedule(
    changed: Collection[str], nontrainable: Nontrainable, stored: Record, last_step: int
) -> str:
    """A schedule such as DecayOnStall learns from evaluations, so those must stay as they are."""
    evaluation = sorted({"Trainer.eval_every", "Trainer.eval_examples"} & set(changed))
    if not evaluation:
        return ""
    try:
        # One may begin to read them only after a warm-up.
        for step in 1, stored.step + 1, last_step:
            nontrainable.entries(_Unreadable(), step)
    except _WasRead:
        return f"the schedule reads evaluations, which {evaluation[0]} changes"
    return ""


class _WasRead(BaseException):
    """A schedule's own `except Exception` doesn't catch it."""


class _Unreadable(UserList[Any]):
    """A history that ends a schedule at its first look, since every method asks for `data`."""

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise _WasRead


def jumps(before: Entries, after: Entries) -> list[str]:
    return [
        f"{name} jumps from {before[name]:.4g} to {value:.4g}"
        for name, value in after.items()
        if name in before and not math.isclose(before[name], value, rel_tol=0.05)
    ]


def _follows_steps(name: str, *both: dict[str, str]) -> bool:
    """Such as a cosine cycle that is as long as the run."""
    return "steps" in name and all(table.get(name) == table.get("Trainer.steps") for table in both)
