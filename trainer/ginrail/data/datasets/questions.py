"""What benchmarks share: questions, each scored by how likely the model finds its answers."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count
from ginrail.data.datasets import labels
from ginrail.data.interface import DataSpec
from ginrail.data.loading.indexed import Examples, Indexed, spread_indices
from ginrail.data.loading.sources import Splits
from ginrail.data.tokenizers import (
    Artifacts,
    Bytes,
    PretrainedTokenizer,
    Tokenizer,
    Vocabulary,
    vocabulary_for,
)
from ginrail.data.tokenizers.interface import prompt_tokens, special_tokens_of, vocabulary_of

_BYTES = Bytes()


class Answer(NamedTuple):
    """Some tokens, of which the last `count` are scored."""

    tokens: np.ndarray
    count: int  # type: ignore[assignment]

    @classmethod
    def of(cls, vocabulary: Vocabulary, context: str, text: str) -> "Answer":
        """Divided as lm-evaluation-harness divides them: the two are encoded as one, and any spaces
        at the end of the context go with the text."""
        if given := context.rstrip() and prompt_tokens(vocabulary, context.rstrip()):
            scored = prompt_tokens(vocabulary, context + text)[len(given) :]
        else:
            given, scored = [first_token(vocabulary)], vocabulary.encode(context + text)
        return cls(np.array([*given, *scored], np.int32), len(scored))


class Question(NamedTuple):
    where: str
    answers: Sequence[Answer]
    # The index of the right one.
    gold: int = 0
    # What else its benchmark's figures need.
    about: Any = None


class Contents(NamedTuple):
    questions: list[Question]
    fingerprint: str
    description: str
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Benchmark(abc.ABC):
    """A data set with figures of its own, which is never trained on.

    Args:
        seq_len: the most tokens that the model reads. By default its context.
        pack: whether several answers share a row. By default, if the model is known to allow it.
        tokenizer: the Trainer sets the run's.
        encoding: as in `Text`.
    """

    seq_len: Count | None = None
    pack: bool | None = None
    tokenizer: Tokenizer = _BYTES
    encoding: str | None = None

    # For a TextReader: it follows the tokenizer.
    normalize = None

    @property
    def spec(self) -> DataSpec:
        inputs = ("input", "documents") if self.pack else ("input",)
        return DataSpec("language modelling", self.tokenizer, self.seq_len, inputs)

    def for_model(self, tokenizer: Tokenizer, context: int, can_pack: bool) -> Self:
        pack = can_pack if self.pack is None else self.pack
        return replace(self, tokenizer=tokenizer, seq_len=self.seq_len or context, pack=pack)

    def load(self, kept: Artifacts | None = None) -> Splits:
        if self.seq_len is None:
            raise _not_for_training(self)
        if isinstance(self.tokenizer, PretrainedTokenizer):  # It needs no text to learn from.
            _, kept = vocabulary_for(self.tokenizer, kept or {}, lambda: self.tokenizer.learn([]))
        vocabulary = vocabulary_of(self.tokenizer, kept or {}, "The run")
        items, digest, description, notes = self._contents(vocabulary, self.seq_len)
        highest = np.array([max(x.tokens.max() for x in item.answers) for item in items])
        return Splits(
            Questions(self, items),
            None,
            self.spec.inputs if self.pack else "input",
            digest,
            description,
            unit="tokens",
            kept=kept or {},
            extents=[labels.extent(highest, lambda index: items[index].where, "token")],
            notes=notes,
        )

    @abc.abstractmethod
    def _contents(self, vocabulary: Vocabulary, context: int) -> Contents: ...

    @abc.abstractmethod
    def _outcomes(
        self, question: Question, log_probs: np.ndarray, is_greedy: np.ndarray
    ) -> dict[str, float]:
        """From its answers' scores. A figure is the mean over the questions that have it."""


@dataclass(frozen=True)
class Questions(Indexed):
    benchmark: Benchmark
    items: Sequence[Question]

    @property
    def answers(self) -> list[Answer]:
        return [answer for item in self.items for answer in item.answers]

    @property
    def context(self) -> int:
        return max(self.benchmark.seq_len or 0, *(len(x.tokens) - 1 for x in self.answers))

    @property
    def names(self) -> list[str]:
        """Of its figures."""
        return list(self.figures(*np.zeros((2, len(self.answers)))))

    def figures(self, log_probs: np.ndarray, is_greedy: np.ndarray) -> dict[str, float]:
        """From the scores of all `answers`. The loss is in nats per token of the right ones."""
        edges = np.cumsum([0, *(len(item.answers) for item in self.items)])
        outcomes: dict[str, list[float]] = {}
        for item, own in zip(self.items, map(slice, edges, edges[1:]), strict=True):
            for name, x in self.benchmark._outcomes(item, log_probs[own], is_greedy[own]).items():
                outcomes.setdefault(name, []).append(x)
        nats = -log_probs[edges[:-1] + [item.gold for item in self.items]].sum()
        row = {"loss": nats / sum(item.answers[item.gold].count for item in self.items)}
        row |= {name: np.mean(values) for name, values in outcomes.items()}
        if "perplexity" in row:  # A geometric mean.
            row["perplexity"] = np.exp(row["perplexity"])
        # A model that has diverged picks no answer.
        is_broken = np.isnan(log_probs).any()
        return {name: np.nan if is_broken else float(x) for name, x in row.items()}

    def count(self, training: bool) -> int:
        if training:
            raise _not_for_training(self.benchmark)
        return len(self.items)

    def read(self, indices: np.ndarray, epoch_seed: tuple[int, int] | None) -> Examples:
        """The right answers, for whatever looks at data."""
        rows = [[self.items[index].answers[self.items[index].gold]] for index in indices]
        return laid_out(rows, self.context)

    def spread(self, limit: int) -> "Questions":
        return replace(self, items=[self.items[x] for x in spread_indices(len(self.items), limit)])


def laid_out(rows: Sequence[Sequence[Answer]], width: int) -> Examples:
    """Each row's answers one after another, numbered from 1 in 'documents'."""
    tokens, target, documents = np.zeros((3, len(rows), width), np.int32)
    mask = np.zeros(tokens.shape, np.float32)
    for row, answers in enumerate(rows):
        stop = 0
        for number, (ids, count) in enumerate(answers, 1):
            place = row, slice(stop, stop := stop + len(ids) - 1)
            tokens[place], target[place], documents[place] = ids[:-1], ids[1:], number
            mask[row, stop - count : stop] = 1
    return {"input": tokens, "documents": documents, "mask": mask}, target


def first_token(vocabulary: Vocabulary) -> int:
    """What a text with no context follows."""
    special = special_tokens_of(vocabulary)
    if special.start is not None:
        return special.start
    # Bytes and characters have never been trained on an end token.
    has_ends = hasattr(vocabulary, "special_token_ids")
    return special.ends[0] if has_ends else (vocabulary.encode("\n") or special.ends)[-1]


def _not_for_training(benchmark: Benchmark) -> UsageError:
    return UsageError(
        f"{type(benchmark).__name__} scores a model, and can't train one. Put it in "
        "Trainer.eval_sets."
    )
