"""Whether two runs' figures measure the same thing: one rule for sweeps, reports and resumes.

It goes by a table of bindings as a config writes them, so it needs none of the user's code.
"""

import enum
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ginrail.base.breakdowns import is_of_breakdown
from ginrail.base.direction import without_source

# Each key's value as text, from a config or from a checkpoint's settings.
Texts = Mapping[str, str]

# They change how a model is shown the held-out examples, and not which those are.
_PRESENTATION = {"Text.seq_len", "LabelledText.max_len", "Mixture.weights", "Mixture.names"}
_PRESENTATION |= {"Images.size", "Images.crop_padding", "Images.flip"}
_PRESENTATION |= {"tokenizer", "pack", "length_buckets"}
# They have figures of their own, whatever `Trainer.loss` and `Trainer.metrics` are.
_BENCHMARKS = "MultipleChoice(", "Continuation(", "Needle("
_LENGTH = re.compile(r"seq_len=(\d+|\{.*?\})")
# A string, a macro or a reference. Gin's parser would refuse a checkpoint's @Text#2 or @<lambda>.
_NAMES = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|%([\w./]+)|@([\w./#]+)(?:\(\))?""")


class Difference(enum.StrEnum):
    FUNCTION = "functions"
    SUBSET = "subsets of the held-out data"
    DATA = "held-out data"
    TOKENIZER = "tokenizers"


@dataclass(frozen=True)
class Basis:
    """What a run's figure for one metric rests on."""

    function: str
    subset: float | None
    # A digest of the examples that were scored, or failing that the `form`.
    examples: str
    # The bindings that choose them, and all those that shape them.
    source: str
    form: str
    # Empty unless the figure is a mean over tokens.
    tokenizer: str
    # Tells which examples are left out, for being trained on or too long.
    omission: str

    @classmethod
    def of(
        cls,
        metric: str,
        bindings: Texts,
        examples: str,
        subset: float | None,
        tokenizer_files: Mapping[str, str],
        omission: str = "",
    ) -> "Basis":
        """`tokenizer_files` has the digest of each file that the run learnt from its data.
        `omission` is a digest of any examples that were left out for being trained on."""
        function = function_of(metric, bindings)
        data = named_set(metric, bindings) or bindings.get("Trainer.data", "")
        source = written_out(data, bindings, _PRESENTATION)
        own = written_out(bindings.get("Trainer.data", ""), bindings)
        is_per_token = function not in ("", "bits_per_byte()") and "LabelledText(" not in own
        kinds = set(re.findall(r"tokenizer=(?!Bytes\()(\w+)", own))
        vocabulary = repr([sorted(kinds), sorted(tokenizer_files.values())])
        tokenizer = vocabulary if is_per_token else ""
        if "too_long='leave_out'" in source:
            lengths = _LENGTH.findall(source) or _LENGTH.findall(own)
            omission = vocabulary + repr(sorted(set(lengths)))
        form = own + written_out(data, bindings)
        return cls(function, subset, examples or form, source, form, tokenizer, omission)

    def difference(self, other: "Basis") -> Difference | None:
        """What keeps the two figures from being compared, if anything."""
        if self.function != other.function:
            return Difference.FUNCTION
        if self.subset != other.subset:
            return Difference.SUBSET
        if self.examples == other.examples:
            return None
        if self.source != other.source or self.form == other.form:
            return Difference.DATA
        if self.omission != other.omission:
            return Difference.SUBSET
        return Difference.TOKENIZER if self.tokenizer != other.tokenizer else None


def difference_among(bases: Sequence[Basis]) -> Difference | None:
    distinct = list(dict.fromkeys(bases))
    return next((found for a in distinct for b in distinct if (found := a.difference(b))), None)


def stated_directions(metric: str, bindings: Texts) -> set[bool]:
    """Whether higher is better, according to each configurable that watches the metric."""
    names = metric, metric.removeprefix("test/")
    owners = [owner for owner, watched in watched_metrics(bindings).items() if watched in names]
    return {x == "True" for owner in owners if (x := bound(f"{owner}.higher_is_better", bindings))}


def watched_metrics(bindings: Texts) -> dict[str, str]:
    best = bound("Trainer.best_metric", bindings) or "loss"
    return {
        "Trainer": best,
        "DecayOnStall": bound("DecayOnStall.metric", bindings) or "loss",
        "EarlyStopping": bound("EarlyStopping.metric", bindings) or best,
    }


def bound(key: str, bindings: Texts) -> str:
    """Its value without quotes. Empty if it is unbound or None."""
    value = written_out(bindings.get(key, "None"), bindings)
    return "" if value == "None" else value.strip("'\"")


def function_of(metric: str, bindings: Texts) -> str:
    """With its arguments. Empty for a metric that a callback or a layer logs."""
    named = written_out(named_set(metric, bindings), bindings)
    name = metric.partition("/")[2] if named else metric
    if named.startswith(_BENCHMARKS) or is_of_breakdown(name):
        return "cross_entropy()" if name.rpartition("/")[2].startswith("loss") else ""
    if (name := without_source(name).removeprefix("test/")) != "loss":
        return written_out(_entry(name, "Trainer.metrics", bindings), bindings)
    if (objective := written_out(bindings.get("Trainer.objective", "None"), bindings)) != "None":
        return objective
    loss = written_out(bindings.get("Trainer.loss", "@cross_entropy"), bindings)
    # Its added term is logged apart.
    return "cross_entropy()" if loss.startswith("cross_entropy_with_z_loss(") else loss


def named_set(metric: str, bindings: Texts) -> str:
    """The one of `Trainer.eval_sets` that a metric is from, if any."""
    name, slash, _ = metric.partition("/")
    entry = slash and _entry(name, "Trainer.eval_sets", bindings)
    # A checkpoint's settings have the sets' own bindings after the dict.
    return entry and entry + bindings["Trainer.eval_sets"].partition("}, ")[2]


def referred_to(value: str) -> set[str]:
    """The configurables in it, without their scopes and modules."""
    return {re.split("[/.]", name)[-1] for _, name in _NAMES.findall(value) if name}


def written_out(value: str, bindings: Texts, without: Collection[str] = ()) -> str:
    """With each macro's value, and each reference's arguments, in its place."""

    def replaced(match: re.Match[str]) -> str:
        # Each is taken out as it is followed, in case an edited file has a circle.
        if macro := match[1]:
            rest = {key: x for key, x in bindings.items() if key != macro}
            return written_out(bindings[macro], rest, without) if macro in bindings else match[0]
        if not match[2]:
            return match[0]
        *scopes, selector = match[2].split("/")
        name, arguments = selector.rpartition(".")[2], {}
        for depth in range(len(scopes) + 1):
            scope = re.escape("".join(f"{x}/" for x in scopes[:depth]))
            for key in bindings:
                if own := re.fullmatch(rf"{scope}(?:[\w.]+\.)?{re.escape(name)}\.(\w+)", key):
                    arguments[own[1]] = key
        rest = {key: x for key, x in bindings.items() if key not in arguments.values()}
        listed = (
            f"{argument}={written_out(bindings[key], rest, without)}"
            for argument, key in sorted(arguments.items())
            if argument not in without and f"{name}.{argument}" not in without
        )
        return f"{name}({', '.join(listed)})"

    return _NAMES.sub(replaced, value)


def _entry(key: str, binding: str, bindings: Texts) -> str:
    """The reference or macro under a key of a bound dict."""
    table = bindings.get(binding, "")
    table = bindings.get(table[1:], table) if table.startswith("%") else table
    found = re.search(rf"{re.escape(repr(key))}: ([@%][\w./#]+)", table)
    return found[1] if found else ""
