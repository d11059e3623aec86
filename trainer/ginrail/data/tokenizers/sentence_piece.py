"""Subword tokens, learnt by SentencePiece."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from annotated_types import Ge

from ginrail.data.tokenizers.interface import END, PADDING, UNKNOWN, Vocabulary, without_first_space
from ginrail.errors import UsageError

# SentencePiece passes over a longer line without a word.
_SENTENCE = re.compile(r".{1,1000}")


@dataclass(frozen=True)
class SentencePiece:
    """A tokenizer of pieces of words. It keeps line breaks.

    Args:
        vocab_size: the most pieces to learn.
        algorithm: `'bpe'`, `'unigram'`, or `'word'` for whole words.
        lowercase: whether to fold case, with Unicode's NFKC normalisation.
    """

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
        return _Words(learnt) if self.algorithm == "word" else _Pieces(learnt)


class _Pieces:
    def __init__(self, learnt: bytes) -> None:
        import sentencepiece

        self._processor = sentencepiece.SentencePieceProcessor(model_proto=learnt)

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text.encode(errors="replace"))

    def encode_continuation(self, text: str) -> list[int]:
        return without_first_space(self, text)

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """A word's first piece comes with the space before it."""
        for token in tokens:
            is_piece = UNKNOWN < token < len(self._processor)
            yield (
                self._processor.id_to_piece(token).replace("\u2581", " ") if is_piece else "\ufffd"
            )


class _Words(_Pieces):
    """SentencePiece ends a word only at a space, so each line goes to it alone."""

    def encode(self, text: str) -> list[int]:
        first, *others = map(super().encode, text.split("\n"))
        line_break = self._processor.piece_to_id("\n")
        return [*first, *(token for line in others for token in (line_break, *line))]

    def encode_continuation(self, text: str) -> list[int]:
        return self.encode(text.removeprefix(" "))

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        previous = ""
        for word in super().decode(tokens):
            yield word.removeprefix(" ") if previous == "\n" else word
            previous = word
