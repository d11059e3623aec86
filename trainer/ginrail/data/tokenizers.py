"""Between text and token ids."""

import codecs
from collections.abc import Iterable, Iterator


class ByteTokenizer:
    """UTF-8 bytes as tokens."""

    def encode(self, text: str) -> list[int]:
        return list(text.encode(errors="surrogateescape"))

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text as it becomes known, since a character can span several tokens."""
        # 0xFF is never valid UTF-8, so a token outside the bytes shows as a replacement mark.
        return codecs.iterdecode((bytes([min(t, 0xFF)]) for t in tokens), "utf-8", "replace")
