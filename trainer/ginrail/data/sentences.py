"""Data sets of short texts: translations, and labelled text."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from etils import epath

from ginrail.data import files, labels, tables, tfds
from ginrail.data.indexed import Examples, fingerprint
from ginrail.data.padded import Padded, pad
from ginrail.data.sources import Extent, Splits
from ginrail.data.tables import Columns, Row
from ginrail.data.text_files import TextReader
from ginrail.data.tokenizers import (
    END,
    PADDING,
    Kept,
    SentencePiece,
    Tokenizer,
    Vocabulary,
    vocabulary_for,
)
from ginrail.errors import UsageError
from ginrail.ranges import Count, DataPath

_PIECES = SentencePiece()


@dataclass(frozen=True)
class ParallelText:
    """A folder with train.SOURCE and train.TARGET, line for line, or tables with those columns.

    The inputs are the source's tokens and the target's, shifted right. Both end with token 1, and
    share one vocabulary. Sentences are cut at `max_len` tokens.
    """

    path: DataPath
    source: str = "en"
    target: str = "de"
    eval_split: str | None = None
    tokenizer: Tokenizer = _PIECES
    length_buckets: Sequence[Count] = (16, 32, 64)
    max_len: Count = 128
    encoding: str | None = None

    def load(self, kept: Kept | None = None) -> Splits:
        reader = TextReader("ParallelText", self.encoding)
        rows, held_out, origin = self._rows(reader)
        texts = [text for row in itertools.compress(rows, ~held_out) for text in row.values]
        vocabulary, kept = vocabulary_for(
            self.tokenizer, kept or {}, lambda: self.tokenizer.learn(texts)
        )
        tokens = [[self.tokens_of(text, vocabulary) for text in row.values] for row in rows]

        def batch(indices: np.ndarray, width: int) -> Examples:
            source, target = (pad([tokens[i][side] for i in indices], width) for side in (0, 1))
            shifted = np.pad(target[:, :-1], [(0, 0), (1, 0)], constant_values=END)
            return {"source": source, "shifted": shifted, "mask": target != PADDING}, target

        lengths = np.array([max(map(len, pair)) for pair in tokens])
        train, evaluation, whole = _sources(lengths, held_out, origin, self.length_buckets, batch)
        return Splits(
            train,
            evaluation,
            ("source", "shifted"),
            _fingerprint([row.values for row in rows], held_out, kept),
            f"{self.path}, {sum(~held_out):,} pairs and {sum(held_out):,} held out ({origin})",
            whole,
            unit="tokens",
            kept=kept,
            extents=[_extent([a + b for a, b in tokens], rows)],
            notes=reader.notes,
        )

    def tokens_of(self, text: str, vocabulary: Vocabulary) -> list[int]:
        return [*vocabulary.encode(text)[: self.max_len - 1], END]

    def held_out_pairs(self) -> list[tuple[str, ...]]:
        """The sentences to evaluate on, each with its translation."""
        rows, held_out, _ = self._rows(TextReader("ParallelText", self.encoding))
        return [row.values for row in itertools.compress(rows, held_out)]

    def _rows(self, reader: TextReader) -> tuple[list[Row], np.ndarray, str]:
        columns = {"ParallelText.source": self.source, "ParallelText.target": self.target}

        def read(found: Sequence[epath.Path]) -> Iterator[Row]:
            if all(files.ending(file) in tables.ENDINGS for file in found):
                return itertools.chain(*(tables.rows(file, columns, reader) for file in found))
            return itertools.chain(*(_aligned(*pair, reader) for pair in self._paired(found)))

        rows, count, origin = _read(self.path, self.eval_split, columns, read)
        return rows, np.arange(len(rows)) >= (count or len(rows) * 9 // 10), origin

    def _paired(self, found: Sequence[epath.Path]) -> Iterator[tuple[epath.Path, epath.Path]]:
        by_name = {(file.parent, files.unzipped_name(file)): file for file in found}
        ends = [f".{side.lower()}" for side in (self.source, self.target)]
        stems = {
            (at, name.removesuffix(e)) for at, name in by_name for e in ends if name.endswith(e)
        }
        for folder, stem in sorted(stems) or [(found[0].parent, "train")]:
            for end in ends:
                if (folder, stem + end) not in by_name:
                    raise UsageError(
                        f"{folder} has no file {stem}{end} among "
                        f"{', '.join(file.name for file in found[:8])}. Give --data a folder with "
                        "both sides, whose endings are ParallelText.source and .target."
                    )
            yield by_name[folder, stem + ends[0]], by_name[folder, stem + ends[1]]


@dataclass(frozen=True)
class LabelledText:
    """Texts and their classes, as numbers or names: one file, or a folder with train.* in it.

    A file is CSV, TSV, JSON Lines, or lines of a class number, a space and a text. The input is the
    text's tokens, cut at `max_len` and padded with 0.
    """

    path: DataPath
    eval_split: str | None = None
    text_column: str = "text"
    label_column: str = "label"
    tokenizer: Tokenizer = _PIECES
    length_buckets: Sequence[Count] = (16, 32, 64)
    max_len: Count = 256
    encoding: str | None = None

    def load(self, kept: Kept | None = None) -> Splits:
        reader = TextReader("LabelledText", self.encoding)
        columns = {
            "LabelledText.text_column": self.text_column,
            "LabelledText.label_column": self.label_column,
        }

        def read(found: Sequence[epath.Path]) -> Iterator[Row]:
            return itertools.chain(*(_labelled(file, columns, reader) for file in found))

        rows, count, origin = _read(self.path, self.eval_split, columns, read)
        texts, names = zip(*(row.values for row in rows), strict=True)
        classes, kept_names = labels.numbered(names, lambda index: rows[index].where, kept or {})
        held_out = np.arange(len(rows)) >= count if count else labels.last_tenth(classes)
        training = list(itertools.compress(texts, ~held_out))
        vocabulary, kept = vocabulary_for(
            self.tokenizer, kept or {}, lambda: self.tokenizer.learn(training)
        )
        tokens = [self.tokens_of(text, vocabulary) for text in texts]

        def batch(indices: np.ndarray, width: int) -> Examples:
            return {"input": pad([tokens[i] for i in indices], width)}, classes[indices]

        lengths = np.array(list(map(len, tokens)))
        train, evaluation, whole = _sources(lengths, held_out, origin, self.length_buckets, batch)
        return Splits(
            train,
            evaluation,
            "input",
            _fingerprint([texts, classes.tolist()], held_out, kept),
            f"{self.path}, {len(training):,} texts and {sum(held_out):,} held out ({origin})",
            whole,
            kept={**kept, **kept_names},
            extents=[_extent(tokens, rows), labels.extent(classes, lambda i: rows[i].where)],
            notes=[*reader.notes, *labels.look_alikes(kept_names)],
        )

    def tokens_of(self, text: str, vocabulary: Vocabulary) -> list[int]:
        return vocabulary.encode(text)[: self.max_len] or [END]


def _read(
    path: str,
    eval_split: str | None,
    columns: Columns,
    read: Callable[[Sequence[epath.Path]], Iterator[Row]],
) -> tuple[list[Row], int | None, str]:
    """All rows; how many of them are to train on, if the data says; and what the others are."""
    if dataset := tfds.find(path, eval_split):
        parts = {str(split): dataset.rows(split, columns) for split in dataset.splits}
        origin = dataset.origin
    else:
        *found, origin = files.divided(files.files_at(path), eval_split)
        parts = {str(part[0]): read(part) for part in found if part}
    rows: list[Row] = []
    counts = []
    for name, part in parts.items():
        before = len(rows)
        rows += (Row(where, tuple(map(str.strip, values))) for where, values in part)
        if len(rows) == before:
            raise UsageError(f"{name}:1: The data is empty. Add examples, or name other data.")
        for place, (binding, column) in enumerate(columns.items()):
            if not any(row.values[place] for row in rows[before:]):
                raise UsageError(
                    f"{rows[before].where}: '{column}' is empty throughout. Check {binding}."
                )
        counts.append(len(rows))
    return rows, counts[0] if len(counts) > 1 else None, origin


def _aligned(source: epath.Path, target: epath.Path, reader: TextReader) -> Iterator[Row]:
    sides = [[(n, line.strip()) for n, line in reader.lines(file)] for file in (source, target)]
    for side in sides:
        while side and not side[-1][1]:
            side.pop()
    filled = [[item for item in side if item[1]] for side in sides]
    if len(sides[0]) != len(sides[1]) and len(filled[0]) != len(filled[1]):
        longer = source if len(sides[0]) > len(sides[1]) else target
        raise UsageError(
            f"{longer}:{min(map(len, sides)) + 1}: {source.name} has {len(sides[0]):,} lines and "
            f"{target.name} {len(sides[1]):,}. They must match line for line."
        )
    for (line, a), (_, b) in zip(
        *(filled if len(filled[0]) == len(filled[1]) else sides), strict=True
    ):
        if a or b:
            yield Row(f"{source}:{line}", (a, b))


def _labelled(file: epath.Path, columns: Columns, reader: TextReader) -> Iterator[Row]:
    first = next((line for _, line in reader.lines(file) if line.strip()), "")
    is_lines = files.ending(file) not in tables.ENDINGS and re.match(r"\s*\d+\s", first)
    if not is_lines or tables.has_columns(file, columns, reader):
        yield from tables.rows(file, columns, reader)
        return
    for number, line in reader.lines(file):
        if line.strip():
            label, *text = line.split(maxsplit=1)
            if not label.isdecimal():
                raise UsageError(
                    f"{file}:{number}: Start each line with its class, a number from 0."
                )
            yield Row(f"{file}:{number}", ("".join(text), label))


def _sources(
    lengths: np.ndarray,
    held_out: np.ndarray,
    origin: str,
    buckets: Sequence[int],
    batch: Callable[[np.ndarray, int], Examples],
) -> tuple[Padded, Padded | None, Padded | None]:
    """To train on, to evaluate on, and both as one if they came as one."""

    def source(members: np.ndarray) -> Padded:
        return Padded(lengths[members], buckets, lambda rows, width: batch(members[rows], width))

    whole = source(np.arange(len(lengths)))
    if held_out.all() or not held_out.any():
        return whole, None, whole
    train, evaluation = (source(np.flatnonzero(part)) for part in (~held_out, held_out))
    return train, evaluation, whole if origin == files.LAST_TENTH else None


def _extent(tokens: Sequence[Sequence[int]], rows: Sequence[Row]) -> Extent:
    highest = np.array(list(map(max, tokens)))
    return labels.extent(highest, lambda index: rows[index].where)._replace(kind="token")


def _fingerprint(contents: object, held_out: np.ndarray, kept: Kept) -> str:
    parts = [ascii(contents).encode(), *kept.values()]
    return fingerprint([held_out, *(np.frombuffer(part, np.uint8) for part in parts)])
