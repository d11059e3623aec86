"""Records of a few texts each in the cache, in two stages: UTF-8, then a vocabulary's tokens."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ginrail.base.errors import UsageError
from ginrail.data.formats import cache, files, layout, parts, tfds
from ginrail.data.formats.records import tables
from ginrail.data.formats.records.tables import TextRecord
from ginrail.data.formats.text_files import TextReader
from ginrail.data.loading import stored_arrays
from ginrail.data.loading.indexed import fingerprint
from ginrail.data.loading.sources import IN_USE, Side
from ginrail.data.preparation import splitting, tokenising
from ginrail.data.preparation.findings import Findings
from ginrail.data.preparation.record_files import Read, RecordFiles
from ginrail.data.preparation.tokenising import Trained
from ginrail.data.tokenizers import Artifacts, Tokenizer, Vocabulary

# From a vocabulary and some records' texts to rows for each array.
Encode = Callable[[Vocabulary, list[tuple[str, ...]]], dict[str, np.ndarray]]
# From a record's texts to what the model is asked: records that agree in it fall on one side.
Asked = Callable[[tuple[str, ...]], str]


class Block(NamedTuple):
    """Consecutive records, from number `first`. `ends` is [records, texts]."""

    first: int
    content: bytes
    ends: np.ndarray
    stop: int

    def values(self) -> list[tuple[str, ...]]:
        edges = itertools.pairwise([0, *self.ends.ravel().tolist()])
        texts = (self.content[start:stop].decode() for start, stop in edges)
        return list(zip(*[texts] * self.ends.shape[1], strict=True))


class _Part(NamedTuple):
    """Consecutive records, from number `first`. They lie in the `text` from `start` on."""

    first: int
    text: Any
    start: int
    ends: np.ndarray

    @property
    def size(self) -> int:
        return int(self.ends[-1, -1]) - self.start

    def jobs(self) -> Iterator[Block]:
        last, first, start = np.ascontiguousarray(self.ends[:, -1]), 0, self.start
        scan = stored_arrays.Scan(self.text[: self.start + self.size])
        while first < len(last):
            stop = max(first + 1, int(np.searchsorted(last, start + tokenising.JOB_BYTES)))
            content = scan(start, end := int(last[stop - 1])).tobytes()
            ends = self.ends[first:stop] - start
            yield Block(self.first + first, content, ends, end - self.start)
            first, start = stop, end


@dataclass(frozen=True)
class Records:
    """The records of the training files, then those named for validation, then those for test."""

    entry: cache.Entry
    reads: Sequence[tuple[Side, Read]]
    origin: str
    division: layout.Division | None
    notes: list[str]
    split_by: layout.SplitBy
    has_open_questions: bool
    # By default, a record's first text.
    asked: Asked | None = None

    @classmethod
    def of(cls, data: Any, source: RecordFiles) -> "Records":
        """For a data set with the fields `path`, `eval_split` and `split_by`."""
        reader, division, reads = source.reader, None, list[tuple[Side, Read]]()
        if dataset := tfds.find(data.path, data.eval_split, data.split_by):
            splits, origin, stamps = dataset.by_side, dataset.origin, dataset.stamp
            reads += ((x, functools.partial(source.in_tfds, dataset, y)) for x, y in splits.items())
            names = {side: str(split) for side, split in splits.items()}
        else:
            division = source.divided(files.unpacked_at(data.path), data.eval_split, data.split_by)
            groups, origin = division.by_side, division.origin
            for side, group in groups.items():
                try:
                    reads += ((side, read) for read in source.reads(group))
                except UsageError:
                    if side != Side.TEST:  # That may be sources without their translations.
                        raise
            stamps = [(side, cache.stamps(group)) for side, group in groups.items()]
            names = {side: str(group[0]) for side, group in groups.items()}
        name = reader.key, names[Side.TRAIN], origin, source.columns, data.path, data.split_by
        build = functools.partial(_write, reads, reader)
        entry = cache.cached(name, (stamps, source), build)
        notes = division.notes(reader.owner) if division else []
        for side in (side for side in names if not entry.facts["counts"][side]):
            if side != Side.TEST:
                raise UsageError(
                    f"{names[side]}:1: The data is empty. Add examples, or name other data."
                )
            notes.append(f"{names[side]} has no answers to score, so there are no test/ figures.")
            division = division and division._replace(test=())
        notes = list(dict.fromkeys([*notes, *reader.notes, *entry.notes]))
        return cls(entry, reads, origin, division, notes, data.split_by, source.HAS_OPEN_QUESTIONS)

    def __len__(self) -> int:
        return len(self.entry.arrays["ends"])

    @property
    def counts(self) -> list[int]:
        """How many records lie in the files that are named for each `Side`."""
        return self.entry.facts["counts"]

    @property
    def named(self) -> np.ndarray:
        """The `Side` that each record's file is named for."""
        return np.repeat(np.array(IN_USE, np.uint8), self.counts)

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """A hash of what each record asks, or of all of it, if that has many right answers."""

        def build(draft: cache.Draft) -> None:
            for values in map(Block.values, draft.steps(self.blocks())):
                asked = map(self.asked, values) if self.asked else (x[0] for x in values)
                draft.append("asked", splitting.keys_of(asked))
                draft.append("all", splitting.keys_of(map("\0".join, values)))

        found = cache.cached(("keys", bool(self.asked)), None, build, self.entry).loaded()
        if not self.has_open_questions:
            return found["asked"]
        return splitting.unless_open(found["asked"], found["all"])

    def sides(self, classes: np.ndarray | None = None) -> np.ndarray:
        """The `Side` of each record. Every one of the `classes` is trained on."""
        named, count = self.named, self.counts[Side.TRAIN]
        if self.origin == layout.LAST_TENTH and not self.counts[Side.VALIDATION]:
            of_class = np.zeros(count, int) if classes is None else classes[:count]
            named[:count] = splitting.last_tenth(of_class)
        if self.split_by == "position":
            return named
        return splitting.sides_of(self.keys, named, self.sizes().sum(1), classes)

    def identity(self, sides: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """The arrays and the facts from which `Prepared.splits` makes an inventory."""
        contents = fingerprint([self.entry.digest, sides])
        facts = {"contents": contents, "is_one_split": self.counts[Side.TRAIN] == len(self)}
        facts["is_carved"] = not self.counts[Side.VALIDATION]
        return {"keys": self.keys, "sides": sides}, facts

    def summary(self, sides: np.ndarray, kind: str, is_used: Any = True) -> str:
        used = sides[np.broadcast_to(is_used, len(sides))]
        files = f", {self.division.summary()}" if self.division else ""
        return splitting.counted(used, kind, self.origin) + files

    def findings(self) -> Findings:
        return Findings(self.notes, self.division.details() if self.division else None)

    def where(self, index: int) -> str:
        """It reads the files again, since only a mistake needs this."""
        rows = itertools.chain.from_iterable(read() for _, read in self.reads)
        return next(itertools.islice(rows, index, None)).where

    def sizes(self) -> np.ndarray:
        """In bytes, [records, texts]."""
        return np.diff(self._ends.ravel(), prepend=0).reshape(self._ends.shape)

    def blocks(self) -> Iterator[Block]:
        return self._part(slice(0, len(self))).jobs()

    def trained(
        self,
        tokenizer: Tokenizer,
        artifacts: Artifacts,
        held_out: np.ndarray,
        texts_of: Callable[[tuple[str, ...]], Iterable[str]],
    ) -> Trained:
        def texts() -> list[str]:
            sizes = self.sizes().sum(1) * ~held_out
            share = min(1, tokenising.SAMPLE_BYTES / max(1, sizes.sum()))
            # At random, since a fixed stride could follow a pattern in the file.
            is_taken = ~held_out & (np.random.default_rng(0).random(len(self)) < share)
            chosen = (itertools.compress(x.values(), is_taken[x.first :]) for x in self.blocks())
            return [text for block in chosen for values in block for text in texts_of(values)]

        return Trained.on(self.entry, "train", texts, tokenizer, artifacts)

    def tokenised(self, trained: Trained, encode: Encode) -> cache.Entry:
        """`encode` is a frozen dataclass, so that it names the entry and can go to a worker."""

        def write(draft: cache.Draft, arrays: dict[str, np.ndarray]) -> None:
            for name, rows in arrays.items():
                draft.append(name, rows)

        stretches = list(map(self._part, parts.slices_of(self._ends[:, -1])))
        try:
            entries = trained.tokenised(self.entry, stretches, _EncodeBlock(encode), write)
        except _BadRecord as error:
            index, reason = error.args
            raise UsageError(f"{self.where(index)}: {reason}") from None
        return parts.as_one(entries)

    def _part(self, rows: slice) -> _Part:
        start = int(self._ends[rows.start - 1, -1]) if rows.start else 0
        return _Part(rows.start, self.entry.arrays["text"], start, self._ends[rows])

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        return np.asarray(self.entry.arrays["ends"])


class Sequences:
    """Tokenised records, of which only the lengths are held in memory."""

    def __init__(self, arrays: dict[str, Any]) -> None:
        self._arrays, self.lengths = arrays, np.asarray(arrays["lengths"])
        self._edges = np.concatenate([[0], self.lengths.sum(1).cumsum()])

    def read(self, name: str, indices: np.ndarray) -> list[np.ndarray]:
        """From an array with a row for each token."""
        starts, stops = self._edges[indices], self._edges[indices + 1]
        return stored_arrays.spans(self._arrays[name], starts, stops)


def _write(reads: Sequence[tuple[Side, Read]], reader: TextReader, draft: cache.Draft) -> None:
    counts = draft.facts.setdefault("counts", [0] * len(IN_USE))
    with cache.progress("Reading the records", None, " records") as bar:
        for side, read in draft.steps(reads):
            try:
                if side != Side.TEST or any(map(_has_answer, read())):
                    counts[side] += _append(read(), draft, bar)
            except tables.MissingColumn as error:
                if side == Side.TRAIN:
                    raise
                if side == Side.VALIDATION:
                    raise UsageError(
                        f"{error}\nTo hold out other data, set {reader.owner}.eval_split = "
                        f"'{layout.PART_OF_TRAIN}'."
                    ) from None
            draft.take_notes(reader.notes)


def _has_answer(record: TextRecord) -> bool:
    return record.values[-1].strip() not in layout.HIDDEN


def _append(rows: Iterator[TextRecord], draft: cache.Draft, bar: Any) -> int:
    count = 0
    while some := list(itertools.islice(rows, 256)):
        texts = [text.strip().encode() for row in some for text in row.values]
        ends = draft.length("text") + np.cumsum(list(map(len, texts)), dtype=np.int64)
        draft.append("ends", ends.reshape(len(some), -1))
        draft.append("text", np.frombuffer(b"".join(texts), np.uint8))
        count += len(some)
        bar.update(len(some))
    return count


class _BadRecord(Exception):
    """Its arguments are the number of the first record that can't be encoded, and why."""


@dataclass(frozen=True)
class _EncodeBlock:
    encode: Encode

    def __call__(self, vocabulary: Vocabulary, block: Block) -> dict[str, np.ndarray]:
        try:
            return self.encode(vocabulary, block.values())
        except UsageError:
            for index, values in enumerate(block.values(), block.first):
                try:
                    self.encode(vocabulary, [values])
                except UsageError as error:
                    raise _BadRecord(index, str(error)) from None
            raise
