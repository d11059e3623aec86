"""Data sets of short texts: translations, and labelled text."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ginrail.data.datasets import labels
from ginrail.data.formats import cache, layout
from ginrail.data.formats.files import File
from ginrail.data.formats.records import line_files, tables
from ginrail.data.formats.records.tables import Column, Columns
from ginrail.data.formats.text_files import TextReader
from ginrail.data.interface import DataSpec
from ginrail.data.loading.indexed import Examples
from ginrail.data.loading.padded import Padded, pad
from ginrail.data.loading.sources import Splits
from ginrail.data.preparation import prepared, tokenising
from ginrail.data.preparation.prepared import Prepared
from ginrail.data.preparation.records import Part, Records, Sequences
from ginrail.data.tokenizers import (
    END,
    PADDING,
    Artifacts,
    SentencePiece,
    Tokenizer,
    Vocabulary,
    special_tokens_of,
)
from ginrail.errors import UsageError
from ginrail.ranges import Count, DataPath

_PIECES = SentencePiece()


@dataclass(frozen=True)
class ParallelText:
    """Sentences and their translations.

    The inputs are the source's tokens and the target's, shifted right. Both end with token 1, and
    share one vocabulary.

    Args:
        path: a folder with `train.SOURCE` and `train.TARGET`, line for line, or tables.
        source, target: the endings of those files, or the tables' columns.
        eval_split, tokenizer, encoding: as in `Text`.
        length_buckets, max_len: as in `LabelledText`.
    """

    path: DataPath
    source: Column = "en"
    target: Column = "de"
    eval_split: str | None = None
    tokenizer: Tokenizer = _PIECES
    length_buckets: Sequence[Count] = (16, 32, 64)
    max_len: Count = 128
    encoding: str | None = None

    @property
    def spec(self) -> DataSpec:
        inputs = "source", "shifted"
        return DataSpec("translation", self.tokenizer, self.max_len, inputs, self.tokens_of)

    def load(self, kept: Artifacts | None = None) -> Splits:
        data = prepared.read_or_make(self, kept or {})
        sequences = Sequences(data.arrays)

        def batch(indices: np.ndarray, width: int) -> Examples:
            pairs = sequences.read("tokens", indices)
            cuts = sequences.lengths[indices, 0].tolist()
            source = pad([pair[:cut] for pair, cut in zip(pairs, cuts, strict=True)], width)
            target = pad([pair[cut:] for pair, cut in zip(pairs, cuts, strict=True)], width)
            shifted = np.pad(target[:, :-1], [(0, 0), (1, 0)], constant_values=END)
            return {"source": source, "shifted": shifted, "mask": target != PADDING}, target

        sources = _sources(data, sequences, self.length_buckets, batch)
        return data.splits(self.path, sources, self.spec.inputs, "tokens")

    def tokens_of(self, text: str, vocabulary: Vocabulary) -> list[int]:
        return _fitted(vocabulary.encode(text), self.max_len, is_pair=True)

    def held_out_pairs(self) -> list[tuple[str, ...]]:
        """The sentences to evaluate on, each with its translation."""
        if prepared.read(self, {}):
            raise UsageError(f"{self.path} has tokens alone. Name the original files.")
        records = self._records()
        pairs = itertools.chain.from_iterable(block.values() for block in records.blocks())
        return list(itertools.compress(pairs, records.held_out()))

    def _records(self) -> Records:
        reader = TextReader("ParallelText", self.encoding)
        columns = {"ParallelText.source": self.source, "ParallelText.target": self.target}

        def parts_in(found: Sequence[File]) -> list[Part]:
            if pairs := line_files.paired(found, str(self.source), str(self.target), reader):
                return [functools.partial(line_files.aligned, *pair, reader) for pair in pairs]
            return [functools.partial(tables.rows, file, columns, reader) for file in found]

        records = Records.at(self.path, self.eval_split, columns, reader, parts_in)
        _require_filled(records, columns)
        return records

    def _to_arrays(self, kept: Artifacts) -> Prepared:
        records = self._records()

        def contents() -> Iterator[str]:
            yield "["
            yield from _listed(block.values() for block in records.blocks())
            yield "]"

        return _tokenised(self, records, records.held_out(), kept, contents, None)


@dataclass(frozen=True)
class LabelledText:
    """Texts and their classes, as numbers or names. The input is the text's tokens, padded with 0.

    Args:
        path: one file, or a folder with `train.*` in it. A file is a table, or has lines of a class
            number or fastText's `__label__NAME`, a space and a text.
        eval_split, tokenizer, encoding: as in `Text`.
        text_column, label_column: a name, a path such as `'answers.0.text'`, or a number from 1.
        length_buckets: a text is padded to the first of these that holds it. Each costs a
            compilation.
        max_len: the tokens at which a text is cut.
    """

    path: DataPath
    eval_split: str | None = None
    text_column: Column = "text"
    label_column: Column = "label"
    tokenizer: Tokenizer = _PIECES
    length_buckets: Sequence[Count] = (16, 32, 64)
    max_len: Count = 256
    encoding: str | None = None

    @property
    def spec(self) -> DataSpec:
        return DataSpec(
            "text classification", self.tokenizer, self.max_len, tokens_of=self.tokens_of
        )

    def load(self, kept: Artifacts | None = None) -> Splits:
        data = prepared.read_or_make(self, kept or {})
        sequences, classes = Sequences(data.arrays), np.asarray(data.arrays["classes"])

        def batch(indices: np.ndarray, width: int) -> Examples:
            return {"input": pad(sequences.read("tokens", indices), width)}, classes[indices]

        sources = _sources(data, sequences, self.length_buckets, batch)
        return data.splits(self.path, sources, "input", "examples")

    def tokens_of(self, text: str, vocabulary: Vocabulary) -> list[int]:
        return _fitted(vocabulary.encode(text), self.max_len, is_pair=False)

    def _to_arrays(self, kept: Artifacts) -> Prepared:
        reader = TextReader("LabelledText", self.encoding)
        columns = {
            "LabelledText.text_column": self.text_column,
            "LabelledText.label_column": self.label_column,
        }

        def parts_in(found: Sequence[File]) -> list[Part]:
            return [functools.partial(line_files.labelled, x, columns, reader) for x in found]

        records = Records.at(self.path, self.eval_split, columns, reader, parts_in)
        written, codes = _distinct_labels(records)
        if count := records.in_training:
            unique = [written[code] for code in np.unique(codes[count:])]
            labels.require_labelled(unique, "LabelledText", lambda: records.where(count))
        _require_filled(records, columns)
        classes, names = labels.numbered(written, codes, records.where, kept)
        held_out = records.held_out() if count else labels.last_tenth(classes)

        def contents() -> Iterator[str]:
            yield "[("
            yield from _listed([x[0] for x in block.values()] for block in records.blocks())
            yield f"{',' * (len(records) == 1)}), {classes.tolist()}]"

        data = _tokenised(self, records, held_out, kept, contents, names)
        data.findings.notes += labels.look_alikes(names)
        lone = [code for code in codes[:3] if (codes == code).sum() == 1]
        if lone and names and str(self.label_column).isdecimal():
            data.findings.notes.append(
                f"Only one row, at the top, has the class '{written[lone[0]]}'. If it is a header "
                "or a title, name the columns instead of numbering them, or drop it."
            )
        data.findings.classes(classes[~held_out], classes[held_out], labels.names_in(names))
        return replace(
            data,
            arrays=data.arrays | {"classes": classes},
            kept={**data.kept, **names},
            extents=[*data.extents, labels.extent(classes, records.where)],
        )


def _fitted(tokens: list[int], limit: int, is_pair: bool) -> list[int]:
    return [*tokens[: limit - 1], END] if is_pair else tokens[:limit] or [END]


@dataclass(frozen=True)
class _Encode:
    limit: int
    is_pair: bool
    dtype: np.dtype
    unknown: int

    def __call__(self, vocabulary: Vocabulary, records: list[tuple[str, ...]]) -> dict[str, Any]:
        shape = len(records), 1 + self.is_pair
        whole = [vocabulary.encode(text) for texts in records for text in texts[: shape[1]]]
        fitted = [_fitted(tokens, self.limit, self.is_pair) for tokens in whole]
        tokens = np.fromiter(itertools.chain.from_iterable(fitted), self.dtype)
        lengths = np.int32(list(map(len, fitted))).reshape(shape)  # type: ignore[arg-type]
        starts = lengths.sum(1).cumsum() - lengths.sum(1)
        return {
            "tokens": tokens,
            "lengths": lengths,
            "uncut": np.reshape([len(x) + self.is_pair for x in whole], shape).max(1),
            "highest": np.maximum.reduceat(tokens, starts),
            "unknown": np.add.reduceat(tokens == self.unknown, starts, dtype=np.int32),
        }


def _tokenised(
    data: "ParallelText | LabelledText",
    records: Records,
    held_out: np.ndarray,
    kept: Artifacts,
    contents: Callable[[], Iterator[str]],
    names: Artifacts | None,
) -> Prepared:
    """`names` are those of the classes, and None for pairs."""
    is_pair, tokenizer, owner = names is None, data.tokenizer, type(data).__name__
    vocabulary, kept = records.vocabulary(tokenizer, kept, held_out, lambda x: x[: 1 + is_pair])
    # The models for sentences find their padding by its id.
    ids = special_tokens_of(vocabulary)
    if (ids.padding, ids.ends[0]) != (PADDING, END):
        raise UsageError(
            f"{owner}.tokenizer must pad with {PADDING} and end with {END}, and this one has "
            f"{ids.padding} and {ids.ends[0]}. Use SentencePiece or ByteLevelBPE."
        )
    dtype, unknown = (
        tokenising.token_type(tokenizer, vocabulary),
        tokenising.unknown_token(tokenizer),
    )
    arrays = records.tokenised(
        tokenizer, kept, _Encode(data.max_len, is_pair, dtype, unknown)
    ).arrays
    kind, findings = "pairs" if is_pair else "texts", records.findings()
    findings.lengths(arrays["uncut"])
    findings.cut_short(arrays["uncut"] > data.max_len, kind, f"{owner}.max_len")
    if unknown >= 0:
        counts = [
            (arrays["unknown"][x].sum(), arrays["lengths"][x].sum()) for x in (~held_out, held_out)
        ]
        findings.unknown(tokenizer, *counts)
    if blank := int((records.sizes()[:, : 1 + is_pair] == 0).any(1).sum()):
        findings.notes.append(f"{blank:,} {kind} have an empty text. Fill them in, or drop them.")
    return Prepared(
        {"tokens": arrays["tokens"], "lengths": arrays["lengths"], "held_out": held_out},
        _fingerprint(records, held_out, contents, tokenizer, kept, names),
        records.summary(held_out, kind),
        kept,
        [labels.extent(arrays["highest"], records.where)._replace(kind="token")],
        findings,
        {"is_one_split": records.origin == layout.LAST_TENTH},
    )


def _require_filled(records: Records, columns: Columns) -> None:
    sizes, count = records.sizes(), records.in_training or len(records)
    for start, part in [(0, sizes[:count]), (count, sizes[count:])]:
        for is_filled, (binding, column) in zip(part.any(0), columns.items(), strict=True):
            if len(part) and not is_filled:
                raise UsageError(
                    f"{records.where(start)}: '{column}' is empty throughout. Check {binding}."
                )


def _distinct_labels(records: Records) -> tuple[list[str], np.ndarray]:
    """As they are written, and for each record which of them it has."""

    def build(draft: cache.Draft) -> dict[str, Any]:
        codes: dict[str, int] = {}
        for block in records.blocks():
            found = [codes.setdefault(label, len(codes)) for _, label in block.values()]
            draft("codes", np.array(found, np.int32))
        return {"written": list(codes)}

    entry = cache.cached("labels", None, build, within=records.entry)
    return entry.facts["written"], entry.arrays["codes"]


def _sources(
    data: Prepared,
    sequences: Sequences,
    buckets: Sequence[int],
    batch: Callable[[np.ndarray, int], Examples],
) -> tuple[Padded, Padded | None, Padded | None]:
    """To train on, to evaluate on, and both as one if they came as one."""
    lengths, held_out = sequences.lengths.max(1), np.asarray(data.arrays["held_out"])

    def source(members: np.ndarray) -> Padded:
        return Padded(lengths[members], buckets, lambda rows, width: batch(members[rows], width))

    whole = source(np.arange(len(lengths)))
    if held_out.all() or not held_out.any():
        return whole, None, whole
    train, evaluation = (source(np.flatnonzero(part)) for part in (~held_out, held_out))
    return train, evaluation, whole if data.facts["is_one_split"] else None


def _listed(blocks: Iterator[Sequence[Any]]) -> Iterator[str]:
    """The inside of `ascii` of one long list, in parts."""
    return (", " * bool(n) + ascii(list(block))[1:-1] for n, block in enumerate(blocks))


def _fingerprint(
    records: Records,
    held_out: np.ndarray,
    contents: Callable[[], Iterator[str]],
    tokenizer: Tokenizer,
    kept: Artifacts,
    names: Artifacts | None,
) -> str:
    """`indexed.fingerprint` of the split, the `contents` and the vocabulary, taken in parts.
    Stored runs compare theirs with it."""

    def build(draft: cache.Draft) -> dict[str, Any]:
        digest = hashlib.sha256(f"bool{held_out.shape}".encode() + held_out.tobytes())
        digest.update(f"uint8({sum(map(len, contents()))},)".encode())
        for part in contents():
            digest.update(part.encode())
        for content in kept.values():
            digest.update(f"uint8({len(content)},)".encode() + content)
        is_words = isinstance(tokenizer, SentencePiece) and tokenizer.algorithm == "word"
        if is_words and any(b"\n" in block.content for block in records.blocks()):
            digest.update(b"Release 0.1 joined words across line breaks.")
        return {"fingerprint": digest.hexdigest()[:16]}

    learnt = kept.get(tokenizer.file_name, b"")
    how = "fingerprint", names
    return tokenising.cached(tokenizer, learnt, records.entry, how, build).facts["fingerprint"]
