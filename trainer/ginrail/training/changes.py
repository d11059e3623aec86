"""What may change between a checkpoint and the run that resumes from it."""

import math
import re

from ginrail.errors import UsageError
from ginrail.training.controls import Entries
from ginrail.training.record import Record

# These decide how a run is computed, reported or kept, and not what it learns. A path may change
# because the data's fingerprint is compared instead.
_OPERATIONAL = re.compile(
    r"Trainer\.(steps|microbatches|sharded|max_skipped|metrics|eval_examples|\w+_every"
    r"|checkpoint_\w+|keep_checkpoints|best_metric|higher_is_better)"
    r"|.*\.(\w*chunk_size|recompute)"
    r"|(Text|ParallelText|LabelledText|Images)(#\d+)?\.\w*path|imports\.folders"
)


def review(stored: Record, settings: dict[str, str], fingerprint: str, accept: bool) -> list[str]:
    """Returns a line for each change, or refuses those that would change what is learnt."""
    old, new = stored.settings, settings
    lines, refused = [], []
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name) and name != "Trainer.output_dir":
            lines.append(f"{name}: {old.get(name, 'default')} -> {new.get(name, 'default')}")
            if not _OPERATIONAL.fullmatch(name) and not _follows_steps(name, old, new):
                refused.append(lines[-1])
    if stored.fingerprint != fingerprint:
        lines.append(f"the data's fingerprint: {stored.fingerprint} -> {fingerprint}")
        refused.append(lines[-1])
    if refused and not accept:
        raise UsageError(
            f"This run was trained to step {stored.step} with another config or other data:\n"
            + "".join(f"  {line}\n" for line in refused)
            + "Pass --accept_changes to go on from there anyway, or use another --output_dir."
        )
    return lines


def jumps(before: Entries, after: Entries) -> list[str]:
    return [
        f"{name} jumps from {before[name]:.4g} to {value:.4g}"
        for name, value in after.items()
        if name in before and not math.isclose(before[name], value, rel_tol=0.05)
    ]


def _follows_steps(name: str, *both: dict[str, str]) -> bool:
    """Such as a cosine cycle that is as long as the run."""
    return "steps" in name and all(table.get(name) == table.get("Trainer.steps") for table in both)
