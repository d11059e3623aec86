"""A population's decisions, which follow from its seed and its members' figures alone.

A member's way from one evaluation to the next is a trial. They are numbered generation by
generation, so a decision is made by adding a trial, and nothing is ever rewritten.
"""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from ginrail.sweeps.results import Result
from ginrail.sweeps.search.space import Space

# The share of the members that are replaced, and the share that they may take after.
TRUNCATION = 0.25

Params = dict[str, Any]


class Member(NamedTuple):
    params: Params
    # The trial whose state it starts from.
    parent: Result | None


def next_member(space: Space, results: Sequence[Result], params: Sequence[Params]) -> Member | None:
    """That of the trial after these. None while it must wait for them, and at the end."""
    size = space.population
    generation, place = divmod(len(results), size)
    # Only `random()` is promised to stay the same across versions of Python.
    draw = random.Random(f"{space.population_seed} {generation} {place}").random
    if generation == 0:
        return Member({axis.name: axis.drawn(draw()) for axis in space.axes}, None)
    before = results[(generation - 1) * size : generation * size]
    ranked = [x for x in before if x.state == "paused"]
    if not ranked or any(x.state == "running" for x in before):
        return None
    ranked.sort(key=lambda x: x.value or 0, reverse=space.direction == "maximize")
    cut = max(1, int(TRUNCATION * size))
    if (own := before[place]) in ranked[: size - cut]:
        return Member(params[own.trial], own)
    parent = ranked[int(draw() * min(cut, len(ranked)))]
    old = params[parent.trial]
    return Member({x.name: x.perturbed(old[x.name], draw() < 0.5) for x in space.axes}, parent)
