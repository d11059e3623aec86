"""Running text, cut into windows for a language model."""

import functools
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Le

from ginrail.base.errors import UsageError
from ginrail.base.paths import as_path, names_in
from ginrail.base.ranges import Count, DataPath, MayChange
from ginrail.base.stages import Staged, at_step, stages_of
from ginrail.data.datasets.windows import Gathered, Windows
from ginrail.data.formats import files, layout, tfds, token_files
from ginrail.data.formats.layout import Division, SplitBy
from ginrail.data.formats.records import tables
from ginrail.data.formats.records.tables import Column
from ginrail.data.formats.text_files import TextReader
from ginrail.data.interface import DataSpec
from ginrail.data.lazy_tensorflow import tensorflow
from ginrail.data.loading.batches import Batch, blank_tokens
from ginrail.data.loading.sorted_arrays import SortedArray
from ginrail.data.loading.sources import Side, Splits, TokenWatch
from ginrail.data.preparation import documents, passages, prepared, splitting
from ginrail.data.preparation.corpus import Corpus
from ginrail.data.preparation.documents import Documents
from ginrail.data.preparation.findings import MOST_UNKNOWN_TARGETS, Findings
from ginrail.data.preparation.prepared import Prepared
from ginrail.data.tokenizers import Artifacts, Bytes, PretrainedTokenizer, Tokenizer, vocabulary_for

_BYTES = Bytes()


@dataclass(frozen=True)
class Text:
    """Running text, as windows of tokens [batch, seq_len], each with the tokens that follow as its
    target.

    Args:
        path: a file, a folder, a glob or `tfds:NAME`. None is Python's standard library.
        seq_len: the tokens in a window. `{first step: length}` makes stages, of which evaluation
            takes the first.
        eval_path: other files to evaluate on.
        eval_split: the split to validate on, such as `'test'` or `'train[90%:]'`. By default the
            data's own for validation, or else a tenth of the training text, up to 10 MB.
        text_column: the column to read from tables.
        tokenizer: turns text into tokens.
        encoding: of the files, such as `'cp1252'`, in place of the one that is detected.
        raw: takes files byte for byte.
        pack: gives the model a second input that numbers the documents in each window, and scores
            no target across the end of one.
        token_type: of `.bin` files of tokens, which like `.npy` ones are used as given.
        split_by: `'content'` holds out documents by their hash, and the tail of a long one.
            `'position'` holds out the last tenth, and takes a test split for validation.
        normalize: whether to compose accents (NFC), and turn CRLF inside records into LF. By
            default, unless the tokenizer is pretrained.
        max_unknown: the share of the training tokens that may be unknown to the tokenizer. They
            are easy to predict, and so flatter the loss and the accuracy.
        legacy: as in stored runs of older formats: logs, and tables with no `text_column`, are
            plain text, an end token inside a file separates nothing, token files are hashed whole,
            and an epoch's order is held in memory.
    """

    path: DataPath | None = None
    seq_len: Staged[Count] = 1024
    eval_path: DataPath | None = None
    eval_split: str | None = None
    text_column: Column = "text"
    tokenizer: Tokenizer = _BYTES
    encoding: MayChange[str | None] = None
    raw: bool = False
    pack: bool = False
    token_type: Literal["uint16", "uint32"] = "uint16"
    split_by: SplitBy = "content"
    normalize: bool | None = None
    max_unknown: MayChange[Annotated[float, Ge(0), Le(1)]] = MOST_UNKNOWN_TARGETS
    legacy: bool = False

    @property
    def spec(self) -> DataSpec:
        inputs = ("input", "documents") if self.pack else ("input",)
        lengths = stages_of(self.seq_len, "Text.seq_len")
        return DataSpec(
            "language modelling",
            self.tokenizer,
            max(lengths.values()),
            inputs,
            blank_batch=self.blank_batch,
            stages=lengths if len(lengths) > 1 else None,
        )

    def load(self, kept: Artifacts | None = None) -> Splits:
        if self.raw and self.tokenizer != _BYTES:
            raise UsageError("Text.raw gives bytes, and needs no Text.tokenizer. Unset one.")
        if self.raw and self.text_column != "text":
            raise UsageError(
                "Text.raw takes whole files, and needs no Text.text_column. Unset one."
            )
        if self.eval_path and self.eval_split:
            raise UsageError(
                "Text.eval_path and Text.eval_split both say what to hold out. Unset one."
            )
        data = prepared.read(self, kept or {})
        if data is None and (dataset := self._to_stream()):
            return replace(self._streamed(dataset), unit="tokens")
        data, name = data or self._to_arrays(kept or {}), self._name
        if self.pack and "ends0" not in data.arrays:
            raise UsageError(f"Text.pack needs documents, and {name} has tokens alone. Unset it.")
        ends_of = functools.cache(data.sorted)

        def windows(side: int, start: int = 0, stop: int | None = None) -> Windows | None:
            if f"tokens{side}" not in data.arrays:
                return None
            ends = ends_of(f"ends{side}") if self.pack else None
            tokens = data.arrays[f"tokens{side}"][start:stop]
            return Windows(tokens, self.seq_len, name, ends, start, lists_order=self.legacy)

        cut, test = data.facts["cut"], windows(Side.TEST)
        validation = windows(Side.VALIDATION) or windows(Side.TRAIN, cut)
        both = None if cut is None or test else windows(Side.TRAIN)
        sources = windows(Side.TRAIN, stop=cut), validation, both, test

        def source_of(indices: np.ndarray) -> Windows:
            sides = [side for side in Side if f"tokens{side}" in data.arrays]
            rows = [(data.arrays[f"tokens{x}"], data.arrays[f"ends{x}"]) for x in sides]
            chosen = Gathered(rows, indices)
            ends = SortedArray.of(chosen.ends) if self.pack else None
            return Windows(chosen, self.seq_len, name, ends)

        inputs = self.spec.inputs if self.pack else "input"
        return data.splits(name, sources, inputs, "tokens", source_of)

    def blank_batch(self) -> Batch:
        """One example of the right shapes, without reading anything."""
        return blank_tokens(at_step(self.seq_len, 1), len(self.spec.inputs))

    @property
    def _name(self) -> str:
        return self.path or "Python's standard library"

    def _to_stream(self) -> tfds.Dataset | None:
        is_plain = self.tokenizer == _BYTES and not self.pack and not self.eval_path
        dataset = self._in_tfds() if is_plain else None
        return dataset if dataset and dataset.is_streamed else None

    def _in_tfds(self) -> tfds.Dataset | None:
        return tfds.find(self.path, self.eval_split, self.split_by) if self.path else None

    def _tail_start(self, length: int) -> int:
        most = splitting.MOST_TOKENS if self.split_by == "content" else length
        return splitting.tail_start(length, most)

    def _to_arrays(self, artifacts: Artifacts) -> Prepared:
        if self._to_stream():
            raise UsageError(f"{self.path} is streamed as it is, and needs no preparing.")

        def in_files(name: str, found: Any) -> Documents:
            return documents.in_files(name, found, self.text_column, reader, self.raw, self.legacy)

        reader, findings, summary, held_out = TextReader.of(self), Findings(), "", []
        if self.eval_path:
            held_out = self._usable(files.unpacked_at(self.eval_path, with_logs=self.legacy))
        if dataset := self._in_tfds():
            parts = {
                side: documents.in_tfds(dataset, split, self.text_column, reader)
                for side, split in dataset.by_side.items()
            }
        elif self.path:
            division = self._division(self.path, held_out)
            findings = Findings(division.notes("Text"), division.details())
            summary = f", {division.summary()}"
            named = division.by_side
            if not self.raw and token_files.has_tokens(division.train[0]):
                return self._of_tokens(named, artifacts, findings, summary)
            parts = {x: in_files(f"{as_path(self.path)} {x.name}", y) for x, y in named.items()}
        else:
            # Its top-level modules: some 4.5 MB that every machine has.
            library = as_path(sysconfig.get_path("stdlib"))
            modules = [library / x for x in names_in(library) if x.endswith(".py")]
            parts = {Side.TRAIN: in_files(f"{library}/*.py", modules)}
        if self.eval_path:
            parts[Side.VALIDATION] = in_files(str(as_path(self.eval_path)), held_out)
        return self._of_text(self._divided(parts), artifacts, findings, summary)

    def _usable(self, found: list[files.File]) -> list[files.File]:
        """Beside tokens or records lie files that describe them."""
        if self.raw:
            return found
        if tokens := token_files.among(found):
            return tokens
        if columnar := [file for file in found if files.ending(file) in layout.COLUMNAR]:
            return columnar
        data = [file for file in found if not layout.is_metadata(file)]
        endings = documents.ONLY_RECORDS if self.legacy else tables.ENDINGS
        is_records = all(files.ending(file) in endings for file in data)
        return data if data and (is_records or self.text_column != "text") else found

    def _division(self, path: str, held_out: list[files.File]) -> Division:
        """`held_out` are the files of `eval_path`."""
        found = files.unpacked_at(path, with_logs=self.legacy)
        if self.split_by == "content":
            taken = set(held_out)
            found = [file for file in found if file not in taken] or found
        usable = self._usable(found)
        is_text = files.ending(usable[0]) not in (*layout.COLUMNAR, "bin", "npy")
        if self.split_by == "content":
            division = layout.divided(found, self.eval_split, usable, self.split_by)
        elif self.eval_split or not is_text or layout.has_only_splits(usable):
            some = usable if usable != found else None
            division = layout.divided(found, self.eval_split, some, self.split_by)
        else:
            division = Division(found, usable)
        return division._replace(found=found + held_out, held_out=held_out or division.held_out)

    def _divided(self, parts: Mapping[Side, Documents]) -> dict[Side, Corpus]:
        corpora = {side: Corpus.of(parts[side], self._tail_start) for side in sorted(parts)}
        for side, corpus in corpora.items():
            if len(corpus.tokens) < 2:
                origin = self.eval_path if side == Side.VALIDATION else None
                text = f"{side.heading} text" if side else "text"
                raise UsageError(
                    f"{origin or self._name}:1: The {text} is empty, or nearly. Give more of it."
                )
        if self.split_by == "position":
            return corpora
        return passages.divided(corpora, self.eval_split == layout.LAST_TENTH)

    def _of_text(
        self, corpora: Mapping[Side, Corpus], artifacts: Artifacts, findings: Findings, summary: str
    ) -> Prepared:
        train = corpora[Side.TRAIN]
        stop = len(train.tokens) if Side.VALIDATION in corpora else train.tail
        trained = train.trained(self.tokenizer, artifacts, stop)
        if self.tokenizer != _BYTES:
            corpora = {side: x.tokenised(trained, self.legacy) for side, x in corpora.items()}
        train = corpora[Side.TRAIN]
        cut, sizes = _sizes({side: x.tokens for side, x in corpora.items()}, train.tail)
        findings.notes += dict.fromkeys(note for x in corpora.values() for note in x.notes)
        findings.lengths(np.diff(train.ends, prepend=0), f"{len(train.ends):,} document(s) of ")
        if trained.unknown >= 0:
            own, *others = (corpus.unknown for corpus in corpora.values())
            in_training = sum(own) if cut is None else own[0]
            held_out = sum(map(sum, [own, *others])) - in_training
            counts = (in_training, sizes[0]), (held_out, sum(sizes[1:]))
            findings.unknown(self.tokenizer, *counts, most=self.max_unknown)
        if findings.faults:  # Not only for a new run: it would flatter any evaluation.
            raise UsageError(f"{self._name}: {findings.faults[0]} Text.max_unknown sets the limit.")
        arrays: dict[str, Any] = {}
        for side, corpus in corpora.items():
            arrays |= {f"tokens{side}": corpus.tokens, f"ends{side}": corpus.ends}
        return Prepared(
            arrays | passages.inventory(corpora),
            "-".join(corpus.digest(self.legacy) for corpus in corpora.values()),
            _counted(sizes) + summary,
            trained.artifacts,
            [corpus.extent() for corpus in corpora.values()],
            findings,
            {"cut": cut, "is_carved": cut is not None},
        )

    def _of_tokens(
        self, named: Mapping[Side, Any], artifacts: Artifacts, findings: Findings, summary: str
    ) -> Prepared:
        def learn() -> bytes:
            if not isinstance(self.tokenizer, PretrainedTokenizer):
                raise UsageError(
                    f"Text.tokenizer can't learn from {self._name}, which has tokens. Unset it, "
                    "or name the PretrainedTokenizer that made them."
                )
            return self.tokenizer.learn([])

        has_tokens = all(token_files.has_tokens(group[0]) for group in named.values())
        if self.text_column != "text" or not has_tokens:
            raise UsageError(f"{self._name} has tokens. Unset Text.text_column and Text.eval_path.")
        watch = TokenWatch(self._name)
        parts = {
            side: token_files.read(group, self.token_type, watch, hash_all=self.legacy)
            for side, group in named.items()
        }
        if any(len(part.tokens) < 2 for part in parts.values()):
            raise UsageError(f"{self._name} has a split with too few tokens. Give more data.")
        digests = [part.digest for part in parts.values()]
        if self.split_by == "content" and digests[0] in digests[1:]:
            raise UsageError(
                f"{self._name}: The held-out tokens are the training ones. Give others."
            )
        tokens = {side: part.tokens for side, part in parts.items()}
        cut, sizes = _sizes(tokens, self._tail_start(len(tokens[Side.TRAIN])))
        findings.details["tokens"] = f"up to {watch.highest:,}"
        extent = prepared.unplaced(self._name, "token", watch.lowest, watch.highest)
        return Prepared(
            {f"tokens{side}": x for side, x in tokens.items()},
            "-".join(digests),
            _counted(sizes) + summary,
            vocabulary_for(self.tokenizer, artifacts, learn)[1],
            [extent._replace(watch=watch)],
            findings,
            {"cut": cut, "is_carved": cut is not None},
        )

    def _streamed(self, dataset: tfds.Dataset) -> Splits:
        """With no copy in the cache, since such a data set may be far bigger than the disk."""
        tf, column, length = tensorflow(), str(self.text_column), self.seq_len
        if not isinstance(length, int):
            raise UsageError(
                f"Text.seq_len has stages, but {self.path} is streamed, and so can't be cut anew. "
                "Give one length, or set Text.pack = True, which keeps a copy."
            )
        dataset.feature("Text.text_column", column)

        def to_bytes(record: Any) -> Any:
            return tf.io.decode_raw(record[column] + "\n", tf.uint8)

        def to_window(previous: Any, target: Any) -> tuple[Any, Any]:
            count = tf.shape(target)[0]
            window = tf.pad(tf.concat([previous, target], 0), [[0, length - count]])
            return target[-1:], {"window": window, "count": count}

        def to_windows(records: Any) -> Any:
            targets = records.map(to_bytes).rebatch(length)
            return targets.scan(tf.constant([ord("\n")], tf.uint8), to_window)

        def decode(record: Any) -> tuple[Any, Any]:
            mask = tf.range(length) < record["count"]
            return {"input": record["window"][:-1], "mask": mask}, record["window"][1:]

        splits = filter(None, [*dataset.splits, dataset.test])
        streams = (dataset.stream(x, to_windows, decode, asked=column) for x in splits)
        return dataset.described(*streams)


def _sizes(tokens: Mapping[Side, Any], tail: int) -> tuple[int | None, list[int]]:
    """Where the training tokens are cut in two, if they are, and how many each side has."""
    first, *others = map(len, tokens.values())
    if Side.VALIDATION in tokens:
        return None, [first, *others]
    cut = min(tail, first - 2)
    return cut, [cut, first - cut, *others]


def _counted(sizes: list[int]) -> str:
    test = f", {sizes[2]:,} to test" if sizes[2:] else ""
    return f"{sizes[0]:,} tokens and {sizes[1]:,} held out{test}"
