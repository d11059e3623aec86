"""Which kind of data set `ginrail eval` makes of --data: the run's own, or what its columns say."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ginrail.base.errors import UsageError
from ginrail.config.reading import read_flag
from ginrail.config.runs import config_of, trainer_in
from ginrail.config.statements import Binding
from ginrail.data import Chat, Data, Needle, Preferences, Text
from ginrail.data.datasets.benchmarks import columns_at
from ginrail.data.formats.records.delimited import plain
from ginrail.data.interface import spec_of
from ginrail.data.preparation.chats.conversations import LAYOUTS
from ginrail.training import Trainer
from ginrail.training.benchmarks import model_context

# For each kind, the sets of columns that mark it. The first that fits is taken.
_COLUMNS: dict[str, Sequence[set[str]]] = {
    "MultipleChoice": [{"choices"}],
    "Continuation": [{"continuation"}],
    "Chat": LAYOUTS,
    "Needle": [],
}


def trainer_and_data(
    run: str, flags: Sequence[str], path: str | None, trust_code: bool
) -> tuple[Trainer, Data | None]:
    """With None, the run's own held-out examples are to be scored."""
    if (kind := _other_kind(run, flags, path, trust_code)) is None:
        trainer = trainer_in(run, flags, path, trust_code)
        return trainer, trainer.data if path else None
    own = [f"Trainer.eval_sets = {{'data': @scored/{kind}()}}"]
    # A published figure is of the whole set.
    own += ["Trainer.eval_examples = None"] if kind != "Chat" else []
    bindings: list[Any] = [*map(read_flag, own), *flags]
    bindings += [Binding("scored", kind, "path", path, "--data")] if path else []
    trainer = trainer_in(run, bindings, None, trust_code)
    data, spec = trainer.eval_sets["data"], spec_of(trainer.data)
    if isinstance(data, Chat) and spec.tokenizer and spec.length:
        is_bound = any(read_flag(flag).key == "Chat.seq_len" for flag in flags)
        limits: dict[str, Any] = {"seq_len": None, "context": model_context(trainer, spec.length)}
        data = replace(data, tokenizer=spec.tokenizer, pack=spec.is_packed)
        data = data if is_bound else replace(data, **limits)
    return trainer, data


def _other_kind(run: str, flags: Sequence[str], path: str | None, trust_code: bool) -> str | None:
    """A flag such as --gin.MultipleChoice.gold_column names one too."""
    targets = {flag: read_flag(flag).target for flag in flags}
    named = [x for x in _COLUMNS if x in targets.values() and (path or x == "Needle")]
    columns = _columns(path) if path and not named else set()
    marked = [kind for kind, layouts in _COLUMNS.items() if any(x <= columns for x in layouts)]
    if (kind := next(iter(named or marked), None)) is None:
        return None
    others = [flag for flag in flags if targets[flag] != kind]
    options = config_of(run, others, None, trust_code).options(output_dir=run)
    data = options.data
    if not path:
        return None if any(isinstance(x, Needle) for x in options.eval_sets.values()) else kind
    if isinstance(data, Preferences) and not named and "rejected" in columns:
        return None
    if spec_of(data).has_only_prompts and not named and kind == "Chat":
        return None
    is_text = isinstance(data, Text) and (data.raw or plain(str(data.text_column)) in columns)
    # The user's own data set knows its own files.
    is_ours = type(data).__module__.startswith("ginrail.")
    is_model_of_text = is_ours and spec_of(data).task == "language modelling"
    is_other = named or (is_model_of_text and not is_text)
    return kind if is_other and type(data).__name__ != kind else None


def _columns(path: str) -> set[str]:
    try:
        return columns_at(path, {x for kind in _COLUMNS.values() for own in kind for x in own})
    except UsageError:  # Whatever reads it will say what is wrong.
        return set()
