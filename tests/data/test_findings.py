"""What spoils a result is a fault, and what ordinary data has is at most a warning."""

from dataclasses import replace

import numpy as np
import pytest

from ginrail.data import Characters, LabelledText, Mixture
from ginrail.data.preparation.findings import Findings
from ginrail.data.preparation.prepared import prepare


@pytest.mark.parametrize(
    ("train", "held_out", "faults", "notes"),
    [
        ([0, 1] * 50, [0, 1] * 10, 0, 0),
        ([0, 1] * 50, [0, 1] * 10 + [2], 0, 1),
        ([0, 1] * 50, [0, 2] * 10, 1, 0),
        ([0] * 100, [0] * 10, 1, 0),
        (range(100), [3], 1, 0),
    ],
)
def test_classes(train, held_out, faults, notes):
    (findings := Findings()).classes(np.array(train), np.array(held_out), ())
    assert (len(findings.faults), len(findings.notes)) == (faults, notes)


@pytest.mark.parametrize(
    ("train", "held_out", "is_fault"),
    [
        ((100, 10_000), (100, 1000), False),
        ((101, 10_000), (0, 1000), True),
        ((0, 10_000), (301, 1000), True),
        ((3, 90), (5, 10), False),
    ],
)
def test_unknown_targets(train, held_out, is_fault):
    (findings := Findings()).unknown(Characters(), train, held_out, most=0.01)
    assert bool(findings.faults) == is_fault


def test_a_mixture_may_have_a_source_for_each_class(tmp_path):
    for label in "01":
        (tmp_path / label).write_text("".join(f"{label} text {label}{n}\n" for n in range(20)))
    zeros, ones = (LabelledText(str(tmp_path / x), tokenizer=Characters()) for x in "01")
    assert not Mixture([zeros, ones]).load().faults
    assert "one class only" in Mixture([zeros, zeros]).load().faults[0]
    prepare(zeros, folder := str(tmp_path / "prepared"))
    assert not Mixture([replace(zeros, path=folder), ones]).load().faults
