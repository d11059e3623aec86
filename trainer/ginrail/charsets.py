"""Turning bytes into text."""

import re

import chardet

MARKED = ["utf-8-sig", "utf-16", "utf-32"]
# Left to choose among code pages too, chardet takes French in Windows-1252 for Cyrillic.
_UNMARKED = ["utf-8", "utf-16-le", "utf-16-be"]
# Those of scripts in which whole words lie outside ASCII.
_CODE_PAGES = ["cp1251", "koi8-r", "cp866", "cp1253", "cp1255", "cp1256", "cp874"]
_CODE_PAGES += ["cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949"]

# A byte that isn't UTF-8, as the error handler 'surrogateescape' leaves it.
STRAY = re.compile("[\udc80-\udcff]")


def encoding_of(start: bytes, named: str | None = None) -> str:
    """Of a file that starts so. Only a byte-order mark wins over the encoding that is `named`."""
    candidates = MARKED if named else MARKED + _UNMARKED
    found = chardet.detect(
        start,
        include_encodings=[*candidates, "utf-8"],
        no_match_encoding="utf-8",
        compat_names=False,
    )["encoding"]
    return found if found in candidates else named or "utf-8"


def code_page_of(start: bytes) -> str | None:
    """Of text such as Russian or Japanese that isn't UTF-8. In Western text such bytes stand
    alone, and that is left to `without_strays`."""
    strays = len(STRAY.findall(start.decode(errors="surrogateescape")))
    if strays < 8 or b"\0" in start:
        return None
    runs = list(map(len, re.findall(rb"[\x80-\xff]+", start)))
    if min(strays, sum(length for length in runs if length > 2)) < 0.3 * sum(runs):
        return None
    # After a line break, chardet can't take a first word such as BMW for a file's signature.
    options = {"no_match_encoding": "cp1252", "compat_names": False}
    found = chardet.detect(b"\n" + start, include_encodings=[*_CODE_PAGES, "cp1252"], **options)  # type: ignore[arg-type]
    return found["encoding"] if found["encoding"] in _CODE_PAGES else None


def decode(content: bytes, encoding: str | None = None, errors: str = "strict") -> str:
    return content.decode(encoding or encoding_of(content), errors)


def without_strays(text: str) -> str:
    """No detector reads UTF-8 with a stray byte, which is nearly always Windows-1252."""
    return STRAY.sub(lambda stray: decode(bytes([ord(stray[0]) & 0xFF]), "cp1252", "replace"), text)
