"""The table of layers that `check` prints."""

import json
import re
import subprocess

import pytest

from ginrail.checks.preview import describe
from support.commands import MICRO, command


def paths_in(table):
    return re.findall(r"^\S+", table.partition(" parameters\n")[2].partition("total ")[0], re.M)


def test_equal_layers_share_their_lines_and_json_has_each():
    flags = "check", "--config=decoder_tiny.gin", MICRO[1], "--gin.DecoderLM.n_layers=30"
    result = json.loads(command(*flags, "--json").stdout)
    folded = paths_in(table := describe(result))
    assert len(folded) < 40 and re.search(r"blocks/\{0\.\.29\}/.*kernel .* 30 x 4,096", table)
    expanded = subprocess.check_output(["bash", "-c", f"echo {' '.join(folded)}"], text=True)
    assert sorted(expanded.split()) == sorted(row["path"] for row in result["layers"])


@pytest.mark.parametrize(
    ("sizes", "folded"),
    [
        ({f"b/{n}/w": n % 2 for n in range(6)}, ["b/{0..4..2}/w", "b/{1..5..2}/w"]),
        ({f"Dense_{n}": n == 2 for n in range(5)}, ["Dense_{0,1,3,4}", "Dense_2"]),
        ({f"{a}/{b}": 1 for a in range(2) for b in range(3)}, ["{0,1}/{0..2}"]),
        ({"key": 1, "value": 1, "key1": 1}, ["key", "value", "key1"]),
    ],
)
def test_only_numbered_layers_that_are_equal_are_folded(sizes, folded):
    layers = [{"path": k, "layer": "", "shape": "", "parameters": x} for k, x in sizes.items()]
    result = {"data": "", "batch": {}, "details": {}, "warnings": [], "examples": []}
    assert (
        paths_in(describe(result | {"layers": layers, "parameters": 0, "active_parameters": 0}))
        == folded
    )
