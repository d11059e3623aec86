"""A text file as people really save it, read as if it were clean."""

import codecs
import itertools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ginrail.base import charsets
from ginrail.base.errors import UsageError
from ginrail.data.formats import compression
from ginrail.data.formats.files import File
from ginrail.data.tokenizers import PretrainedTokenizer

# Of a line or a record, in characters. Running text has no such limit.
MAX_RECORD = 2**26
# Files that were joined have a byte-order mark where each began.
MARK = "\ufeff"

_LF, _ANY_BREAK = re.compile(r"(\r?\n)"), re.compile(r"(\r\n?|\n)")


@dataclass(frozen=True)
class TextReader:
    # The configurable whose bindings the messages name, such as 'Text'.
    owner: str
    encoding: str | None = None
    # If not, accents and the line breaks inside a record stay as they are written.
    normalizes: bool = True
    # Collects what was guessed, for the user to see.
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, data: Any) -> "TextReader":
        """For a data set with the fields `encoding`, `normalize` and `tokenizer`. A pretrained
        tokenizer has its own normalisation, and its model knows the tokens that come of that."""
        usual = not isinstance(data.tokenizer, PretrainedTokenizer)
        normalizes = usual if data.normalize is None else data.normalize
        return cls(type(data).__name__, data.encoding, normalizes)

    @property
    def key(self) -> tuple[Any, ...]:
        """For the cache: all that decides which text a file gives."""
        return self.owner, self.encoding, self.normalizes

    def tidied(self, text: str) -> str:
        """A record's text, as the tokenizer is to get it."""
        return tidied(text) if self.normalizes else text

    def chunks(self, file: File, size: int = 2**20) -> Iterator[str]:
        """The text in pieces, with LF for each of the file's line breaks."""
        return map(_with_lf, self._pieces(file, size))

    def lines(self, file: File, at_any_break: bool = False) -> Iterator[tuple[int, str]]:
        """Each line's number, and the line without its break."""
        return ((number, line) for number, line, _ in self.ended_lines(file, at_any_break))

    def filled_lines(self, file: File, at_any_break: bool = False) -> Iterator[tuple[int, str]]:
        """Those that aren't blank."""
        return ((number, line) for number, line in self.lines(file, at_any_break) if line.strip())

    def ended_lines(self, file: File, at_any_break: bool) -> Iterator[tuple[int, str, str]]:
        """With the break too, as it is written. Unless `at_any_break`, a lone CR is no break in a
        file whose lines end with LF."""
        number, begun, length, breaks = 1, list[str](), 0, None
        for piece in self._pieces(file, 2**20):
            if breaks is None:
                breaks = _LF if "\n" in piece.rstrip() and not at_any_break else _ANY_BREAK
            # Splitting at one character is ten times as quick.
            if "\r" in piece:
                parts = breaks.split(piece)
                ended, ends, rest = parts[:-1:2], parts[1::2], parts[-1]
            else:
                *ended, rest = piece.split("\n")
                ends = ["\n"] * len(ended)
            for line, end in zip(ended, ends, strict=True):
                yield number, "".join([*begun, line]).lstrip(MARK), end
                number, begun, length = number + 1, [], 0
            begun.append(rest)
            if (length := length + len(rest)) > MAX_RECORD:
                raise too_long(f"{file}:{number}")
        if length:
            yield number, "".join(begun).lstrip(MARK), ""

    def _pieces(self, file: File, size: int) -> Iterator[str]:
        clean, held = _composed if self.normalizes else str, ""
        for block in self._decoded(file):
            for start in range(0, len(block), size):
                text = held + block[start : start + size]
                cut = _safe_cut(text)
                held = text[cut:]
                yield clean(text[:cut])
        yield clean(held)

    def _decoded(self, file: File) -> Iterator[str]:
        line, encoding, decoder, is_settled = 1, "", None, False
        for block in itertools.chain(compression.blocks(file), [b""]):
            # ASCII reads alike in UTF-8 and in a code page, so a later block may have to tell.
            if decoder is None or not (is_settled or block.isascii()):
                encoding = charsets.encoding_of(block, self.encoding)
                is_settled = encoding != "utf-8" or not block.isascii()
                if decoder is None:
                    self._require_text(file, block, encoding)
                decoder = self._decoder(file, encoding)
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeError as error:
                before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
                line += before.decode(encoding, "replace").count("\n")
                raise UsageError(
                    f"{file}:{line}: This isn't {encoding}. "
                    f"Correct this line, or set {self.owner}.encoding to the file's."
                ) from None
            line += text.count("\n")
            yield text

    def _decoder(self, file: File, encoding: str) -> codecs.IncrementalDecoder:
        try:
            "".encode(encoding)
        except LookupError:
            raise UsageError(
                f"{self.owner}.encoding is '{encoding}', which Python doesn't know. "
                "Use one such as 'latin-1', 'cp1251' or 'shift_jis'."
            ) from None
        note = f"{file} is read as {encoding}. If that is wrong, set {self.owner}.encoding."
        if not (self.encoding or encoding.startswith("utf") or note in self.notes[-4:]):
            self.notes.append(note)
        return codecs.getincrementaldecoder(encoding)()

    def _require_text(self, file: File, start: bytes, encoding: str) -> None:
        is_wide = self.encoding or encoding.startswith(("utf-16", "utf-32"))
        if not is_wide and (index := start.find(b"\0", 0, 8192)) >= 0:
            line = start.count(b"\n", 0, index) + 1
            raw = ", or set Text.raw = True" if self.owner == "Text" else ""
            raise UsageError(
                f"{file}:{line}: This is binary, not text: it has a NUL byte. Leave it out{raw}."
            )


def tidied(text: str) -> str:
    """With plain line breaks, composed accents and no byte-order marks."""
    return _composed(_with_lf(text))


def _with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _composed(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFC", text.replace(MARK, ""))


def too_long(where: str) -> UsageError:
    return UsageError(
        f"{where}: This record has over {MAX_RECORD:,} characters, which is the limit. "
        "Check its quotes and line breaks, or split it."
    )


def _safe_cut(text: str) -> int:
    """The last place where neither CRLF nor a letter and its accent would be torn apart."""
    for index in range(len(text) - 1, max(0, len(text) - 1000), -1):
        char = text[index]
        joins = unicodedata.category(char)[0] == "M" or "\u1160" <= char <= "\u11ff"
        if not joins and text[index - 1 : index + 1] != "\r\n":
            return index
    return max(0, len(text) - 1000)
