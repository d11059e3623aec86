"""Files of token ids, used where they lie: nanoGPT's and llm.c's .bin, and .npy."""

import codecs
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ginrail.base.errors import UsageError, first_line
from ginrail.base.paths import is_remote
from ginrail.data.formats import cache, compression, files
from ginrail.data.formats.archives import Member
from ginrail.data.formats.files import File
from ginrail.data.loading import stored_arrays
from ginrail.data.loading.stored_arrays import Segment, StoredArray

# The first int32 of llm.c's header of 1,024 bytes, and the type of its tokens.
# The third is their number.
_MAGIC = {20240520: "<u2", 20240801: "<u4"}
# So many tokens are hashed in a second or two. More are known by a sample.
MOST_HASHED = 2**28
_SAMPLES, _SAMPLE_BYTES = 1024, 2**12


class Tokens(NamedTuple):
    tokens: StoredArray
    digest: str


def among(found: Sequence[File]) -> list[File]:
    """Those that have tokens."""
    named = [file for file in found if files.ending(file) in ("bin", "npy")]
    return list(itertools.compress(named, _of_each(has_tokens, named)))


def has_tokens(file: File) -> bool:
    """Plain text may be named .bin too."""
    if files.ending(file) != "bin":
        return files.ending(file) == "npy"
    with compression.as_stored(file) as stored:
        start = compression.decompressing(file, stored).read(8192)
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(start)
    is_marked = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return not is_marked and ("\0" in text or text.count("\ufffd") > len(text) // 20)


def read(
    found: Sequence[File], dtype: str, watch: Callable[[np.ndarray], None], hash_all: bool
) -> Tokens:
    """`dtype` is that of a .bin file with no header. `watch` sees the extremes of what is read."""
    described = _of_each(functools.partial(_segment, dtype=np.dtype(dtype)), found)
    segments, types = zip(*described, strict=True)
    if len(set(types)) > 1:
        raise UsageError(f"{found[0].parent} has tokens of several types. Save them alike.")
    tokens = replace(stored_arrays.opened(segments, types[0]), watch=watch)
    if len(tokens) <= MOST_HASHED:
        version = cache.stamps(found)
    elif not hash_all:
        return Tokens(tokens, _sampled_digest(tokens))
    else:  # A chmod mustn't cost an hour.
        version = [_sampled_digest(tokens), *(x[:3] for x in cache.stamps(found))]

    def measure() -> dict[str, Any]:
        digest, lowest, highest = hashlib.sha256(), 0, 0
        with cache.progress("Checking the tokens", len(tokens), " tokens") as bar:
            for part in stored_arrays.in_parts(replace(tokens, watch=None)):
                digest.update(part.astype("<i4"))
                lowest, highest = min(lowest, int(part.min())), max(highest, int(part.max()))
                bar.update(len(part))
        return {"digest": digest.hexdigest()[:16], "extremes": [lowest, highest]}

    facts = cache.cached_facts(("tokens", str(found[0]), len(found), dtype), version, measure)
    watch(np.array(facts["extremes"]))
    return Tokens(tokens, facts["digest"])


def _sampled_digest(tokens: StoredArray) -> str:
    """Of each file's length and its last tokens, and of tokens from all over."""
    digest, stops = hashlib.sha256(tokens.starts.astype("<i8")), tokens.starts[1:]
    parts = stored_arrays.spans(tokens, np.maximum(0, stops - 256), stops)
    for part in (*parts, *stored_arrays.sample_of(tokens, _SAMPLES, _SAMPLE_BYTES)):
        digest.update(part.astype("<i4"))
    return digest.hexdigest()[:16]


def _of_each(look: Callable[[Any], Any], found: Sequence[File]) -> list[Any]:
    """In a bucket, many at a time."""
    if not found or not is_remote(str(found[0])):
        return list(map(look, found))
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(look, found))


def _segment(file: File, dtype: np.dtype) -> tuple[Segment, np.dtype]:
    if isinstance(file, Member) or compression.is_compressed(file):
        raise UsageError(f"{file} has tokens, which are read in place. Unpack it first.")
    size, header, count = file.stat().length, 0, None
    with compression.as_stored(file) as stored:
        if files.ending(file) == "npy":
            dtype, count = _npy_header(file, stored)
            header = stored.tell()
        elif (magic := int.from_bytes((start := stored.read(4096))[:4], "little")) in _MAGIC:
            dtype, header = np.dtype(_MAGIC[magic]), 1024
            count = int.from_bytes(start[8:12], "little")
            if size != header + count * dtype.itemsize:
                raise UsageError(
                    f"{file} has {max(0, size - header) // dtype.itemsize:,} tokens, and its "
                    f"header says {count:,}. Fetch it again."
                )
        elif len(start) >= 64:
            _require_no_wider(file, start, dtype)
    rows, rest = divmod(size - header, dtype.itemsize)
    if rest or rows < (count or 0):
        raise UsageError(
            f"{file} is truncated, or has no {dtype.name} tokens. Fetch it again, or set "
            "Text.token_type, or Text.raw = True for its bytes."
        )
    stamp = stored_arrays.size_and_time(str(file))
    return Segment(str(file), rows if count is None else count, header, stamp=stamp), dtype


def _require_no_wider(file: File, start: bytes, dtype: np.dtype) -> None:
    """A token that is wider than `dtype` would be read as two, of which the second is tiny."""
    pairs = start[: len(start) // 8 * 8]
    low, high = np.frombuffer(pairs, "<u4").reshape(-1, 2).T
    if low.any() and not high.any():
        raise UsageError(f"{file} has tokens of 64 bits. Save them as uint32, or with np.save.")
    low, high = np.frombuffer(pairs, "<u2").reshape(-1, 2).T
    if dtype.itemsize == 2 and high.max() <= 4 < low.max():
        raise UsageError(f"{file} has tokens of 32 bits. Set Text.token_type = 'uint32'.")


def _npy_header(file: File, stored: Any) -> tuple[np.dtype, int]:
    npy = np.lib.format
    try:
        is_old = npy.read_magic(stored) == (1, 0)
        header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        shape, is_transposed, dtype = header(stored)
    except ValueError as error:
        raise UsageError(f"Can't read {file}: {first_line(error)}. Save it with np.save.") from None
    if dtype.kind not in "iu" or is_transposed:
        raise UsageError(f"{file} has {dtype}{list(shape)}. Save the tokens as a row of integers.")
    return dtype, math.prod(shape)
