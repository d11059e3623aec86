"""Columns from any file of records: CSV, TSV, JSON, Parquet, Arrow, spreadsheets and fastText."""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ginrail.base.errors import UsageError, did_you_mean
from ginrail.data.formats import files
from ginrail.data.formats.files import File
from ginrail.data.formats.layout import COLUMNAR
from ginrail.data.formats.records import columnar, delimited, json_files, spreadsheets
from ginrail.data.formats.records.delimited import Fields, Header, plain
from ginrail.data.formats.text_files import TextReader

# A name, a path such as 'answers.0.text', or a number from 1.
Column = str | int
# For each binding, such as 'Text.text_column', the column that it names.
Columns = Mapping[str, Column]

JSON_LINES = ("jsonl", "ndjson")
BINARY = (*COLUMNAR, *spreadsheets.ENDINGS)
ENDINGS = ("csv", "tsv", "json", *JSON_LINES, *BINARY)

_FASTTEXT, _JSON = "__label__", re.compile(r'(\[\s*)?\{\s*"')
# Hugging Face's translation data sets keep both sides in this column.
_TRANSLATION = "translation"


class MissingColumn(UsageError):
    """A table lacks a column that was asked for."""


class TextRecord(NamedTuple):
    where: str
    values: tuple[str, ...]


def rows(
    file: File, columns: Columns, reader: TextReader, optional: Collection[str] = ()
) -> Iterator[TextRecord]:
    """Each record's `columns` as text. Their names match in any case, and with any spaces.

    A null is '' for the bindings that are `optional`.
    """
    numbers = _numbers_among(columns)
    for where, record in records(file, columns, reader):
        if numbers:
            _require_one_numbering(where, record, numbers)
        values = []
        for binding, name in columns.items():
            value = value_in(where, record, binding, name)
            is_missing = _is_missing(value) and binding in optional
            values.append("" if is_missing else reader.tidied(as_text(where, name, value)))
        yield TextRecord(where, tuple(values))


def records(
    file: File,
    columns: Columns,
    reader: TextReader,
    usual: Sequence[str] = (),
    every_column: bool = False,
    keeps_nulls: bool = False,
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each record, after its place in the file.

    It has at least the `columns` and any of the `usual` ones that exist, or else `every_column`.
    Unless it `keeps_nulls`, an object in Parquet has only its own keys.
    """
    ending, wanted = files.ending(file), [*map(str, columns.values()), *usual]
    tops = {plain(x) for name in wanted for x in (name, name.partition(".")[0], _TRANSLATION)}
    if ending in COLUMNAR:

        def choose(names: list[str]) -> list[str]:
            known = set(map(plain, names))
            has_all = all(plain(str(name).partition(".")[0]) in known for name in columns.values())
            chosen = [name for name in names if plain(name) in tops]
            return chosen if chosen and has_all and not every_column else names

        return columnar.records(file, choose, keeps_nulls)
    if ending in spreadsheets.ENDINGS:
        return _sheet(file, columns, wanted)
    start = _start_of(file, reader)
    if ending in JSON_LINES and not re.match(r"\[\s*\{", start):
        return json_files.lines(file, reader)
    if ending == "json" or _JSON.match(start):
        return _unwrapped(json_files.values(file, reader), tops)
    if start.startswith(_FASTTEXT) and ending not in ENDINGS:
        return _fasttext(file, reader)
    return _delimited(file, columns, wanted, reader)


def starts_as_json(file: File, reader: TextReader) -> bool:
    return bool(_JSON.match(_start_of(file, reader)))


def class_names(found: Iterable[File], column: Column) -> list[str]:
    """Those that files from Hugging Face's datasets give the numbers in this column, if any."""
    first: tuple[File, list[str]] | None = None
    for file in (file for file in found if files.ending(file) in COLUMNAR):
        by_column = {plain(name): x for name, x in columnar.class_names(file).items()}
        if names := by_column.get(plain(str(column))):
            first = first or (file, names)
            if names != first[1]:
                raise UsageError(
                    f"{first[0]} and {file} number their classes differently. Save them with "
                    "one ClassLabel, or with the names in place of the numbers."
                )
    return first[1] if first else []


def mismatch(file: File, columns: Columns, reader: TextReader) -> UsageError | None:
    """Why the file's first record can't be read with these columns, if it can't."""
    try:
        next(rows(file, columns, reader), None)
    except UsageError as error:
        return error
    return None


def value_in(where: str, record: Mapping[str, Any], binding: str, name: Column) -> Any:
    """The value of a column, which may be a path into nested fields."""
    if (name := str(name)) in record:
        return record[name]
    names, (first, dot, rest) = list(record), name.partition(".")
    if plain(name) not in map(plain, names):
        if dot and isinstance(inner := value_in(where, record, binding, first), dict | list):
            inner = inner if isinstance(inner, dict) else {str(n): x for n, x in enumerate(inner)}
            return value_in(where, inner, binding, rest)
        if isinstance(record.get(_TRANSLATION), dict):
            return value_in(where, record[_TRANSLATION], binding, name)
    return record[names[_place(where, names, binding, name)]]


def as_text(where: str, name: Column, value: Any) -> str:
    if _is_missing(value) or isinstance(value, list | dict):
        hint = ""
        if value and isinstance(value, list | dict):
            part = 0 if isinstance(value, list) else next(iter(value))
            hint = f", or name a part of it, as in '{name}.{part}'"
        shown = json.dumps(value, default=str)[:40]
        raise UsageError(f"{where}: '{name}' is {shown}. Give a text or a number{hint}.")
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            raise UsageError(f"{where}: '{name}' isn't UTF-8 text. Correct it.") from None
    text = str(value)
    # An escape can spell half of a character.
    return text if text.isascii() else text.encode(errors="replace").decode()


def _start_of(file: File, reader: TextReader) -> str:
    return next(filter(str.strip, reader.chunks(file, 4096)), "").lstrip()


def _is_missing(value: Any) -> bool:
    """pandas has NaN for a null, among texts too."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _unwrapped(
    found: Iterator[tuple[str, dict[str, Any]]], wanted: set[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """An object such as {"version": 1, "data": [...]} stands for the objects that it lists."""
    for where, record in found:
        lists = [x for x in record.values() if isinstance(x, list) and x]
        lists = [x for x in lists if all(isinstance(item, dict) for item in x)]
        if len(lists) == 1 and wanted.isdisjoint(map(plain, record)):
            yield from ((f"{where}, item {n}", item) for n, item in enumerate(lists[0], 1))
        else:
            yield where, record


def _fasttext(file: File, reader: TextReader) -> Iterator[tuple[str, dict[str, str]]]:
    for number, line in reader.filled_lines(file):
        label, text = [*line.split(maxsplit=1), ""][:2]
        if not label.startswith(_FASTTEXT) or text.startswith(_FASTTEXT):
            raise UsageError(f"{file}:{number}: Start each line with one {_FASTTEXT}NAME.")
        yield f"{file}:{number}", {"text": text, "label": label.removeprefix(_FASTTEXT)}


def _delimited(
    file: File, columns: Columns, wanted: Sequence[str], reader: TextReader
) -> Iterator[tuple[str, dict[str, str]]]:
    if header := delimited.header_of(file, _sought(columns, wanted), reader):
        yield from _named(str(file), header, delimited.below(file, header, reader), columns, wanted)


def _sheet(
    file: File, columns: Columns, wanted: Sequence[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """The rows of the one sheet that has the columns. Several might be splits or drafts."""
    sheets, sought = spreadsheets.sheets(file), _sought(columns, wanted)
    headers = {name: delimited.header_among(cells, sought) for name, cells in sheets.items()}
    most = max((header.count_of(sought) for header in headers.values()), default=0)
    names = [name for name, header in headers.items() if header.count_of(sought) == most]
    if len(names) > 1 and most:
        raise UsageError(
            f"{file} has the columns in several sheets: {', '.join(names[:8])}. Save each that "
            "you need as a file of its own, such as train.xlsx and test.xlsx."
        )
    for name in names:
        body = (row for row in sheets[name] if row[0] > headers[name].line)
        yield from _named(f"{file}[{name}]", headers[name], body, columns, wanted)


def _sought(columns: Columns, wanted: Sequence[str]) -> Sequence[str]:
    """What tells a header from other rows."""
    named = list(map(str, columns.values()))
    return named if named and all(name.isdecimal() for name in named) else wanted


def _named(
    table: str, header: Header, body: Iterable[Fields], columns: Columns, wanted: Sequence[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    where, hint = f"{table}:{header.line or 1}", _by_number(header.names, columns)
    places = {str(x): _place(where, header.names, key, str(x), hint) for key, x in columns.items()}
    _require_one_numbering(where, header.names, _numbers_among(columns))
    needed = max(places.values(), default=len(header.names) - 1) + 1
    if len(wanted) > len(columns):
        places = {name: n for n, name in enumerate(header.names)} | places
    for where, fields in delimited.rows(table, header, needed, body):
        yield where, {name: fields[n] for name, n in places.items() if n < len(fields)}


def _numbers_among(columns: Columns) -> set[str]:
    return {str(name) for name in columns.values() if str(name).isdecimal()}


def _require_one_numbering(where: str, names: Collection[str], numbers: set[str]) -> None:
    """pandas names columns from 0, so that the name 1 and the place 2 are the same column."""
    named = numbers.intersection(names)
    if named and (places := [x for x in numbers - named if int(x) <= len(names)]):
        raise UsageError(
            f"{where}: {min(named)} is a column's name here, and {min(places)} isn't. Give each "
            f"column by its name: {', '.join(list(names)[:12])}."
        )


def _place(where: str, names: Sequence[str], binding: str, name: str, hint: str = "") -> int:
    places = [place for place, other in enumerate(names) if plain(other) == plain(name)]
    if len(places) > 1:
        raise UsageError(f"{where}: Two columns are named '{name}'. Rename one.")
    if not places and name.isdecimal() and 0 < int(name) <= len(names):
        return int(name) - 1
    if not places:
        listing = ", ".join(other.strip()[:30] for other in names[:12])
        raise MissingColumn(
            f"{where}: There is no column '{name}' among: {listing}.{did_you_mean(name, names)} "
            f"Set {binding} to the right one.{hint}"
        )
    return places[0]


def _by_number(first: Sequence[str], columns: Columns) -> str:
    """Bindings to try, where a text is the longest field and a label the shortest."""
    if len(first) < 2:
        return ""
    by_length = sorted(range(1, len(first) + 1), key=lambda number: len(first[number - 1]))
    guesses = {"text_column": by_length[-1], "label_column": by_length[0]}
    flags = " ".join(
        f"--gin.{binding}={guesses.get(binding.partition('.')[2], number)}"
        for number, binding in enumerate(columns, 1)
    )
    return f"\nIf there is no header, number the columns from 1: {flags}"
