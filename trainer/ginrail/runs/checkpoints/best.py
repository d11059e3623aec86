"""Which checkpoint is the best, among those whose evaluations can be compared."""

from collections.abc import Iterable

from etils import epath

from ginrail.base.direction import Goal
from ginrail.runs.basis import function_of, named_set
from ginrail.runs.checkpoints.listing import record_if_ours, steps_in
from ginrail.runs.record import Record, Row, differ


def best_in(directory: epath.Path, goal: Goal, latest: Record) -> Row | None:
    """The best evaluation of a checkpoint that is there, and was scored as `latest` is."""

    def best_of(steps: Iterable[int]) -> Row | None:
        records = (record_if_ours(directory / str(step)) for step in steps)
        return goal.best(
            r.last_evaluation or {}
            for r in records
            if r and r.is_evaluated and are_scored_alike(r, latest, goal)
        )

    steps, noted = steps_in(directory), latest.best_evaluation
    # Each record has the whole history, so to read them all takes quadratic time. What the latest
    # has noted stands, unless the goal has changed or that checkpoint is gone.
    noted_step = [int(noted["step"])] if noted else []
    is_note_valid = best_of(noted_step) if noted else not latest.last_evaluation
    if goal == latest.goal and is_note_valid:
        return best_of([*noted_step, *(step for step in steps if step >= latest.step)])
    return best_of(steps)


def are_scored_alike(old: Record, new: Record, goal: Goal) -> bool:
    """Whether a run had the same data, loss and metric at both steps."""
    before, now = (
        [function_of("loss", x), function_of(goal.metric, x), named_set(goal.metric, x)]
        for x in (old.settings, new.settings)
    )
    prefix = goal.metric.partition("/")[0] + "/"
    sets = {x.set_fingerprints[prefix] for x in (old, new) if prefix in x.set_fingerprints}
    return before == now and len(sets) < 2 and not differ(old.fingerprint, new.fingerprint)
