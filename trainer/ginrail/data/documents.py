"""Documents as clean UTF-8: a plain file is one, and so is each record of a table or of TFDS."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from etils import epath

from ginrail.data import cache, files, tables, tfds
from ginrail.data.text_files import TextReader, tidied


class Piece(NamedTuple):
    """A part of a document. A record has no `line`, since `where` says all."""

    where: str
    line: int | None
    content: bytes
    is_last: bool


@dataclass(frozen=True)
class Documents:
    # What they are, and which state of that, for the cache.
    name: Any
    version: Any
    size: int | None
    pieces: Callable[[], Iterator[Piece]]
    notes: list[str]


def in_files(
    path: str, found: Sequence[epath.Path], column: str, encoding: str | None, raw: bool
) -> Documents:
    reader, columns = TextReader("Text", encoding), {"Text.text_column": column}

    def pieces() -> Iterator[Piece]:
        for file in found:
            ending = files.ending(file)
            if raw:
                yield from _numbered(file, files.blocks(file))
            elif ending in tables.JSON_LINES or (
                ending in tables.ENDINGS and tables.has_columns(file, columns, reader)
            ):
                yield from _of_records(tables.rows(file, columns, reader))
            else:
                yield from _numbered(file, _with_one_last_break(reader.chunks(file)))

    stamps = list(cache.stamps(found))
    is_plain = all(file.name.lower().endswith(f".{files.ending(file)}") for file in found)
    size = sum(stamp[1] for stamp in stamps) if is_plain else None
    return Documents((path, column, encoding, raw), stamps, size, pieces, reader.notes)


def in_tfds(dataset: tfds.Dataset, split: Any, column: str) -> Documents:
    def pieces() -> Iterator[Piece]:
        return _of_records(dataset.rows(split, {"Text.text_column": column}))

    return Documents((dataset.folder, str(split), column), dataset.stamp, None, pieces, [])


def _of_records(rows: Iterator[tables.Row]) -> Iterator[Piece]:
    for where, (text,) in rows:
        if text.strip():
            yield Piece(where, None, tidied(text).rstrip("\n").encode() + b"\n", is_last=True)


def _numbered(file: epath.Path, contents: Iterator[bytes]) -> Iterator[Piece]:
    line = 1
    for content in contents:
        yield Piece(str(file), line, content, is_last=False)
        line += content.count(b"\n")
    yield Piece(str(file), line, b"", is_last=True)


def _with_one_last_break(chunks: Iterator[str]) -> Iterator[bytes]:
    breaks, is_empty = 0, True
    for chunk in chunks:
        if body := chunk.rstrip("\n"):
            yield b"\n" * breaks + body.encode()
            breaks, is_empty = 0, False
        breaks += len(chunk) - len(body)
    if not is_empty:
        yield b"\n"
