"""Objects from JSON Lines and JSON arrays, one at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ginrail.base.errors import UsageError, first_line
from ginrail.data.formats import text_files
from ginrail.data.formats.files import File
from ginrail.data.formats.text_files import TextReader, too_long

_DECODER = json.JSONDecoder(strict=False)
_BETWEEN = re.compile(r"[\s,\ufeff]*")


def lines(file: File, reader: TextReader) -> Iterator[tuple[str, dict[str, Any]]]:
    remedy = "Write one whole JSON object on each line."
    for number, line in reader.filled_lines(file):
        try:
            record = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{file}:{number}: {_reason(error)}. {remedy}") from None
        if not isinstance(record, dict):
            raise UsageError(f"{file}:{number}: It isn't an object. {remedy}")
        yield f"{file}:{number}", record


def values(file: File, reader: TextReader) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects in an array, or those that follow each other, laid out in any way."""
    text, start, line, is_in_array = "", 0, 1, False
    for chunk in itertools.chain(reader.chunks(file), [None]):
        text, start = text[start:] + (chunk or ""), 0
        while (begin := _BETWEEN.match(text, start).end()) < len(text):  # type: ignore[union-attr]
            line, start = line + text.count("\n", start, begin), begin
            if text[start] == ("]" if is_in_array else "["):
                start, is_in_array = start + 1, not is_in_array
                continue
            if text[start] != "{":
                raise UsageError(f"{file}:{line}: This isn't a JSON object. Give an array of them.")
            try:
                record, stop = _DECODER.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                # Until the file ends, more text may complete the object.
                if len(text) - start > text_files.MAX_RECORD:
                    raise too_long(f"{file}:{line}") from None
                if chunk is not None:
                    break
                line += text.count("\n", start, getattr(error, "pos", start))
                raise UsageError(f"{file}:{line}: {_reason(error)}. Correct the JSON.") from None
            yield f"{file}:{line}", record
            line, start = line + text.count("\n", start, stop), stop
    if is_in_array:
        raise UsageError(f"{file}:{line}: The array isn't closed. Fetch the file again.")


def _reason(error: Exception) -> str:
    return error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
