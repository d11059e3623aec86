"""Recognising what a run leaves behind, which is never part of the data around it."""

import contextlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from etils import epath

from ginrail.base.paths import is_remote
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
        r"|checkpoints|tensorboard|tokenizer|profile|earlier|trained_on\.npz",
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

# A run's config, and where nohup, screen, Slurm and PBS put a job's output.
_OF_A_JOB = re.compile(r".*\.gin|nohup\.out|screenlog\.\d+|slurm.*\.(out|err)|.*\.[oe]\d{3,}")
_LOG = re.compile(r".*\.(log(\.\d+)?|out|err)|(.*\.)?(stdout|stderr|log)(\.txt)?", re.I)
# Logs are themselves the data where they are at least this share of the files.
_CORPUS_OF_LOGS = 0.9
# Any of these may have what a command printed, and so may any file in the current folder.
_REDIRECTED = re.compile(r".*(log|out|err).*", re.I)
_PRINTED = re.compile(rb"^(Model {4}\S+, [\d,]+ parameters|nohup: )", re.M)


def without_logs(files: Sequence[epath.Path], is_glob: bool) -> list[epath.Path]:
    """Leaves out what jobs have printed, and their configs, unless a glob asks for just those."""
    here = str(Path.cwd())
    rest = [x for x in files if not _is_printed(x, here)]
    data = [x for x in rest if not _OF_A_JOB.fullmatch(x.name)]
    if is_glob and not data:
        data = rest
    # Beside train.in, train.out is the other half of the pairs.
    halves = {x.with_suffix(".out") for x in data if x.suffix == ".in"}
    others = [x for x in data if x in halves or not _LOG.fullmatch(x.name)]
    return data if len(data) - len(others) >= _CORPUS_OF_LOGS * len(data) else others


def written_among(children: Mapping[str, Node]) -> set[str]:
    """Those of a folder's children that are ginrail's. Empty, unless it is a folder of outputs."""
    patterns = [
        written for proofs, written in _KINDS if any(proof <= children.keys() for proof in proofs)
    ]
    found = {name for x in patterns for name in children if re.fullmatch(x, name)}
    # A run writes no sample where the user has a file of that name.
    has_sample = "run.json" in found and "sample.txt" in children
    return found | (_noted_in(children["run.json"]) if has_sample else set())


def _noted_in(description: Node) -> set[str]:
    try:
        return set(json.loads(description.path.read_bytes())["wrote"])
    except (ValueError, KeyError, TypeError):
        return set()


def _is_printed(file: epath.Path, here: str) -> bool:
    """Whether this command's output goes there, or that of an earlier `train` did."""
    folder, name = os.path.split(str(file))
    if is_remote(file) or not (folder == here or _REDIRECTED.fullmatch(name)):
        return False
    # Reading it as data will say what is wrong. A pipe would lose what is read here.
    with contextlib.suppress(OSError):
        if Path(file).is_file():
            with Path(file).open("rb") as opened:
                is_ours = any(os.path.sameopenfile(opened.fileno(), x) for x in (1, 2))
                return is_ours or bool(_PRINTED.search(opened.read(2**14)))
    return False
