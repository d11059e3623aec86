"""Subword tokens, learnt by SentencePiece."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from annotated_types import Ge

from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count
from ginrail.data.tokenizers.interface import (
    END,
    PADDING,
    SPACE_MARK,
    UNKNOWN,
    SpecialTokens,
    Vocabulary,
    without_first_space,
)

# SentencePiece passes over a longer text without a word.
_LINE = re.compile(r".{1,1000}")
# It puts a space before each, so with many lines in one, their starts are learnt as they are.
_PASSAGE = re.compile(r".{1,1000}(?:\Z|(?= ))|.{1,1000}", re.DOTALL)
# The smallest vocabulary that has room for all 256 bytes and some pieces.
_ROOM_FOR_BYTES = 300


@dataclass(frozen=True)
class SentencePiece:
    """A tokenizer of pieces of words. It keeps line breaks, tabs and runs of spaces, and spells
    any other character in bytes. Only whole words, or under 300 pieces, leave some text unknown.

    Args:
        vocab_size: the most pieces to learn.
        algorithm: `'bpe'`, `'unigram'`, or `'word'` for whole words.
        lowercase: whether to fold case, with Unicode's NFKC normalisation.
        legacy: learns no bytes, tabs or runs of spaces, and puts no end token after a document.
    """

    vocab_size: Annotated[Count, Ge(8)] = 8000
    algorithm: Literal["bpe", "unigram", "word"] = "bpe"
    lowercase: bool = False
    legacy: bool = False
    file_name: ClassVar[str] = "sentencepiece.model"

    def learn(self, texts: Sequence[str]) -> bytes:
        import sentencepiece

        model, parts = io.BytesIO(), _LINE
        options: dict[str, Any] = {"user_defined_symbols": ["\n"]}
        if self.algorithm != "word" and not self.legacy:
            parts, options["allow_whitespace_only_pieces"] = _PASSAGE, True
            if any("\t" in text for text in texts):
                options["user_defined_symbols"].append("\t")
            if self.vocab_size >= _ROOM_FOR_BYTES:
                options["byte_fallback"] = True
                texts = _with_commonest(texts, (self.vocab_size - 256) * 2 // 3)
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=(part for text in texts for part in parts.findall(text)),
                model_writer=model,
                vocab_size=self.vocab_size,
                model_type=self.algorithm,
                normalization_rule_name="nfkc_cf" if self.lowercase else "identity",
                remove_extra_whitespaces=False,
                character_coverage=1.0,
                hard_vocab_limit=False,
                pad_id=PADDING,
                eos_id=END,
                unk_id=UNKNOWN,
                bos_id=-1,
                num_threads=1,  # so that every host learns the same pieces
                minloglevel=2,
                **options,
            )
        except RuntimeError as error:
            reason = str(error).rpartition("] ")[2].partition(". ")[0]
            raise UsageError(
                f"Can't learn pieces from this text: {reason}. Raise SentencePiece.vocab_size."
            ) from None
        return model.getvalue()

    def open(self, learnt: bytes) -> Vocabulary:
        return (_Words if self.algorithm == "word" else _Pieces)(learnt, not self.legacy)


def _with_commonest(texts: Sequence[str], count: int) -> Sequence[str]:
    """Each character that is learnt from takes a piece, so the rare ones are left to bytes."""
    rare = Counter("".join(texts)).most_common()[count:]
    breaks = {ord(character): "\n" for character, _ in rare if character not in " \t"}
    return [text.translate(breaks) for text in texts] if breaks else texts


class _Pieces:
    def __init__(self, learnt: bytes, ends_documents: bool) -> None:
        import sentencepiece

        self._processor = sentencepiece.SentencePieceProcessor(model_proto=learnt)
        if ends_documents:
            self.special_token_ids = SpecialTokens(PADDING, None, (END,))

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text.encode(errors="replace"))

    def encode_continuation(self, text: str) -> list[int]:
        return without_first_space(self, text)

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """A word's first piece comes with the space before it."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return (decoder.decode(self._bytes_of(int(token))) for token in tokens)

    def _bytes_of(self, token: int) -> bytes:
        if not UNKNOWN < token < len(self._processor):
            return "\ufffd".encode()
        piece = self._processor.id_to_piece(token)
        if self._processor.is_byte(token):  # Such as <0x0D>.
            return bytes.fromhex(piece[3:5])
        return piece.replace(SPACE_MARK, " ").encode()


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
