"""Documents as one row of tokens in the cache, in two stages: bytes, then a vocabulary's tokens."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ginrail.data.formats import cache
from ginrail.data.loading.sources import ValueRange
from ginrail.data.preparation import tokenising
from ginrail.data.preparation.documents import Documents
from ginrail.data.tokenizers import Bytes, Tokenizer, Vocabulary
from ginrail.data.tokenizers.interface import around_documents, continuation_tokens

_PIECE_BYTES = 2**16


class _Span(NamedTuple):
    """A short run of text within a document."""

    text: str
    is_first: bool
    is_last: bool
    starts_tenth: bool


@dataclass(frozen=True)
class Corpus:
    """The last tenth of the text starts at the token `tenth`."""

    documents: Documents
    entry: cache.Entry
    vocabulary: Vocabulary

    @classmethod
    def of(cls, documents: Documents) -> "Corpus":
        def build(draft: cache.Draft) -> dict[str, Any]:
            writer, facts = _Writer(draft, np.dtype(np.uint8)), draft.facts
            with cache.progress("Reading the text", documents.size, "B") as bar:
                for part in draft.steps(documents.parts):
                    for piece in part():
                        writer.add(np.frombuffer(piece.content, np.uint8), piece.is_last)
                        facts["has_plain_files"] |= piece.line is not None
                        bar.update(len(piece.content))
                    facts["notes"] = list(dict.fromkeys(facts["notes"] + documents.notes))
            return {"tenth": draft.length("tokens") * 9 // 10}

        return cls(documents, cache.cached(documents.name, documents.version, build), Bytes())

    @property
    def tokens(self) -> np.ndarray:
        return self.entry.arrays["tokens"]

    @property
    def ends(self) -> np.ndarray:
        """For each document, the index after its last token."""
        return self.entry.arrays["ends"]

    @property
    def tenth(self) -> int:
        return self.entry.facts["tenth"]

    def learn(self, tokenizer: Tokenizer, stop: int) -> bytes:
        """From the bytes before `stop`."""

        def texts() -> list[str]:
            most = tokenising.SAMPLE_BYTES
            starts = range(0, stop, max(_PIECE_BYTES, stop // (most // _PIECE_BYTES)))
            edges = [(self._edge(a), self._edge(min(a + _PIECE_BYTES, stop))) for a in starts]
            return [self._text(*x) for x in (edges if stop > most else [(0, self._edge(stop))])]

        return tokenising.learn(tokenizer, self.entry, stop, texts)

    def tokenised(self, tokenizer: Tokenizer, learnt: bytes) -> "Corpus":
        vocabulary, unknown = tokenizer.open(learnt), tokenising.unknown_token(tokenizer)
        dtype = tokenising.token_type(tokenizer, vocabulary)
        work = functools.partial(_encoded, dtype, not self.entry.facts["has_plain_files"])
        results = functools.partial(tokenising.results, work, tokenizer, learnt, len(self.tokens))

        def build(draft: cache.Draft) -> dict[str, Any]:
            writer, facts = _Writer(draft, dtype), draft.facts
            with cache.progress("Tokenising", None, " tokens") as bar:
                for job in draft.steps(self._jobs(), results):
                    for tokens, is_last, starts_tenth in job:
                        if starts_tenth:
                            facts["tenth"] = draft.length("tokens")
                        facts["unknown"]["tenth" in facts] += int((tokens == unknown).sum())
                        writer.add(tokens, is_last)
                        bar.update(len(tokens))
            return {"notes": self.entry.facts["notes"]}

        entry = tokenising.cached(tokenizer, learnt, self.entry, "text", build)
        return Corpus(self.documents, entry, vocabulary)

    def extent(self) -> ValueRange:
        return ValueRange("token", 0, self.entry.facts["highest"], self._first_beyond)

    def _first_beyond(self, limit: int) -> tuple[str, int] | None:
        def highest(content: bytes) -> int:
            return max(self.vocabulary.encode(content.decode(errors="surrogateescape")), default=0)

        for piece in itertools.chain.from_iterable(x() for x in self.documents.parts):
            lines = piece.content.splitlines(True) if highest(piece.content) >= limit else []
            for number, line in enumerate(lines, piece.line or 0):
                if highest(line) >= limit:
                    return f"{piece.where}:{number}" if piece.line else piece.where, highest(line)
        return None

    def _jobs(self) -> Iterator[list[_Span]]:
        job, size = [], 0
        for span in self._spans():
            job.append(span)
            if (size := size + len(span.text)) >= tokenising.JOB_BYTES:
                yield job
                job, size = [], 0
        yield job

    def _spans(self) -> Iterator[_Span]:
        """They end with a line if they can, or else with a word, and at the last tenth."""
        cut = self._edge(self.tenth)
        for first, end in itertools.pairwise(itertools.chain([0], map(int, self.ends))):
            start = first
            while start < end:
                stop = min(end, cut) if start < cut else end
                if stop - start > _PIECE_BYTES:
                    piece = self.tokens[start : start + _PIECE_BYTES].tobytes()
                    length = piece.rfind(b"\n") + 1 or max(0, piece.rfind(b" "))
                    stop = start + length if length else self._edge(start + _PIECE_BYTES)
                yield _Span(self._text(start, stop), start == first, stop == end, start == cut)
                start = stop

    def _edge(self, index: int) -> int:
        """The start of the character that this byte belongs to."""
        while 0 < index < len(self.tokens) and self.tokens[index] & 0xC0 == 0x80:
            index -= 1
        return int(index)

    def _text(self, start: int, stop: int) -> str:
        return self.tokens[start:stop].tobytes().decode()


def _encoded(dtype: np.dtype, is_records: bool, vocabulary: Vocabulary, job: list[_Span]) -> Any:
    (opening, closing), results = around_documents(vocabulary), []
    for text, is_first, is_last, starts_tenth in job:
        # A record's line break stands in for an end token.
        text = text.removesuffix("\n") if is_records and is_last and closing else text
        is_fresh = is_first or starts_tenth
        tokens = vocabulary.encode(text) if is_fresh else continuation_tokens(vocabulary, text)
        ids = np.array([*opening * is_first, *tokens, *closing * is_last], dtype)
        results.append((ids, is_last, starts_tenth))
    return results


class _Writer:
    def __init__(self, draft: cache.Draft, dtype: np.dtype) -> None:
        self._draft = draft
        draft("tokens", np.empty(0, dtype))
        draft("ends", np.empty(0, np.int64))
        # Unknown tokens are counted before the last tenth, and in it.
        start = {"highest": 0, "last_end": 0, "unknown": [0, 0], "has_plain_files": False}
        draft.facts.update(start | {"notes": []} | draft.facts)

    def add(self, tokens: np.ndarray, ends_document: bool) -> None:
        self._draft("tokens", tokens)
        facts, count = self._draft.facts, self._draft.length("tokens")
        facts["highest"] = max(facts["highest"], int(tokens.max(initial=0)))
        if ends_document and count > facts["last_end"]:
            self._draft("ends", np.array([count], np.int64))
            facts["last_end"] = count
