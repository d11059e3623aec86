"""A text file as people really save it, read as if it were clean."""

import codecs
import itertools
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field

from ginrail import charsets
from ginrail.data.formats import compression
from ginrail.data.formats.files import File
from ginrail.errors import UsageError

# Of a line or a record, in characters. Running text has no such limit.
MAX_RECORD = 2**26


@dataclass(frozen=True)
class TextReader:
    """`owner` is the configurable whose `encoding` this is. `notes` collects what was guessed."""

    owner: str
    encoding: str | None = None
    notes: list[str] = field(default_factory=list)

    def chunks(self, file: File, size: int = 2**20, at_any_break: bool = True) -> Iterator[str]:
        """The text in pieces, each of them `tidied`. Unless `at_any_break`, a lone CR stays as it
        is in a file whose lines end with LF."""
        held, keeps_cr = "", False if at_any_break else None
        for block in self._decoded(file):
            keeps_cr = "\n" in block.rstrip() if keeps_cr is None else keeps_cr
            for start in range(0, len(block), size):
                text = held + block[start : start + size]
                cut = _safe_cut(text)
                held = text[cut:]
                yield tidied(text[:cut], keeps_cr)
        yield tidied(held, bool(keeps_cr))

    def lines(self, file: File, at_any_break: bool = False) -> Iterator[tuple[int, str]]:
        """Each line's number, and the line without its break."""
        number, begun, length = 1, list[str](), 0
        for chunk in self.chunks(file, at_any_break=at_any_break):
            *ended, rest = chunk.split("\n")
            for line in ended:
                yield number, "".join([*begun, line])
                number, begun, length = number + 1, [], 0
            begun.append(rest)
            if (length := length + len(rest)) > MAX_RECORD:
                raise too_long(f"{file}:{number}")
        if length:
            yield number, "".join(begun)

    def _decoded(self, file: File) -> Iterator[str]:
        blocks = compression.blocks(file)
        first = next(blocks, b"")
        encoding = charsets.encoding_of(first, self.encoding)
        if self.encoding is None and encoding == "utf-8":
            encoding = charsets.code_page_of(first) or encoding
        try:
            "".encode(encoding)
        except LookupError:
            raise UsageError(
                f"{self.owner}.encoding is '{encoding}', which Python doesn't know. "
                "Use one such as 'latin-1', 'cp1251' or 'shift_jis'."
            ) from None
        if self.encoding is None and encoding not in ("utf-8", *charsets.MARKED):
            self._note(f"{file}:1: Its bytes", encoding)
        forgives = self.encoding is None and encoding in ("utf-8", "utf-8-sig")
        decoder = codecs.getincrementaldecoder(encoding)(
            "surrogateescape" if forgives else "strict"
        )
        line, has_strays = 1, False
        for block in itertools.chain([first], blocks, [b""]):
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeError as error:
                before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
                line += before.count(b"\n")
                raise UsageError(
                    f"{file}:{line}: This isn't {encoding}. Set {self.owner}.encoding to suit."
                ) from None
            if block is first and not self.encoding and encoding == "utf-8":
                self._require_text(file, text)
            if not text.isascii() and (stray := charsets.STRAY.search(text)):
                if not has_strays:
                    number = line + text.count("\n", 0, stray.start())
                    self._note(f"{file}:{number}: Bytes that aren't UTF-8", "Windows-1252")
                text, has_strays = charsets.without_strays(text), True
            line += text.count("\n")
            yield text

    def _require_text(self, file: File, start: str) -> None:
        if (index := start.find("\0", 0, 8192)) >= 0:
            line = start.count("\n", 0, index) + 1
            raw = ", or set Text.raw = True" if self.owner == "Text" else ""
            raise UsageError(f"{file}:{line}: This is binary, not text. Leave it out{raw}.")

    def _note(self, what: str, encoding: str) -> None:
        note = f"{what} were read as {encoding}. If that is wrong, set {self.owner}.encoding."
        if note not in self.notes:
            self.notes.append(note)


def tidied(text: str, keeps_cr: bool = False) -> str:
    """With plain line breaks, composed accents and no byte-order marks."""
    text = text.replace("\r\n", "\n")
    text = text if keeps_cr else text.replace("\r", "\n")
    return text if text.isascii() else unicodedata.normalize("NFC", text.replace("\ufeff", ""))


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
