"""What formats 1 and 2 stored, as format 3 would have it.

They stored only the values that differed from their defaults. A run from then gets the defaults
of its day, so that it opens and resumes as it began, whatever has become of them since.
"""

import ast
import contextlib
import datetime
import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from importlib import resources
from typing import Any

from ginrail.base.direction import is_higher_better
from ginrail.base.paths import is_remote
from ginrail.runs.basis import bound, referred_to, watched_metrics

_TEXTS = "Chat", "LabelledText", "ParallelText", "Text"
_LEAKS = "held-out examples may be trained on too, and a test split may choose the best step"
# Options that came later, with the value that does what those formats did. Where that is wrong, the
# run says what follows here. The step itself knows which of its faults a model has.
_LATER: dict[str, tuple[str, str]] = {
    "Chat.length_buckets": ("[64, 128, 256, 512]", ""),
    "Chat.reading": (
        "'lenient'",
        "what the template can't hold is dropped, and long chats are cut",
    ),
    "LabelledText.special_tokens": ("False", ""),
    "LoRA.new_tokens": ("False", ""),
    "ParallelText.drop_blank": ("True", ""),
    "ParallelText.truncate": ("True", "pairs over max_len are cut, held-out ones too"),
    "SentencePiece.legacy": ("True", "rare characters are unknown, and documents have no end"),
    "Text.legacy": ("True", "any logs or tables' syntax are text, and no end token splits it"),
    "Text.max_unknown": ("1", "unknown tokens, however many, flatter the figures"),
    "Trainer.eval_version": ("1", "eval_examples are the first, and so perhaps all alike"),
    "Trainer.step_version": ("1", ""),
    **{f"{data}.normalize": ("True", "") for data in _TEXTS},
    **{f"{data}.split_by": ("'position'", _LEAKS) for data in (*_TEXTS, "Images")},
}
# With the second setting, the first does no harm.
_HARMLESS = {
    "Text.max_unknown": ("Text.tokenizer", "@Bytes()"),
    "Trainer.eval_version": ("Trainer.eval_examples", "None"),
}


@functools.cache
def old_defaults() -> dict[str, str]:
    """Of every option of the library, as in {'AdamW.b1': '0.9'}."""
    lines = resources.files(__package__).joinpath("format_2_defaults.txt").read_text().splitlines()
    table = dict(line.split(" = ", 1) for line in lines if not line.startswith("#"))
    return table | {name: value for name, (value, _) in _LATER.items()}


def defaults_reached(
    values: Iterable[str], defaults_of: Callable[[str], Mapping[str, str]]
) -> dict[str, str]:
    """Those of the Trainer, of what `values` refer to, and of what these defaults do in turn."""
    found: dict[str, str] = {}
    seen, waiting = set[str](), ["@Trainer", *values]
    while waiting:
        for name in referred_to(waiting.pop()) - seen:
            seen.add(name)
            own = defaults_of(name.partition("#")[0])
            found |= {f"{name}.{option}": value for option, value in own.items()}
            waiting += own.values()
    return dict(sorted(found.items()))


def migrated(record: dict[str, Any], version: int) -> dict[str, Any]:
    """The fields of a checkpoint's record. Those that a format lacks have defaults."""
    if version >= 3:
        return record
    record = record | {"bookmarks": []}
    position = record.pop("position", None)
    if not (settings := record["settings"]):
        return record
    defaults = defaults_reached(settings.values(), _old_defaults_of)
    settings = defaults | settings
    directions = {k: x for k, x in guessed_directions(settings).items() if k in settings}
    record |= {"settings": settings | directions, "defaults": defaults}
    return record | {"bookmarks": [_bookmark(record, *position)] if position else []}


def _bookmark(record: Mapping[str, Any], epoch: int, offset: int) -> list[Any]:
    """Those formats kept a count of examples, which the settings give a meaning."""
    settings = record["settings"]
    seed, size, length, weights = (
        ast.literal_eval(settings.get(name, "0"))
        for name in ("Trainer.seed", "Trainer.batch_size", "Text.seq_len", "Mixture.weights")
    )
    start, data = [record["step"] + 1, seed, size], settings.get("Trainer.data")
    if data == "@Mixture()":
        return [*start, length, weights or [1] * settings["Mixture.sources"].count("@"), offset, []]
    length *= data == "@Text()"
    place: Any = record["fingerprint"], seed, epoch, [[length or size, 0, 0, offset, []]]
    return [*start, length, [], 0, [place]]


def guessed_directions(bindings: Mapping[str, str]) -> dict[str, str]:
    """Those formats minimised any metric but three. DecayOnStall now always stores its way."""
    watched = watched_metrics(bindings)
    if watched["EarlyStopping"] == watched["Trainer"]:
        del watched["EarlyStopping"]
    found = {}
    for owner, metric in watched.items():
        guess = bool(re.search(r"(accuracy|bleu|exact_match)[^/]*$", metric.lower()))
        is_needed = owner == "DecayOnStall" or is_higher_better(metric) is not guess
        if is_needed and not bound(f"{owner}.higher_is_better", bindings):
            found[f"{owner}.higher_is_better"] = repr(guess)
    return found


def faults_in(settings: Mapping[str, str]) -> list[str]:
    """A line for each wrong behaviour with which a run goes on."""
    values = {(re.sub(r"#\d+", "", name), value) for name, value in settings.items()}
    faults = [
        f"{name} = {value}: {why}"
        for name, (value, why) in _LATER.items()
        if why and (name, value) in values and _HARMLESS.get(name) not in values
    ]
    best = settings.get("Trainer.best_metric", "loss").strip("'")
    if is_higher_better(best) and ("Trainer.higher_is_better", "False") in values:
        faults.append(f"Trainer.higher_is_better = False: the lowest {best} is its best")
    return faults


def was_written_here(config: Any, description: Mapping[str, Any]) -> bool:
    """Whether this user's run wrote this very config.gin, which those formats didn't sign.

    No archive or copy can set a file's change time, and the run noted when it last started.
    """
    with contextlib.suppress(LookupError, TypeError, ValueError):
        started = datetime.datetime.fromisoformat(description["starts"][-1]["time"]).timestamp()
        if not is_remote(config):
            status = os.lstat(config)
            return status.st_uid == os.getuid() and -1 < status.st_ctime - started < 2
    return False


def _old_defaults_of(configurable: str) -> dict[str, str]:
    prefix = f"{configurable}."
    return {k.removeprefix(prefix): x for k, x in old_defaults().items() if k.startswith(prefix)}
