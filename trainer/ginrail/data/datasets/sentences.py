"""What data sets of short texts share: tokenising their records, and padding them."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ginrail.base.errors import UsageError
from ginrail.data.datasets import labels
from ginrail.data.formats import cache
from ginrail.data.formats.records.tables import Columns
from ginrail.data.loading.indexed import Examples, fingerprint
from ginrail.data.loading.padded import Padded
from ginrail.data.loading.sources import IN_USE, Side, Splits
from ginrail.data.preparation.findings import MOST_CUT, MOST_UNKNOWN, MOST_UNKNOWN_TARGETS
from ginrail.data.preparation.prepared import Prepared
from ginrail.data.preparation.records import Records
from ginrail.data.preparation.tokenising import Trained
from ginrail.data.tokenizers import (
    END,
    PADDING,
    Artifacts,
    SentencePiece,
    Vocabulary,
    prompt_tokens,
    special_tokens_of,
)

PIECES = SentencePiece()
# The most tokens of a text that is read whole.
LONGEST = 4096


def uncut(tokens: list[int], text: str, limit: int, owner: str) -> list[int]:
    if len(tokens) > limit:
        raise UsageError(
            f"The text that begins {text[:40]!r} has {len(tokens):,} tokens, and the run reads "
            f"{limit:,}. Shorten it, or pass --gin.{owner}.max_len={len(tokens)}."
        )
    return tokens


def encoded(vocabulary: Vocabulary, text: str, special_tokens: bool) -> list[int]:
    """A text to classify. An empty one is an end token."""
    tokens = prompt_tokens(vocabulary, text) if special_tokens else vocabulary.encode(text)
    return tokens or [special_tokens_of(vocabulary).ends[0]]


@dataclass(frozen=True)
class _Encode:
    limit: int
    is_pair: bool
    dtype: np.dtype
    unknown: int
    special_tokens: bool

    def __call__(self, vocabulary: Vocabulary, records: list[tuple[str, ...]]) -> dict[str, Any]:
        shape = len(records), 1 + self.is_pair
        if self.is_pair:
            full = [vocabulary.encode(text) for texts in records for text in texts[:2]]
            fitted = [[*tokens[: self.limit - 1], END] for tokens in full]
        else:
            full = [encoded(vocabulary, texts[0], self.special_tokens) for texts in records]
            fitted = [tokens[: self.limit] for tokens in full]
        tokens = np.fromiter(itertools.chain.from_iterable(fitted), self.dtype)
        lengths = np.int32(list(map(len, fitted))).reshape(shape)  # type: ignore[arg-type]
        starts = lengths.sum(1).cumsum() - lengths.sum(1)
        return {
            "tokens": tokens,
            "lengths": lengths,
            "uncut": np.reshape([len(x) + self.is_pair for x in full], shape).max(1),
            "highest": np.maximum.reduceat(tokens, starts),
            "unknown": np.add.reduceat(tokens == self.unknown, starts, dtype=np.int32),
        }


def tokenised(
    data: Any,
    records: Records,
    sides: np.ndarray,
    artifacts: Artifacts,
    is_cut: bool,
    classes: tuple[np.ndarray, Artifacts] | None = None,
) -> Prepared:
    """`classes` are as `labels.numbered` gives them. Without any, the records are pairs."""
    is_pair, tokenizer, owner = classes is None, data.tokenizer, type(data).__name__
    held_out = sides != Side.TRAIN
    trained = records.trained(tokenizer, artifacts, held_out, lambda x: x[: 1 + is_pair])
    # A translator finds its padding and its end by their ids.
    ids = special_tokens_of(trained.vocabulary)
    if is_pair and (ids.padding, ids.ends[0]) != (PADDING, END):
        raise UsageError(
            f"{owner}.tokenizer must pad with {PADDING} and end with {END}, and this one has "
            f"{ids.padding} and {ids.ends[0]}. Use SentencePiece or ByteLevelBPE."
        )
    limit = data.spec.length if is_cut else max(LONGEST, data.spec.length)
    encode = _Encode(
        limit, is_pair, trained.dtype, trained.unknown, not is_pair and data.special_tokens
    )
    arrays = records.tokenised(trained, encode).loaded("tokens")
    kind, findings, lengths = "pairs" if is_pair else "texts", records.findings(), arrays["uncut"]
    findings.lengths(lengths)
    is_long = lengths > data.spec.length
    is_used = ~(is_long & ~held_out) if is_pair and not is_cut else np.ones(len(sides), bool)
    if is_cut:
        findings.details["cut short"] = f"{is_long.sum():,} {kind} ({is_long.mean():.1%})"
    elif len(over := np.flatnonzero(is_used & (lengths > limit))):
        raise UsageError(
            f"{records.where(over[0])}: This has {lengths[over[0]]:,} tokens, and the limit is "
            f"{limit:,}. To read all whole, set {owner}.max_len = {lengths.max()}. To cut them, "
            f"set {'ParallelText.truncate = True' if is_pair else 'a lower one'}."
        )
    if (count := (~is_used).sum()) > MOST_CUT * (~held_out).sum():
        raise UsageError(
            f"{count:,} of {(~held_out).sum():,} training pairs have over {data.max_len} tokens. "
            f"Set ParallelText.max_len = {lengths.max()}, or ParallelText.truncate = True."
        )
    most = MOST_UNKNOWN_TARGETS if is_pair else MOST_UNKNOWN
    findings.unknown_in(trained, arrays, [~held_out, held_out], most)
    if len(blank := np.flatnonzero((records.sizes()[:, : 1 + is_pair] == 0).any(1))):
        empty = f"{records.where(blank[0])}: {len(blank):,} {kind} have an empty text."
        (findings.faults if is_pair else findings.notes).append(f"{empty} Fill or drop them.")
    identity, facts = records.identity(sides)
    if data.split_by == "position":
        digest = _old_fingerprint(records, held_out, trained, classes)
    else:
        names = classes[1] if classes else {}
        digest = fingerprint([facts["contents"], *trained.artifacts.values(), *names.values()])
    return Prepared(
        {"tokens": arrays["tokens"], "lengths": arrays["lengths"], "is_used": is_used} | identity,
        digest,
        records.summary(sides, kind, is_used)
        + f", without {count:,} that are over max_len" * bool(count),
        trained.artifacts,
        [labels.extent(arrays["highest"], records.where, "token")],
        findings,
        facts | {"padding": ids.padding},
    )


def require_filled(records: Records, columns: Columns) -> None:
    sizes, count = records.sizes(), records.counts[Side.TRAIN]
    for start, part in [(0, sizes[:count]), (count, sizes[count:])]:
        for is_filled, (binding, column) in zip(part.any(0), columns.items(), strict=True):
            if len(part) and not is_filled:
                raise UsageError(
                    f"{records.where(start)}: '{column}' is empty throughout. Check {binding}."
                )


def splits_of(
    owner: Any,
    data: Prepared,
    lengths: np.ndarray,
    buckets: Sequence[int],
    batch: Callable[[np.ndarray, int], Examples],
) -> Splits:
    def source(members: np.ndarray) -> Padded | None:
        if not len(members):
            return None
        return Padded(lengths[members], buckets, lambda rows, width: batch(members[rows], width))

    # A folder that was prepared in format 1 has only 'held_out'.
    sides = np.asarray(data.arrays["sides" if "sides" in data.arrays else "held_out"])
    is_used = np.asarray(data.arrays.get("is_used", True))
    train, validation, test = (source(np.flatnonzero(is_used & (sides == x))) for x in IN_USE)
    both = source(np.arange(len(sides))) if data.facts["is_one_split"] else None
    sources = (train, validation, both, test) if train else (both, None, both, None)
    if owner.spec.task == "translation":
        return data.splits(owner.path, sources, owner.spec.inputs, "tokens", source)
    return data.splits(owner.path, sources, "input", "examples", source)


def _old_fingerprint(
    records: Records,
    split: np.ndarray,
    trained: Trained,
    classes: tuple[np.ndarray, Artifacts] | None,
) -> str:
    """As runs of formats 1 and 2 have it, so that a change of their data can still be told."""

    def contents() -> Iterator[str]:
        """In parts, `ascii` of the list of pairs, or of [texts, classes]."""
        yield "[(" if classes else "["
        for number, values in enumerate(block.values() for block in records.blocks()):
            yield ", " * bool(number) + ascii([x[0] for x in values] if classes else values)[1:-1]
        yield f"{',' * (len(records) == 1)}), {classes[0].tolist()}]" if classes else "]"

    def build(draft: cache.Draft) -> None:
        digest = hashlib.sha256(f"{split.dtype}{split.shape}".encode() + split.tobytes())
        digest.update(f"uint8({sum(map(len, contents()))},)".encode())
        for part in contents():
            digest.update(part.encode())
        for content in trained.artifacts.values():
            digest.update(f"uint8({len(content)},)".encode() + content)
        tokenizer = trained.tokenizer
        is_words = isinstance(tokenizer, SentencePiece) and tokenizer.algorithm == "word"
        if is_words and any(b"\n" in block.content for block in records.blocks()):
            digest.update(b"Release 0.1 joined words across line breaks.")
        draft.facts["fingerprint"] = digest.hexdigest()[:16]

    how = "fingerprint", classes and classes[1], fingerprint([split])
    return trained.cached(records.entry, how, build).facts["fingerprint"]
