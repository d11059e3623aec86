"""Documents as one row of tokens in the cache, in two stages: bytes, then a vocabulary's tokens."""

import hashlib
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ginrail.data import cache
from ginrail.data.documents import Documents
from ginrail.data.sources import Extent
from ginrail.data.tokenizers import Bytes, Tokenizer, Vocabulary
from ginrail.paths import as_path

# A vocabulary is learnt from so many bytes at most, spread evenly over the training text.
SAMPLE_BYTES = 2**24
_PIECE_BYTES = 2**16


@dataclass(frozen=True)
class Corpus:
    """The last tenth of the text starts at the token `tenth`."""

    documents: Documents
    entry: cache.Entry
    vocabulary: Vocabulary

    @classmethod
    def of(cls, documents: Documents) -> "Corpus":
        def build(append: cache.Append) -> dict[str, Any]:
            writer = _Writer(append, np.dtype(np.uint8))
            with cache.progress("Reading the text", documents.size, "B") as bar:
                for piece in documents.pieces():
                    writer.add(np.frombuffer(piece.content, np.uint8), piece.is_last)
                    bar.update(len(piece.content))
            return writer.facts(tenth=writer.count * 9 // 10, notes=documents.notes)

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

        def build(append: cache.Append) -> dict[str, Any]:
            starts = range(0, stop, max(_PIECE_BYTES, stop // (SAMPLE_BYTES // _PIECE_BYTES)))
            edges = [(self._edge(a), self._edge(min(a + _PIECE_BYTES, stop))) for a in starts]
            edges = edges if stop > SAMPLE_BYTES else [(0, self._edge(stop))]
            learnt = tokenizer.learn([self._text(*edge) for edge in edges])
            append("learnt", np.frombuffer(learnt, np.uint8))
            return {}

        entry = cache.cached((tokenizer, stop), _code_of(tokenizer), build, within=self.entry)
        return entry.arrays["learnt"].tobytes()

    def tokenised(self, tokenizer: Tokenizer, learnt: bytes) -> "Corpus":
        vocabulary = tokenizer.open(learnt)

        def build(append: cache.Append) -> dict[str, Any]:
            dtype = np.min_scalar_type(getattr(tokenizer, "vocab_size", 2**31) - 1)
            writer, tenth, cut = _Writer(append, dtype), 0, self._edge(self.tenth)
            with cache.progress("Tokenising", len(self.tokens), "B") as bar:
                for start, stop, is_last in self._spans(cut):
                    tokens = vocabulary.encode(self._text(start, stop))
                    writer.add(np.array(tokens, dtype), is_last)
                    tenth = writer.count if stop == cut else tenth
                    bar.update(stop - start)
            return writer.facts(tenth=tenth, notes=self.entry.facts["notes"])

        name = tokenizer, hashlib.sha256(learnt).hexdigest()
        entry = cache.cached(name, _code_of(tokenizer), build, within=self.entry)
        return Corpus(self.documents, entry, vocabulary)

    def extent(self) -> Extent:
        return Extent("token", 0, self.entry.facts["highest"], self._first_beyond)

    def _first_beyond(self, limit: int) -> tuple[str, int] | None:
        def highest(content: bytes) -> int:
            return max(self.vocabulary.encode(content.decode(errors="surrogateescape")), default=0)

        for piece in self.documents.pieces():
            lines = piece.content.splitlines(True) if highest(piece.content) >= limit else []
            for number, line in enumerate(lines, piece.line or 0):
                if highest(line) >= limit:
                    return f"{piece.where}:{number}" if piece.line else piece.where, highest(line)
        return None

    def _spans(self, cut: int) -> Iterator[tuple[int, int, bool]]:
        """Short runs of bytes within a document, that end with a line if they can, and at `cut`."""
        for start, end in itertools.pairwise(itertools.chain([0], map(int, self.ends))):
            while start < end:
                stop = min(end, cut) if start < cut else end
                if stop - start > _PIECE_BYTES:
                    line = self.tokens[start : start + _PIECE_BYTES].tobytes().rfind(b"\n") + 1
                    stop = start + line if line else self._edge(start + _PIECE_BYTES)
                yield start, stop, stop == end
                start = stop

    def _edge(self, index: int) -> int:
        """The start of the character that this byte belongs to."""
        while 0 < index < len(self.tokens) and self.tokens[index] & 0xC0 == 0x80:
            index -= 1
        return int(index)

    def _text(self, start: int, stop: int) -> str:
        return self.tokens[start:stop].tobytes().decode()


class _Writer:
    def __init__(self, append: cache.Append, dtype: np.dtype) -> None:
        self._append, self._highest, self._last_end, self.count = append, 0, 0, 0
        append("tokens", np.empty(0, dtype))
        append("ends", np.empty(0, np.int64))

    def add(self, tokens: np.ndarray, ends_document: bool) -> None:
        self._append("tokens", tokens)
        self.count += len(tokens)
        self._highest = int(tokens.max(initial=self._highest))
        if ends_document and self.count > self._last_end:
            self._append("ends", np.array([self.count], np.int64))
            self._last_end = self.count

    def facts(self, **others: Any) -> dict[str, Any]:
        return {"highest": self._highest, **others}


def _code_of(tokenizer: Tokenizer) -> list[Any]:
    """So that an edit to a tokenizer renews what it made."""
    file = getattr(inspect.getmodule(type(tokenizer)), "__file__", None)
    return list(cache.stamps([as_path(file)] if file else []))
