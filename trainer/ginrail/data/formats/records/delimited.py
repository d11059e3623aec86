"""Rows of fields, as in CSV and TSV files, with a header or without."""

import csv
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ginrail.base.errors import UsageError
from ginrail.data.formats import files, text_files
from ginrail.data.formats.files import File
from ginrail.data.formats.text_files import TextReader, too_long

# A title or notes may stand above the header.
_HEADER_LINES = 20
# No more lines are tried as the header after so many characters.
_HEADER_SEARCH = 2**20

# A row's line, and its fields.
Fields = tuple[int, list[str]]


class Header(NamedTuple):
    """A table with no header has one on line 0, whose names are numbers from 1."""

    line: int
    delimiter: str
    names: list[str]

    def count_of(self, wanted: Collection[str]) -> int:
        return len(set(map(plain, wanted)) & set(map(plain, self.names)))


def header_of(file: File, wanted: Collection[str], reader: TextReader) -> Header | None:
    top, size = [], 0
    for number, line in reader.filled_lines(file, at_any_break=True):
        top.append((number, line))
        if len(top) == _HEADER_LINES or (size := size + len(line)) > _HEADER_SEARCH:
            break
    if not top:
        return None
    has_tabs = files.ending(file) == "tsv" or all("\t" in line for _, line in top)
    delimiters = "\t,;|" if has_tabs else ",;\t|"
    headers = [
        Header(number, delimiter, next(_csv([line], delimiter, strict=False)))
        for number, line in top
        for delimiter in delimiters
    ]

    def regularity(header: Header) -> int:
        alike = [x for x in headers if x.delimiter == header.delimiter and len(x.names) > 1]
        return sum(len(x.names) == len(header.names) for x in alike)

    first = max(headers[: len(delimiters)], key=regularity)
    first = first._replace(names=top[0][1].split("\t")) if first.delimiter == "\t" else first
    return _numbered(first, wanted) or _best(headers, wanted)


def header_among(cells: Sequence[Fields], wanted: Collection[str]) -> Header:
    """Of rows that are already split, as a spreadsheet's are."""
    headers = [Header(line, "", names) for line, names in cells[:_HEADER_LINES]]
    return _numbered(headers[0], wanted) or _best(headers, wanted)


def _numbered(first: Header, wanted: Collection[str]) -> Header | None:
    """If all columns are given by number, there is no header. But numbers can be names too, as
    pandas writes them."""
    count = len(first.names)
    if not all(name.isdecimal() and int(name) <= count for name in wanted):
        return None
    names = [name for name in first.names if name]
    is_from_zero = names == [str(number) for number in range(len(names))]
    if "".join(names).isdecimal() and (is_from_zero or set(wanted) <= set(names)):
        return None
    return Header(0, first.delimiter, [str(number + 1) for number in range(count)])


def _best(headers: Sequence[Header], wanted: Collection[str]) -> Header:
    """The first that has the most of the columns; failing that, the first with several fields."""

    def fit(header: Header) -> tuple[int, bool]:
        found = header.count_of(wanted)
        return found, not found and sum(map(bool, header.names)) > 1

    return max(headers, key=fit)


def rows(
    name: str, header: Header, needed: int, body: Iterable[Fields]
) -> Iterator[tuple[str, list[str]]]:
    """Each has at least `needed` fields. Blank rows and repeated headers are left out."""
    for line, fields in body:
        if not "".join(fields).strip() or (header.line and fields == header.names):
            continue
        if len(fields) < needed or "".join(fields[len(header.names) :]).strip():
            raise UsageError(
                f"{name}:{line}: This row has {len(fields)} field(s) and the "
                f"{'header' if header.line else 'first'} {len(header.names)}. "
                f"Put quotes around a text with {header.delimiter!r} in it."
            )
        yield f"{name}:{line}", fields


def plain(name: str) -> str:
    """A column's name, as names are compared."""
    return re.sub(r"[\s_]+", " ", text_files.tidied(name)).strip().casefold()


def below(file: File, header: Header, reader: TextReader) -> Iterator[Fields]:
    """The rows after the header."""

    def body(at_any_break: bool) -> Iterator[tuple[int, str, str]]:
        return itertools.islice(reader.ended_lines(file, at_any_break), header.line, None)

    if header.delimiter == "\t" and (split := _tab_splitter(body(False), len(header.names))):
        yield from ((number, split(line)) for number, line, _ in body(False))
        return
    parser = _csv((line + end for _, line, end in body(True)), header.delimiter, strict=True)
    start = header.line + 1
    try:
        for fields in parser:
            yield start, fields
            start = header.line + parser.line_num + 1
    except csv.Error:
        row = itertools.islice(body(True), start - header.line - 1, parser.line_num)
        if sum(len(line + end) for _, line, end in row) > text_files.MAX_RECORD:
            raise too_long(f"{file}:{start}") from None
        raise UsageError(
            f'{file}:{start}: A quote in this row is out of place. Close it, and write "" for one '
            "inside a quoted text."
        ) from None


def _tab_splitter(
    lines: Iterable[tuple[int, str, str]], columns: int
) -> Callable[[str], list[str]] | None:
    """What splits a line into fields, if each line is a whole row. Many TSV files quote nothing,
    so that a quote in one is just a character."""
    if columns < 2:
        return None
    has_plain_quotes = False
    for _, line, _ in lines:
        if line.strip() and line.count("\t") != columns - 1:
            return None
        if '"' in line and not has_plain_quotes:
            has_plain_quotes = any('"' in x and _unquoted(x) == x for x in line.split("\t"))
    if has_plain_quotes:
        return lambda line: line.split("\t")
    return lambda line: list(map(_unquoted, line.split("\t")))


def _csv(lines: Iterable[str], delimiter: str, strict: bool) -> Any:
    csv.field_size_limit(text_files.MAX_RECORD)
    return csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=True)


def _unquoted(field: str) -> str:
    inner = field[1:-1]
    is_quoted = (
        len(field) > 1 and field[0] == field[-1] == '"' and '"' not in inner.replace('""', "")
    )
    return inner.replace('""', '"') if is_quoted else field
