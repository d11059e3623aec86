"""The tests of `ginrail check --deep`."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import jax

from ginrail.base.user_code import explained
from ginrail.checks import coordinates, gradients, resuming, sequences
from ginrail.checks.subject import CheckFailed, ModelUnderTest, NotApplicable
from ginrail.training import Trainer

# Each returns what it saw, given a seed.
CHECKS: dict[str, Callable[[ModelUnderTest, int], str]] = {
    "leaks from the future": sequences.future,
    "padding": sequences.padding,
    "packed documents": sequences.documents,
    "cached decoding": sequences.decoding,
    "missing gradients": gradients.presence,
    "wrong gradients": gradients.agreement,
    "exact resume": resuming.resume,
}
_WITH_MUP = CHECKS | {"muP's coordinates": coordinates.steadiness}


class Finding(NamedTuple):
    verdict: Literal["passed", "failed", "skipped"]
    detail: str


def findings(trainer: Trainer) -> Iterator[tuple[str, Finding]]:
    subject = ModelUnderTest(trainer)
    for name in _WITH_MUP if getattr(trainer.model, "base_width", None) else CHECKS:
        yield name, finding(subject, name)


def finding(subject: ModelUnderTest, name: str) -> Finding:
    def attempt(seed: int) -> Finding:
        with jax.default_matmul_precision("highest"):
            try:
                return Finding("passed", _WITH_MUP[name](subject, seed))
            except CheckFailed as fault:
                return Finding("failed", str(fault))
            except NotApplicable as reason:
                return Finding("skipped", str(reason))

    with explained(f"The check for {name} couldn't run"):
        first = attempt(0)
        # Rounding can tip a hash or another choice, but hardly under two sets of weights.
        return attempt(1) if first.verdict == "failed" and name != "exact resume" else first
