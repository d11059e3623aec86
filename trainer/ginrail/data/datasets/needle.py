"""A fact planted in a long text, which the model is then to repeat."""

import itertools
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Ge, Le, MinLen

from ginrail.base.breakdowns import at_length_and_depth
from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count, DataPath
from ginrail.data.datasets.questions import Answer, Benchmark, Contents, Question
from ginrail.data.formats import files
from ginrail.data.formats.text_files import TextReader
from ginrail.data.loading.indexed import fingerprint
from ginrail.data.tokenizers import Vocabulary
from ginrail.data.tokenizers.byte_counts import unknown_token
from ginrail.data.tokenizers.interface import around_documents, continuation_tokens

_FILLER = " The river runs to the sea. The hills are far away. Day follows night. So it goes on."
_KEY_LENGTH = 6
# For each token of the longest example, so many characters of the files are read.
_CHARACTERS = 64


@dataclass(frozen=True)
class Needle(Benchmark):
    """Plants a random key in a text, which ends by starting the fact again, for
    `Trainer.eval_sets`. `recall` is how often greedy decoding then gives the whole key.

    Args:
        path: text files to hide it in. By default a few sentences repeat.
        lengths: in tokens. By default a quarter, a half and the whole of `seq_len`.
        depths: where the fact stands, from 0 at the start to 1 just before the end.
        count: the examples for each length and depth.
        fact: with `{}` for the key. That is six digits, or letters if the tokenizer lacks a digit.
    """

    path: DataPath | None = None
    lengths: Sequence[Count] | None = None
    depths: Annotated[Sequence[Annotated[float, Ge(0), Le(1)]], MinLen(1)] = (0, 0.25, 0.5, 0.75, 1)
    count: Count = 10
    fact: str = "The pass key is {}."

    def _contents(self, vocabulary: Vocabulary, context: int) -> Contents:
        before, mark, after = self.fact.partition("{}")
        if not mark or not before.strip():
            raise UsageError("Needle.fact needs words and then {}, as in 'The pass key is {}.'")
        lengths = self.lengths or [context // 4, context // 2, context]
        reader, start = TextReader.of(self), around_documents(vocabulary)[0]
        text = self._text(reader, _CHARACTERS * max(lengths))
        filler, symbols = np.array(vocabulary.encode(text), np.int32), _symbols(vocabulary)
        cue = continuation_tokens(vocabulary, f" {before.rstrip()}")
        gap, end = before[len(before.rstrip()) :], continuation_tokens(vocabulary, after)
        items = []
        for length, depth, index in itertools.product(lengths, self.depths, range(self.count)):
            # The same keys in every cell, so that only the place differs.
            rng = np.random.RandomState(index)
            key = continuation_tokens(vocabulary, gap + "".join(rng.choice(symbols, _KEY_LENGTH)))
            fact = [*cue, *key, *end]
            if (room := length + 1 - len(start) - len(fact) - len(cue) - len(key)) < 0:
                raise UsageError(
                    f"Needle.lengths has {length}, but the fact and its question take "
                    f"{length - room} tokens. Give longer ones, or shorten Needle.fact."
                )
            hay = filler.take(rng.randint(len(filler)) + np.arange(room), mode="wrap")
            cut = round(depth * room)
            tokens = np.concatenate([start, hay[:cut], fact, hay[cut:], cue, key]).astype(np.int32)
            cell = at_length_and_depth(length, depth)
            items.append(Question(f"Needle, {cell}", [Answer(tokens, len(key))], about=cell))
        settings = repr([text, list(lengths), list(map(float, self.depths)), self.count, self.fact])
        digest = fingerprint([np.frombuffer(settings.encode(), np.uint8)])
        return Contents(items, digest, f"{len(items):,} planted facts", reader.notes)

    def _outcomes(
        self, question: Question, log_probs: np.ndarray, is_greedy: np.ndarray
    ) -> dict[str, float]:
        return {"recall": is_greedy[0], question.about: is_greedy[0]}

    def _text(self, reader: TextReader, most: int) -> str:
        if self.path is None:
            return _FILLER
        text = ""
        for chunk in (x for file in files.unpacked_at(self.path) for x in reader.chunks(file)):
            if len(text := text + chunk) >= most:
                break
        if not text.strip():
            raise UsageError(f"{self.path}:1: The text is empty. Give more, or unset Needle.path.")
        return text[:most]


def _symbols(vocabulary: Vocabulary) -> list[str]:
    """What keys are made of. An unknown token would be easy to guess."""
    if unknown_token(vocabulary) not in vocabulary.encode(string.digits):
        return list(string.digits)
    if letters := sorted(set(filter(str.isalpha, "".join(vocabulary.decode(range(128)))))):
        return letters
    raise UsageError("The run's tokenizer knows too few digits and letters to spell Needle's keys.")
