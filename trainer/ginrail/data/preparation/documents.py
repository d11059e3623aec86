"""Documents as clean UTF-8: a plain file is one, and so is each record of a table or of TFDS."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ginrail.data.formats import cache, compression, files, layout, tfds
from ginrail.data.formats.files import File
from ginrail.data.formats.records import tables
from ginrail.data.formats.records.tables import Column
from ginrail.data.formats.text_files import TextReader, tidied

# Files that can be nothing but records.
ONLY_RECORDS = (*tables.JSON_LINES, *layout.COLUMNAR)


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
    # One for each file.
    parts: Sequence[Callable[[], Iterator[Piece]]]
    notes: list[str]


def in_files(
    path: str, found: Sequence[File], column: Column, encoding: str | None, raw: bool
) -> Documents:
    reader, columns = TextReader("Text", encoding), {"Text.text_column": column}

    def pieces(file: File) -> Iterator[Piece]:
        if raw:
            return _numbered(file, compression.blocks(file))
        is_table = column != "text" or files.ending(file) in ONLY_RECORDS
        if not is_table and files.ending(file) in tables.ENDINGS:
            problem = tables.mismatch(file, columns, reader)
            is_table = problem is None
            if problem and len(reader.notes) < 10:
                reader.notes.append(
                    f"{file.name} is read as plain text, with its syntax. {problem}"
                )
        if is_table:
            return _of_records(tables.rows(file, columns, reader))
        return _numbered(file, _with_one_last_break(reader.chunks(file)))

    stamps = list(cache.stamps(found))
    size = None if any(map(compression.is_compressed, found)) else sum(x[1] for x in stamps)
    parts = [functools.partial(pieces, file) for file in found]
    return Documents((path, column, encoding, raw), stamps, size, parts, reader.notes)


def in_tfds(dataset: tfds.Dataset, split: Any, column: Column) -> Documents:
    def pieces() -> Iterator[Piece]:
        return _of_records(dataset.rows(split, {"Text.text_column": column}))

    return Documents((dataset.folder, str(split), column), dataset.stamp, None, [pieces], [])


def _of_records(rows: Iterator[tables.Row]) -> Iterator[Piece]:
    for where, (text,) in rows:
        if text.strip():
            yield Piece(where, None, tidied(text).rstrip("\n").encode() + b"\n", is_last=True)


def _numbered(file: File, contents: Iterator[bytes]) -> Iterator[Piece]:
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
