"""Benchmarks in files, scored as lm-evaluation-harness scores them."""

import abc
import json
import string
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Le

from ginrail.base.errors import UsageError
from ginrail.base.ranges import DataPath
from ginrail.data.datasets.questions import Answer, Benchmark, Contents, Question
from ginrail.data.formats import files, layout, split_names
from ginrail.data.formats.records import tables
from ginrail.data.formats.records.delimited import plain
from ginrail.data.formats.records.tables import Column, Columns
from ginrail.data.formats.text_files import TextReader
from ginrail.data.loading.indexed import fingerprint
from ginrail.data.preparation import cells
from ginrail.data.preparation.findings import MOST_UNKNOWN_TARGETS
from ginrail.data.tokenizers import Vocabulary
from ginrail.data.tokenizers.byte_counts import unknown_token

# A record's place, and its value for each binding.
_Record = tuple[str, Mapping[str, Any]]
# A question as text: its place, its context, its answers, the right one's index and its `about`.
_Written = tuple[str, str, list[str], int, Any]


@dataclass(frozen=True)
class _InFiles(Benchmark):
    """A benchmark whose questions are records.

    Args:
        path: a file of records, a folder or a glob.
        too_long: `'refuse'` longer questions, `'cut'` off their starts as lm-evaluation-harness
            does, or `'leave_out'`. They are counted.
        max_unknown: as in `Text`.
    """

    path: DataPath
    _: KW_ONLY
    too_long: Literal["refuse", "cut", "leave_out"] = "refuse"
    max_unknown: Annotated[float, Ge(0), Le(1)] = MOST_UNKNOWN_TARGETS

    @abc.abstractmethod
    def _written(self, reader: TextReader) -> Iterator[_Written]: ...

    def _contents(self, vocabulary: Vocabulary, context: int) -> Contents:
        reader, name = TextReader.of(self), type(self).__name__
        written = list(self._written(reader))
        if not written:
            raise UsageError(f"{self.path}:1: The data is empty. Add questions, or name others.")
        items = [
            Question(where, [Answer.of(vocabulary, given, text) for text in texts], *rest)
            for where, given, texts, *rest in written
        ]
        if empty := next((x for x in items if not all(y.count for y in x.answers)), None):
            raise UsageError(
                f"{empty.where}: An answer has no token of its own. Fill it in, or set "
                f"{name}.delimiter to what divides it from its context."
            )
        items, changed = self._within(items, context)
        scored = np.concatenate([x.tokens[-x.count :] for item in items for x in item.answers])
        if (share := np.mean(scored == unknown_token(vocabulary))) > self.max_unknown:
            raise UsageError(
                f"{self.path}: The run's tokenizer doesn't know {share:.1%} of the answers' "
                f"tokens, so a figure would mean little. {name}.max_unknown sets the limit."
            )
        contents = json.dumps([changed, [x[1:4] for x in written]]).encode()
        notes = [*reader.notes, *[f"{self.path}: {changed}."] * bool(changed)]
        description = ", ".join(filter(None, [f"{len(items):,} questions", changed]))
        return Contents(items, fingerprint([np.frombuffer(contents, np.uint8)]), description, notes)

    def _within(self, items: list[Question], context: int) -> tuple[list[Question], str]:
        """The questions to score, and what was done to make them fit the context."""

        def length(item: Question) -> int:
            return max(len(x.tokens) for x in item.answers) - 1

        if not (long := [x for x in items if length(x) > context]):
            return items, ""
        name, longest = type(self).__name__, max(long, key=length)
        if self.too_long == "leave_out" and len(long) < len(items):
            kept = [x for x in items if length(x) <= context]
            return kept, f"leaving out {len(long):,} with over {context:,} tokens"
        if self.too_long == "cut" and all(x.count <= context for y in long for x in y.answers):
            cut = [[x._replace(tokens=x.tokens[-context - 1 :]) for x in y.answers] for y in items]
            kept = [x._replace(answers=own) for x, own in zip(items, cut, strict=True)]
            return kept, f"{len(long):,} cut to their last {context:,} tokens"
        others = {
            "refuse": f", or set {name}.too_long to 'cut' or 'leave_out'",
            "cut": f". An answer alone is longer, so otherwise set {name}.too_long to 'leave_out'",
        }
        raise UsageError(
            f"{longest.where}: This has {length(longest):,} tokens and the model reads "
            f"{context:,}; {len(long):,} of {len(items):,} questions are too long. Raise "
            f"{name}.seq_len if it can read more{others.get(self.too_long, '')}."
        )

    def _records(self, columns: Columns, reader: TextReader) -> Iterator[_Record]:
        bound = {f"{type(self).__name__}.{key}": name for key, name in columns.items()}
        for file in _of_one_split(self.path):
            for where, record in tables.records(file, bound, reader):
                values = (tables.value_in(where, record, *pair) for pair in bound.items())
                yield where, dict(zip(columns, values, strict=True))


@dataclass(frozen=True)
class MultipleChoice(_InFiles):
    """Questions with several answers, for `Trainer.eval_sets`. `accuracy` is how often the model
    finds the right one likeliest, and `accuracy_norm` how often it does so per character.

    Args:
        query_column: the question.
        choices_column: a column with a list of answers, or a list of columns with one each.
        gold_column: the right answer: its index from 0, its letter from A, or its text.
        labels: what `gold_column` calls the answers, if something else, as in `[1, 2]`.
        template: the context, with `{}` for the question, as in `'Question: {}\\nAnswer:'`.
        delimiter: what goes between that and an answer.
    """

    query_column: Column = "query"
    choices_column: Column | Sequence[Column] = "choices"
    gold_column: Column = "gold"
    labels: Sequence[str | int] | None = None
    template: str = "{}"
    delimiter: str = " "

    def _written(self, reader: TextReader) -> Iterator[_Written]:
        if "{}" not in self.template:
            raise UsageError("MultipleChoice.template has no {} for the question. Add it.")
        is_listed = isinstance(self.choices_column, str | int)
        names: Any = [self.choices_column] if is_listed else self.choices_column
        choices = {f"choices_column{f'[{n}]' * (not is_listed)}": x for n, x in enumerate(names)}
        columns = {"query_column": self.query_column, **choices, "gold_column": self.gold_column}
        found = []
        for where, record in self._records(columns, reader):
            query, *answers, gold = record.values()
            if is_listed:
                answers = _list_in(where, names[0], answers[0])
            else:  # A question with fewer answers leaves the last columns empty.
                while len(answers) > 2 and answers[-1] in (None, ""):
                    answers.pop()
            texts = [reader.tidied(tables.as_text(where, names[0], x)) for x in answers]
            query = reader.tidied(tables.as_text(where, self.query_column, query))
            gold = reader.tidied(gold) if isinstance(gold, str) else gold
            found.append((where, self.template.replace("{}", query), texts, gold))
        for (where, query, texts, _), gold in zip(found, self._golds(found), strict=True):
            yield where, query, [self.delimiter + x for x in texts], gold, list(map(len, texts))

    def _golds(self, found: Sequence[tuple[str, str, list[str], Any]]) -> list[int]:
        """The right answers' indices, by the one reading of `gold` that suits all records."""
        readings: dict[str, list[int | None]] = {}
        for where, _, texts, gold in found:
            names = {"an index from 0": range(len(texts)), "a letter": string.ascii_uppercase}
            names |= {"an answer": texts} if isinstance(gold, str) else {}
            if self.labels:
                names = {"among MultipleChoice.labels": self.labels}
            gold = tables.as_text(where, self.gold_column, gold).strip()
            for reading, own in names.items():
                known = [str(x).strip() for x in own[: len(texts)]]
                forms = [x for x in (gold, gold.removesuffix(".0"), gold.upper()) if x in known]
                readings.setdefault(reading, []).append(known.index(forms[0]) if forms else None)
        whole = {k: x for k, x in readings.items() if len(x) == len(found) and None not in x}
        remedy = "set MultipleChoice.labels to the answers' names in order, as in [1, 2]"
        if len(set(map(tuple, whole.values()))) > 1:
            raise UsageError(
                f"{self.path}: '{self.gold_column}' may be {' or '.join(whole)}. To settle it, "
                f"{remedy}."
            )
        if whole or not found:
            return next(iter(whole.values()), [])  # type: ignore[arg-type]
        complete = {k: x for k, x in readings.items() if len(x) == len(found)}
        reading, indices = min(complete.items(), key=lambda x: x[1].count(None))
        where, _, texts, gold = found[indices.index(None)]
        raise UsageError(
            f"{where}: '{self.gold_column}' is {gold!r:.40}, which isn't {reading}, of "
            f"{len(texts)} answers. Correct it, or {remedy}."
        )

    def _outcomes(
        self, question: Question, log_probs: np.ndarray, is_greedy: np.ndarray
    ) -> dict[str, float]:
        with np.errstate(divide="ignore", invalid="ignore"):  # An empty answer never wins.
            per_character = log_probs / question.about
        return {
            "accuracy": log_probs.argmax() == question.gold,
            "accuracy_norm": per_character.argmax() == question.gold,
        }


@dataclass(frozen=True)
class Continuation(_InFiles):
    """Texts and their right endings, as in LAMBADA, for `Trainer.eval_sets`. `accuracy` is how
    often greedy decoding gives the ending, and `perplexity` is per ending, not per token.

    Args:
        context_column: what the model is given.
        continuation_column: the ending. With None, it is the context's last word.
        delimiter: what goes between the two. By default a space, unless either has one there.
    """

    context_column: Column = "context"
    continuation_column: Column | None = "continuation"
    delimiter: str | None = None

    def _written(self, reader: TextReader) -> Iterator[_Written]:
        columns = {"context_column": self.context_column}
        if self.continuation_column is not None:
            columns["continuation_column"] = self.continuation_column
        for where, record in self._records(columns, reader):
            texts = [reader.tidied(tables.as_text(where, columns[k], x)) for k, x in record.items()]
            context, ending = texts if len(texts) > 1 else texts[0].rstrip().rpartition(" ")[::2]
            if not ending.strip():
                raise UsageError(f"{where}: The continuation is empty. Fill it in.")
            usual = "" if context[-1:].isspace() or ending[0].isspace() else " "
            delimiter = usual if self.delimiter is None else self.delimiter
            yield where, context, [delimiter + ending], 0, None

    def _outcomes(
        self, question: Question, log_probs: np.ndarray, is_greedy: np.ndarray
    ) -> dict[str, float]:
        return {"accuracy": is_greedy[0], "perplexity": -log_probs[0]}


def columns_at(path: str, usual: Collection[str]) -> set[str]:
    """The first record's columns, if the path has tables. The `usual` ones tell a header."""
    file, reader = _tables_at(path)[0], TextReader("")
    if files.ending(file) not in tables.ENDINGS:
        return set()
    _, first = next(tables.records(file, {}, reader, sorted(usual), every_column=True), ("", {}))
    return set(map(plain, first))


def _tables_at(path: str) -> Sequence[files.File]:
    found = layout.without_metadata(files.unpacked_at(path))
    return [file for file in found if files.ending(file) in tables.ENDINGS] or found


def _of_one_split(path: str) -> Sequence[files.File]:
    depth = split_names.depth_of(found := _tables_at(path))
    splits = {split_names.of_path([*x.parts[depth:-1], x.name]).split: x for x in found}
    if len(splits) > 1:
        names = " and ".join("/".join(file.parts[depth:]) for file in splits.values())
        raise UsageError(f"{path} has several splits, such as {names}. Name one split's files.")
    return found


def _list_in(where: str, name: Column, value: Any) -> list[Any]:
    value = cells.parsed(value)
    if not isinstance(value, list) or len(value) < 2:
        part = f"'{name}.text'" if isinstance(value, dict) else "['A', 'B']"
        raise UsageError(
            f"{where}: '{name}' is {value!r:.40}, not a list of two answers or more. Correct it, "
            f"or set MultipleChoice.choices_column, as to {part}."
        )
    return value
