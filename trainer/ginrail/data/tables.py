"""Named columns from CSV, TSV and JSON Lines."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from ginrail.data import files
from ginrail.data.text_files import MAX_RECORD, TextReader, tidied, too_long
from ginrail.errors import UsageError, did_you_mean, first_line

# For each binding, such as 'Text.text_column', the column that it names.
Columns = Mapping[str, str]

JSON_LINES = ("jsonl", "ndjson")
ENDINGS = ("csv", "tsv", "json", *JSON_LINES)

# A title or notes may stand above the header.
_HEADER_LINES = 20


class Row(NamedTuple):
    where: str
    values: tuple[str, ...]


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def rows(file: epath.Path, columns: Columns, reader: TextReader) -> Iterator[Row]:
    """Blank rows are left out. Column names match in any case, and with any spaces."""
    top = _top(file, reader)
    if not top:
        return
    if _is_json(file, top):
        yield from _json_rows(file, columns, reader)
        return
    header = _header(file, top, columns)
    places = [_place(f"{file}:{header.line}", header.names, *item) for item in columns.items()]
    for line, fields in _records(file, header, reader):
        if not "".join(fields).strip() or fields == header.names:
            continue
        if len(fields) <= max(places) or "".join(fields[len(header.names) :]).strip():
            raise UsageError(
                f"{file}:{line}: This row has {len(fields)} field(s) and the header "
                f"{len(header.names)}. Put quotes around a text with {header.delimiter!r} in it."
            )
        yield Row(f"{file}:{line}", tuple(fields[place] for place in places))


def has_columns(file: epath.Path, columns: Columns, reader: TextReader) -> bool:
    try:
        return next(rows(file, columns, reader), None) is not None
    except UsageError:
        return False


def _top(file: epath.Path, reader: TextReader) -> list[tuple[int, str]]:
    filled = ((number, line) for number, line in reader.lines(file) if line.strip())
    return list(itertools.islice(filled, _HEADER_LINES))


def _is_json(file: epath.Path, top: Sequence[tuple[int, str]]) -> bool:
    return files.ending(file) in ("json", *JSON_LINES) or top[0][1].lstrip().startswith('{"')


def _json_rows(file: epath.Path, columns: Columns, reader: TextReader) -> Iterator[Row]:
    for number, line in reader.lines(file):
        if not line.strip():
            continue
        where = f"{file}:{number}"
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            record = getattr(error, "msg", None) or first_line(error)
        else:
            record = record if isinstance(record, dict) else "It is no object"
        if not isinstance(record, dict):
            raise UsageError(f"{where}: {record}. Write one whole JSON object on each line.")
        yield Row(where, tuple(_field(where, record, *item) for item in columns.items()))


def _field(where: str, record: Mapping[str, Any], binding: str, name: str) -> str:
    if name not in record:
        name = list(record)[_place(where, list(record), binding, name)]
    value = record[name]
    if value is None or isinstance(value, list | dict):
        raise UsageError(f"{where}: '{name}' is {json.dumps(value)[:40]}. Give a text or a number.")
    # An escape can spell half of a character.
    return tidied(str(value).encode(errors="replace").decode())


def _header(file: epath.Path, top: Sequence[tuple[int, str]], columns: Columns) -> _Header:
    """The first line that has the most of the columns; failing that, the most fields."""
    delimiters = "\t,;|" if files.ending(file) == "tsv" else ",;\t|"
    headers = [
        _Header(number, delimiter, next(_csv([line[:100_000]], delimiter, strict=False)))
        for number, line in top
        for delimiter in delimiters
    ]

    def fit(header: _Header) -> tuple[int, int]:
        found = len(set(map(_plain, columns.values())) & set(map(_plain, header.names)))
        return found, 0 if found else min(len(header.names), 2)

    return max(headers, key=fit)


def _place(where: str, names: Sequence[str], binding: str, name: str) -> int:
    places = [place for place, other in enumerate(names) if _plain(other) == _plain(name)]
    if len(places) > 1:
        raise UsageError(f"{where}: Two columns are named '{name}'. Rename one.")
    if not places:
        listing = ", ".join(other.strip()[:30] for other in names[:12])
        raise UsageError(
            f"{where}: There is no column '{name}' among: {listing}.{did_you_mean(name, names)} "
            f"Set {binding} to the right one, or add a header."
        )
    return places[0]


def _records(
    file: epath.Path, header: _Header, reader: TextReader
) -> Iterator[tuple[int, list[str]]]:
    def body() -> Iterator[tuple[int, str]]:
        return itertools.islice(reader.lines(file), header.line, None)

    # Many TSV files quote nothing, so that a quote in one is just a character.
    tabs = len(header.names) - 1
    is_tsv = header.delimiter == "\t" and tabs
    if is_tsv and all(line.count("\t") == tabs for _, line in body() if line.strip()):
        yield from ((n, list(map(_unquoted, line.split("\t")))) for n, line in body())
        return
    parser = _csv((line + "\n" for _, line in body()), header.delimiter, strict=True)
    start = header.line + 1
    try:
        for fields in parser:
            yield start, fields
            start = header.line + parser.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{file}:{start}") from None
        raise UsageError(
            f'{file}:{start}: A quote in this row is out of place. Close it, and write "" for one '
            "inside a quoted text."
        ) from None


def _csv(lines: Iterable[str], delimiter: str, strict: bool) -> Any:
    csv.field_size_limit(MAX_RECORD)
    return csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=True)


def _unquoted(field: str) -> str:
    inner = field[1:-1]
    is_quoted = (
        len(field) > 1 and field[0] == field[-1] == '"' and '"' not in inner.replace('""', "")
    )
    return inner.replace('""', '"') if is_quoted else field


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()
