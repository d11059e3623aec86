"""What a tokenizer offers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, NoReturn, Protocol, runtime_checkable

from ginrail.base.errors import UsageError

# In every vocabulary but a pretrained one.
PADDING, END, UNKNOWN = 0, 1, 2
# Those three as text, for chat templates and exports: characters that prose doesn't have.
PADDING_TEXT, END_TEXT, UNKNOWN_TEXT = "\x00", "\x01", "\x02"
# How SentencePiece writes a space.
SPACE_MARK = "\u2581"

# The contents of the files that a run folder keeps for its data, by name.
Artifacts = Mapping[str, bytes]


class SpecialTokens(NamedTuple):
    padding: int
    # What the tokenizer puts before a text, if anything.
    start: int | None
    # All that end a text or a turn. The first ends a document.
    ends: tuple[int, ...]


class Vocabulary(Protocol):
    """A tokenizer once it is trained."""

    def encode(self, text: str) -> list[int]:
        """The text's token ids."""

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text as it becomes known, since a character can span several tokens."""


@runtime_checkable
class Tokenizer(Protocol):
    """How to learn a vocabulary, and to open one that was learnt."""

    # Its file in the run's tokenizer/ folder. Empty, if there is nothing to learn.
    file_name: ClassVar[str]

    def learn(self, texts: Sequence[str]) -> bytes:
        """The contents of that file. Every host must learn the same."""

    def open(self, learnt: bytes) -> Vocabulary:
        """The vocabulary that `learn` described."""


def special_tokens_of(vocabulary: Vocabulary) -> SpecialTokens:
    return getattr(vocabulary, "special_token_ids", SpecialTokens(PADDING, None, (END,)))


def around_documents(vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
    """What comes before and after each. Only a vocabulary with its own special tokens has any."""
    if (ids := getattr(vocabulary, "special_token_ids", None)) is None:
        return [], []
    return [] if ids.start is None else [ids.start], [ids.ends[0]]


def prompt_tokens(vocabulary: Vocabulary, text: str) -> list[int]:
    """With the special tokens that a pretrained tokenizer puts around a text."""
    return getattr(vocabulary, "encode_prompt", vocabulary.encode)(text)


def continuation_tokens(vocabulary: Vocabulary, text: str) -> list[int]:
    """For a text's later part, which gets no space put before it as its first word may."""
    return getattr(vocabulary, "encode_continuation", vocabulary.encode)(text)


def without_first_space(vocabulary: Vocabulary, text: str) -> list[int]:
    """A line break before the text takes that space, and both are dropped."""
    before, tokens = vocabulary.encode("\n"), vocabulary.encode("\n" + text)
    return tokens[len(before) :] if tokens[: len(before)] == before else vocabulary.encode(text)


def vocabulary_for(
    tokenizer: Tokenizer, artifacts: Artifacts, learn: Callable[[], bytes]
) -> tuple[Vocabulary, Artifacts]:
    """The run's own vocabulary, or else a new one; and the files to keep."""
    if not tokenizer.file_name:
        return tokenizer.open(b""), {}
    file = artifacts.get(tokenizer.file_name) or learn()
    try:
        return tokenizer.open(file), {tokenizer.file_name: file}
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, RuntimeError):
        raise UsageError(f"The run's {tokenizer.file_name} is damaged. Restore it.") from None


def vocabulary_of(tokenizer: Tokenizer | None, artifacts: Artifacts, run: object) -> Vocabulary:
    """The one that a run has learnt already."""

    def missing() -> NoReturn:
        raise UsageError(f"{run} has no trained tokenizer. Train there first.")

    return vocabulary_for(tokenizer or missing(), artifacts, missing)[0]
