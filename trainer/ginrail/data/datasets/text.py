"""Running text, cut into windows for a language model."""

import sysconfig
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ginrail.data.formats import files, layout, stored_arrays, tfds, token_files
from ginrail.data.formats.layout import Division
from ginrail.data.formats.records.tables import Column
from ginrail.data.interface import DataSpec
from ginrail.data.lazy_tensorflow import tensorflow
from ginrail.data.loading.batches import Batch, blank_tokens
from ginrail.data.loading.indexed import Examples, Indexed
from ginrail.data.loading.sources import Splits
from ginrail.data.preparation import documents, prepared, tokenising
from ginrail.data.preparation.corpus import Corpus
from ginrail.data.preparation.prepared import Prepared
from ginrail.data.preparation.statistics import Findings
from ginrail.data.tokenizers import Artifacts, Bytes, PretrainedTokenizer, Tokenizer, vocabulary_for
from ginrail.errors import UsageError
from ginrail.paths import as_path, names_in
from ginrail.ranges import Count, DataPath

_BYTES = Bytes()


@dataclass(frozen=True)
class Text:
    """Running text, as windows of tokens [batch, seq_len], each with the tokens that follow as its
    target.

    Args:
        path: a file, a folder, a glob or `tfds:NAME`. None is Python's standard library.
        seq_len: the tokens in a window.
        eval_path: other files to evaluate on.
        eval_split: the split to evaluate on, such as `'test'` or `'train[90%:]'`. By default the
            data's own held-out split, or else the last 10%.
        text_column: the column to read from tables.
        tokenizer: turns text into tokens.
        encoding: of the files, such as `'cp1252'`, in place of the one that is detected.
        raw: takes files byte for byte.
        pack: gives the model a second input that numbers the documents in each window, and scores
            no target across the end of one.
        token_type: of `.bin` files of tokens, which like `.npy` ones are used as given.
    """

    path: DataPath | None = None
    seq_len: Count = 1024
    eval_path: DataPath | None = None
    eval_split: str | None = None
    text_column: Column = "text"
    tokenizer: Tokenizer = _BYTES
    encoding: str | None = None
    raw: bool = False
    pack: bool = False
    token_type: Literal["uint16", "uint32"] = "uint16"

    @property
    def spec(self) -> DataSpec:
        inputs = ("input", "documents") if self.pack else ("input",)
        return DataSpec(
            "language modelling", self.tokenizer, self.seq_len, inputs, blank_batch=self.blank_batch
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

        def windows(split: int, start: int = 0, stop: int | None = None) -> _Windows:
            ends = np.asarray(data.arrays[f"ends{split}"]) if self.pack else None
            tokens = data.arrays[f"tokens{split}"][start:stop]
            return _Windows(tokens, self.seq_len, name, ends, start)

        sources: Any = windows(0, stop=(cut := data.facts["cut"])), windows(0, cut), windows(0)
        sources = (windows(0), windows(1), None) if cut is None else sources
        return data.splits(name, sources, self.spec.inputs if self.pack else "input", "tokens")

    def blank_batch(self) -> Batch:
        """One example of the right shapes, without reading anything."""
        return blank_tokens(self.seq_len, len(self.spec.inputs))

    @property
    def _name(self) -> str:
        return self.path or "Python's standard library"

    def _to_stream(self) -> tfds.Dataset | None:
        is_plain = self.tokenizer == _BYTES and not self.pack and not self.eval_path
        dataset = tfds.find(self.path, self.eval_split) if self.path and is_plain else None
        return dataset if dataset and dataset.is_streamed else None

    def _to_arrays(self, kept: Artifacts) -> Prepared:
        if self._to_stream():
            raise UsageError(f"{self.path} is streamed as it is, and needs no preparing.")

        def in_files(name: str, found: Any) -> documents.Documents:
            return documents.in_files(name, found, self.text_column, self.encoding, self.raw)

        findings, summary, held_out = Findings(), "", []
        if self.eval_path:
            held_out = self._usable(files.unpacked_at(self.eval_path))
        if self.path and (dataset := tfds.find(self.path, self.eval_split)):
            parts = [documents.in_tfds(dataset, x, self.text_column) for x in dataset.splits]
        elif self.path:
            division = self._division(self.path)
            findings = Findings(division.notes("Text"), division.details())
            division = division._replace(held_out=held_out or division.held_out)
            summary = f", {division._replace(found=[*division.found, *held_out]).summary()}"
            if not self.raw and token_files.has_tokens(division.train[0]):
                return self._of_tokens(division, kept, findings, summary)
            parts = [in_files(str(as_path(self.path)), division.train)]
            if division.held_out:
                parts.append(in_files(f"{as_path(self.path)} {division.origin}", division.held_out))
        else:
            # Its top-level modules: some 4.5 MB that every machine has.
            library = as_path(sysconfig.get_path("stdlib"))
            parts = [
                in_files(
                    f"{library}/*.py", [library / x for x in names_in(library) if x.endswith(".py")]
                )
            ]
        if self.eval_path:
            parts[1:] = [in_files(str(as_path(self.eval_path)), held_out)]
        return self._of_text(list(map(Corpus.of, parts)), kept, findings, summary)

    def _usable(self, found: list[files.File]) -> list[files.File]:
        """Beside tokens or records lie files that describe them."""
        if self.raw:
            return found
        if tokens := list(filter(token_files.has_tokens, found)):
            return tokens
        if columnar := [file for file in found if files.ending(file) in layout.COLUMNAR]:
            return columnar
        data = [file for file in found if not layout.is_metadata(file)]
        is_records = all(files.ending(file) in documents.ONLY_RECORDS for file in data)
        return data if data and (is_records or self.text_column != "text") else found

    def _division(self, path: str) -> Division:
        found = files.unpacked_at(path)
        usable = self._usable(found)
        is_text = files.ending(usable[0]) not in (*layout.COLUMNAR, "bin", "npy")
        if self.eval_split or not is_text or layout.has_only_splits(usable):
            return layout.divided(found, self.eval_split, usable if usable != found else None)
        return Division(found, usable)

    def _of_text(
        self, corpora: list[Corpus], kept: Artifacts, findings: Findings, summary: str
    ) -> Prepared:
        for corpus, origin in zip(
            corpora, [self._name, self.eval_path or self._name], strict=False
        ):
            if len(corpus.tokens) < 2:
                raise UsageError(f"{origin}:1: The text is empty, or nearly. Give more of it.")
        first, is_split = corpora[0], len(corpora) > 1
        stop = len(first.tokens) if is_split else first.tenth
        _, kept = vocabulary_for(self.tokenizer, kept, lambda: first.learn(self.tokenizer, stop))
        if self.tokenizer != _BYTES:
            learnt = kept.get(self.tokenizer.file_name, b"")
            corpora = [corpus.tokenised(self.tokenizer, learnt) for corpus in corpora]
        cut, sizes = _sizes([corpus.tokens for corpus in corpora], corpora[0].tenth)
        findings.notes += [note for corpus in corpora for note in corpus.entry.facts["notes"]]
        findings.lengths(
            np.diff(corpora[0].ends, prepend=0), f"{len(corpora[0].ends):,} document(s) of "
        )
        if tokenising.unknown_token(self.tokenizer) >= 0:
            counts = [corpus.entry.facts["unknown"] for corpus in corpora]
            unknown = list(map(sum, counts)) if is_split else counts[0]
            findings.unknown(self.tokenizer, *zip(unknown, sizes, strict=True))
        return Prepared(
            {
                f"{x}{n}": c.entry.arrays[x]
                for n, c in enumerate(corpora)
                for x in ("tokens", "ends")
            },
            "-".join(corpus.entry.digest for corpus in corpora),
            f"{sizes[0]:,} tokens and {sizes[1]:,} held out{summary}",
            kept,
            [corpus.extent() for corpus in corpora],
            findings,
            {"cut": cut},
        )

    def _of_tokens(
        self, division: Division, kept: Artifacts, findings: Findings, summary: str
    ) -> Prepared:
        def learn() -> bytes:
            if not isinstance(self.tokenizer, PretrainedTokenizer):
                raise UsageError(
                    f"Text.tokenizer can't learn from {self._name}, which has tokens. Unset it, "
                    "or name the PretrainedTokenizer that made them."
                )
            return self.tokenizer.learn([])

        groups = [group for group in (division.train, division.held_out) if group]
        if self.text_column != "text" or not all(token_files.has_tokens(x[0]) for x in groups):
            raise UsageError(f"{self._name} has tokens. Unset Text.text_column and Text.eval_path.")
        parts = [token_files.read(group, self.token_type) for group in groups]
        if any(len(part.tokens) < 2 for part in parts):
            raise UsageError(f"{self._name} has a split with too few tokens. Give more data.")
        cut, sizes = _sizes([part.tokens for part in parts], len(parts[0].tokens) * 9 // 10)
        findings.details["tokens"] = f"up to {max(part.highest for part in parts):,}"
        return Prepared(
            {f"tokens{number}": part.tokens for number, part in enumerate(parts)},
            "-".join(part.digest for part in parts),
            f"{sizes[0]:,} tokens and {sizes[1]:,} held out{summary}",
            vocabulary_for(self.tokenizer, kept, learn)[1],
            [prepared.unplaced(self._name, "token", x.lowest, x.highest) for x in parts],
            findings,
            {"cut": cut},
        )

    def _streamed(self, dataset: tfds.Dataset) -> Splits:
        """With no copy in the cache, since such a data set may be far bigger than the disk."""
        tf, column = tensorflow(), str(self.text_column)
        dataset.feature("Text.text_column", column)

        def to_bytes(record: Any) -> Any:
            return tf.io.decode_raw(record[column] + "\n", tf.uint8)

        def to_window(previous: Any, target: Any) -> tuple[Any, Any]:
            count = tf.shape(target)[0]
            window = tf.pad(tf.concat([previous, target], 0), [[0, self.seq_len - count]])
            return target[-1:], {"window": window, "count": count}

        def to_windows(records: Any) -> Any:
            targets = records.map(to_bytes).rebatch(self.seq_len)
            return targets.scan(tf.constant([ord("\n")], tf.uint8), to_window)

        def decode(record: Any) -> tuple[Any, Any]:
            mask = tf.range(self.seq_len) < record["count"]
            return {"input": record["window"][:-1], "mask": mask}, record["window"][1:]

        return dataset.described(*(dataset.stream(s, to_windows, decode) for s in dataset.splits))


def _sizes(splits: list[Any], tenth: int) -> tuple[int | None, list[int]]:
    """Where a lone split is cut in two, and the tokens to train on and to hold out."""
    if len(splits) > 1:
        return None, list(map(len, splits))
    cut = min(tenth, len(splits[0]) - 2)
    return cut, [cut, len(splits[0]) - cut]


@dataclass(frozen=True)
class _Windows(Indexed):
    """In evaluation, every token but the first is a target once. In training, each epoch moves
    the windows' edges."""

    tokens: Any
    length: int
    name: str
    # To keep documents apart: where they end, counted from `offset` tokens before the first.
    ends: np.ndarray | None
    offset: int

    def count(self, training: bool) -> int:
        targets = len(self.tokens) - 1
        if not training:
            return -(-targets // self.length)
        if targets < self.length:
            raise UsageError(
                f"{self.name}:1: It has {len(self.tokens):,} tokens to train on, and one window "
                f"needs {self.length + 1:,}. Give more text, or a lower --gin.SEQ_LEN."
            )
        return max(1, (targets - self.length + 1) // self.length)

    def read(self, indices: np.ndarray, epoch_seed: tuple[int, int] | None) -> Examples:
        starts = indices.astype(np.int64) * self.length
        if epoch_seed is not None:
            room = len(self.tokens) - self.count(training=True) * self.length
            starts += np.random.default_rng([*epoch_seed, 1]).integers(room)
        where = starts[:, None] + np.arange(self.length + 1)
        window = np.empty(where.shape, np.int32)
        found = stored_arrays.spans(self.tokens, starts, starts + self.length + 1)
        for row, tokens in zip(window, found, strict=True):
            row[: len(tokens)], row[len(tokens) :] = tokens, tokens[-1]
        features: dict[str, Any] = {
            "input": window[:, :-1],
            "mask": where[:, 1:] < len(self.tokens),
        }
        if self.ends is not None:
            numbers = np.searchsorted(self.ends, where + self.offset, side="right")
            features["documents"] = (numbers[:, :-1] - numbers[:, :1] + 1).astype(np.int32)
            features["mask"] &= numbers[:, 1:] == numbers[:, :-1]
        return features, window[:, 1:]
