"""Recognising what ginrail has written, which is never part of the data around it."""

import json
import re
from collections.abc import Mapping

from ginrail.data.formats.listing import Node

PREPARED_INDEX = "ginrail_prepared.json"
# A sweep makes this empty file before any other.
SWEEP_MARK = ".ginrail_sweep"

# For each kind of folder: the sets of names that each prove it, and the names written there.
# One name proves nothing if a user's own file might have it, as an export.json might.
_KINDS = [
    (
        [{"run.json", "config.gin"}, {"run.json", ".lock"}, {"config.gin", "checkpoints"}],
        r"run\.json|config\.gin|metrics\.jsonl|base_model\.json|samples|wandb(\.json)?"
        r"|checkpoints|tensorboard|tokenizer|profile|earlier",
    ),
    (
        [{SWEEP_MARK}, {"sweep.json", "results.csv"}, {"study.db", ".lock"}],
        r"sweep\.json|results\.csv|best\.gin|study\.db(-journal)?|trials|slurm",
    ),
    # Exports and prepared data are written only to empty folders.
    ([{"export.json", "config.gin"}, {"weights.safetensors", "config.gin"}], r".*"),
    ([{"config.json", "model.safetensors"}, {"config.json", "model.safetensors.index.json"}], ".*"),
    ([{"adapter_config.json", "adapter_model.safetensors"}, {PREPARED_INDEX}], r".*"),
]


def written_among(entries: Mapping[str, Node]) -> set[str]:
    """Those of a folder's entries that are ginrail's. Empty, unless it is a folder of outputs."""
    patterns = [
        written for proofs, written in _KINDS if any(proof <= entries.keys() for proof in proofs)
    ]
    found = {name for x in patterns for name in entries if re.fullmatch(x, name)}
    # A run writes no sample where the user has a file of that name.
    has_sample = "run.json" in found and "sample.txt" in entries
    return found | (_noted_in(entries["run.json"]) if has_sample else set())


def _noted_in(description: Node) -> set[str]:
    try:
        return set(json.loads(description.path.read_bytes())["wrote"])
    except (ValueError, KeyError, TypeError):
        return set()
