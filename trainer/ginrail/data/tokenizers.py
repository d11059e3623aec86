"""Between text and token ids. In every vocabulary, 0 is padding and 1 ends a sentence."""

import codecs
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Protocol, runtime_checkable

from annotated_types import Ge

from ginrail.errors import UsageError

PADDING, END, UNKNOWN = 0, 1, 2

# SentencePiece passes over a longer line without a word.
_SENTENCE = re.compile(r".{1,1000}")

# The contents of the files that a run folder keeps for its data, by name.
Kept = Mapping[str, bytes]


class Vocabulary(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text as it becomes known, since a character can span several tokens."""


@runtime_checkable
class Tokenizer(Protocol):
    """How to learn a vocabulary, and to open one that was learnt."""

    file_name: ClassVar[str]

    def learn(self, texts: Sequence[str]) -> bytes: ...

    def open(self, learnt: bytes) -> Vocabulary: ...


def vocabulary_for(
    tokenizer: Tokenizer, kept: Kept, learn: Callable[[], bytes]
) -> tuple[Vocabulary, Kept]:
    """The run's own vocabulary, or else a new one; and the files to keep."""
    if not tokenizer.file_name:
        return tokenizer.open(b""), {}
    learnt = kept.get(tokenizer.file_name) or learn()
    try:
        return tokenizer.open(learnt), {tokenizer.file_name: learnt}
    except (ValueError, KeyError, RuntimeError):
        raise UsageError(f"The run's {tokenizer.file_name} is damaged. Restore it.") from None


@dataclass(frozen=True)
class Bytes:
    """UTF-8 bytes as 256 tokens. There is nothing to learn."""

    file_name: ClassVar[str] = ""

    def learn(self, texts: Sequence[str]) -> bytes:
        return b""

    def open(self, learnt: bytes) -> "Bytes":
        return self

    def encode(self, text: str) -> list[int]:
        return list(text.encode(errors="surrogateescape"))

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        # 0xFF is never valid UTF-8, so a token outside the bytes shows as a replacement mark.
        return codecs.iterdecode((bytes([min(t, 0xFF)]) for t in tokens), "utf-8", "replace")


@dataclass(frozen=True)
class Characters:
    """The commonest characters of the training text. All others share one token."""

    vocab_size: Annotated[int, Ge(4)] = 128
    file_name: ClassVar[str] = "characters.json"

    def learn(self, texts: Sequence[str]) -> bytes:
        common = Counter("".join(texts)).most_common(self.vocab_size - UNKNOWN - 1)
        characters = sorted(character for character, _ in common)
        return json.dumps({"format_version": 1, "characters": characters}).encode()

    def open(self, learnt: bytes) -> Vocabulary:
        return _Alphabet(json.loads(learnt)["characters"])


class _Alphabet:
    def __init__(self, characters: Sequence[str]) -> None:
        self._characters = dict(enumerate(characters, UNKNOWN + 1))
        self._ids = {character: token for token, character in self._characters.items()}

    def encode(self, text: str) -> list[int]:
        return [self._ids.get(character, UNKNOWN) for character in text]

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        return (self._characters.get(token, "\ufffd") for token in tokens)


@dataclass(frozen=True)
class SentencePiece:
    """Up to `vocab_size` pieces of words. It keeps line breaks, and with `lowercase` not case."""

    vocab_size: Annotated[int, Ge(8)] = 8000
    algorithm: Literal["bpe", "unigram", "word"] = "bpe"
    lowercase: bool = False
    file_name: ClassVar[str] = "sentencepiece.model"

    def learn(self, texts: Sequence[str]) -> bytes:
        import sentencepiece

        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=(part for text in texts for part in _SENTENCE.findall(text)),
                model_writer=model,
                vocab_size=self.vocab_size,
                model_type=self.algorithm,
                normalization_rule_name="nfkc_cf" if self.lowercase else "identity",
                remove_extra_whitespaces=False,
                user_defined_symbols=["\n"],
                character_coverage=1.0,
                hard_vocab_limit=False,
                pad_id=PADDING,
                eos_id=END,
                unk_id=UNKNOWN,
                bos_id=-1,
                num_threads=1,  # so that every host learns the same pieces
                minloglevel=2,
            )
        except RuntimeError as error:
            reason = str(error).rpartition("] ")[2].partition(". ")[0]
            raise UsageError(
                f"Can't learn pieces from this text: {reason}. Raise SentencePiece.vocab_size."
            ) from None
        return model.getvalue()

    def open(self, learnt: bytes) -> Vocabulary:
        return _Pieces(learnt)


class _Pieces:
    def __init__(self, learnt: bytes) -> None:
        import sentencepiece

        self._processor = sentencepiece.SentencePieceProcessor(model_proto=learnt)

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text.encode(errors="replace"))

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """A word's first piece comes with the space before it."""
        for token in tokens:
            is_piece = UNKNOWN < token < len(self._processor)
            yield (
                self._processor.id_to_piece(token).replace("\u2581", " ") if is_piece else "\ufffd"
            )
