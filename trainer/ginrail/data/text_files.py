"""A text file as people really save it, read as if it were clean."""

import codecs
import itertools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field

from etils import epath

from ginrail.data import files
from ginrail.errors import UsageError

# Of a line or a record, in characters. Running text has no such limit.
MAX_RECORD = 2**26

# UTF-32's first, since one begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_STRAY = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class TextReader:
    """`owner` is the configurable whose `encoding` this is. `notes` collects what was guessed."""

    owner: str
    encoding: str | None = None
    notes: list[str] = field(default_factory=list)

    def chunks(self, file: epath.Path, size: int = 2**20) -> Iterator[str]:
        """The text in pieces, each of them `tidied`."""
        held = ""
        for text in self._decoded(file, size):
            text = held + text
            cut = _safe_cut(text)
            held = text[cut:]
            yield tidied(text[:cut])
        yield tidied(held)

    def lines(self, file: epath.Path) -> Iterator[tuple[int, str]]:
        """Each line's number, and the line without its break."""
        number, begun, length = 1, list[str](), 0
        for chunk in self.chunks(file):
            *ended, rest = chunk.split("\n")
            for line in ended:
                yield number, "".join([*begun, line])
                number, begun, length = number + 1, [], 0
            begun.append(rest)
            if (length := length + len(rest)) > MAX_RECORD:
                raise too_long(f"{file}:{number}")
        if length:
            yield number, "".join(begun)

    def _decoded(self, file: epath.Path, size: int) -> Iterator[str]:
        blocks = files.blocks(file, size)
        first = next(blocks, b"")
        encoding = self._encoding_of(file, first)
        try:
            "".encode(encoding)
        except LookupError:
            raise UsageError(
                f"{self.owner}.encoding is '{encoding}', which Python doesn't know. "
                "Use one such as 'latin-1', 'cp1251' or 'shift_jis'."
            ) from None
        forgives = self.encoding is None and encoding == "utf-8"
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
            if not text.isascii() and (stray := _STRAY.search(text)):
                if not has_strays:
                    number = line + text.count("\n", 0, stray.start())
                    self._note(f"{file}:{number}: Bytes that aren't UTF-8", "Windows-1252")
                text, has_strays = _STRAY.sub(_as_windows, text), True
            line += text.count("\n")
            yield text

    def _encoding_of(self, file: epath.Path, start: bytes) -> str:
        if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
            return marked
        if self.encoding or b"\0" not in start[:8192]:
            return self.encoding or "utf-8"
        # Without a mark, UTF-16 shows in the zero that is one half of each Latin letter.
        even, odd = start[:8192:2].count(0), start[1:8192:2].count(0)
        if max(even, odd) > len(start[:8192]) / 20 and min(even, odd) < max(even, odd) / 10:
            encoding = "utf-16-le" if odd > even else "utf-16-be"
            self._note(f"{file}:1: Its bytes", encoding)
            return encoding
        line = start.count(b"\n", 0, start.index(0)) + 1
        remedy = "Leave it out, or set Text.raw = True" if self.owner == "Text" else "Leave it out"
        raise UsageError(f"{file}:{line}: This is binary, not text. {remedy}.")

    def _note(self, what: str, encoding: str) -> None:
        note = f"{what} were read as {encoding}. If that is wrong, set {self.owner}.encoding."
        if note not in self.notes:
            self.notes.append(note)


def tidied(text: str) -> str:
    """With plain line breaks, composed accents and no byte-order marks."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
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


def _as_windows(stray: re.Match[str]) -> str:
    return bytes([ord(stray[0]) & 0xFF]).decode("cp1252", "replace")
