"""A token for each byte."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar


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
