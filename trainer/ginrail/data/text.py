"""Running text, cut into windows for a language model."""

import sysconfig
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ginrail.data import documents, files, tfds
from ginrail.data.batches import Batch
from ginrail.data.corpus import Corpus
from ginrail.data.documents import Documents
from ginrail.data.indexed import Examples, Indexed
from ginrail.data.lazy_tensorflow import tensorflow
from ginrail.data.sources import Splits
from ginrail.data.tokenizers import Bytes, Kept, Tokenizer, vocabulary_for
from ginrail.errors import UsageError
from ginrail.paths import as_path
from ginrail.ranges import Count, DataPath

_BYTES = Bytes()


@dataclass(frozen=True)
class Text:
    """Windows of `seq_len` tokens, each with the tokens that follow as its target.

    `path` is a file, a folder, a glob or tfds:NAME; None is Python's standard library. The last
    10% is held out, unless there is an `eval_path` or a split to evaluate on. `raw` takes files
    byte for byte. With `pack`, a second input numbers the documents in each window, and no target
    lies across the end of one.
    """

    path: DataPath | None = None
    seq_len: Count = 1024
    eval_path: DataPath | None = None
    eval_split: str | None = None
    text_column: str = "text"
    tokenizer: Tokenizer = _BYTES
    encoding: str | None = None
    raw: bool = False
    pack: bool = False

    def load(self, kept: Kept | None = None) -> Splits:
        if self.raw and self.tokenizer != _BYTES:
            raise UsageError("Text.raw gives bytes, and needs no Text.tokenizer. Unset one.")
        if self.eval_path and self.eval_split:
            raise UsageError(
                "Text.eval_path and Text.eval_split both say what to hold out. Unset one."
            )
        dataset = tfds.find(self.path, self.eval_split) if self.path else None
        is_plain = self.tokenizer == _BYTES and not self.pack and not self.eval_path
        if dataset and dataset.is_streamed and is_plain:
            return replace(self._streamed(dataset), unit="tokens")
        return self._windows(*self._documents(dataset), kept or {})

    def blank_batch(self) -> Batch:
        """One example of the right shapes, without reading anything."""
        tokens = np.zeros((1, self.seq_len), np.int32)
        return Batch((tokens,) * (1 + self.pack), tokens, tokens.astype(np.float32))

    def _documents(self, dataset: tfds.Dataset | None) -> tuple[Documents, Documents | None]:
        def in_files(name: str, found: Any) -> Documents:
            return documents.in_files(name, found, self.text_column, self.encoding, self.raw)

        held_out = None
        if dataset:
            train, held_out = (
                documents.in_tfds(dataset, s, self.text_column) for s in dataset.splits
            )
        elif self.path:
            found = files.files_at(self.path)
            has_splits = self.eval_split or files.has_only_splits(found)
            division = (
                files.divided(found, self.eval_split) if has_splits else files.Division(found, [])
            )
            train = in_files(str(as_path(self.path)), division.train)
            if division.held_out:
                held_out = in_files(f"{as_path(self.path)} {division.origin}", division.held_out)
        else:
            # Its top-level modules: some 4.5 MB that every machine has.
            library = as_path(sysconfig.get_path("stdlib"))
            train = in_files(f"{library}/*.py", sorted(library.glob("*.py")))
        if self.eval_path:
            held_out = in_files(str(as_path(self.eval_path)), files.files_at(self.eval_path))
        return train, held_out

    def _windows(self, train: Documents, held_out: Documents | None, kept: Kept) -> Splits:
        name = self.path or "Python's standard library"
        corpora = [Corpus.of(part) for part in (train, held_out) if part]
        for corpus, origin in zip(corpora, [name, self.eval_path or name], strict=False):
            if len(corpus.tokens) < 2:
                raise UsageError(f"{origin}:1: The text is empty, or nearly. Give more of it.")
        first = corpora[0]
        stop = len(first.tokens) if held_out else first.tenth
        _, kept = vocabulary_for(self.tokenizer, kept, lambda: first.learn(self.tokenizer, stop))
        if self.tokenizer != _BYTES:
            learnt = kept.get(self.tokenizer.file_name, b"")
            corpora = [corpus.tokenised(self.tokenizer, learnt) for corpus in corpora]

        def windows(corpus: Corpus, start: int = 0, stop: int | None = None) -> _Windows:
            ends = corpus.ends if self.pack else None
            return _Windows(corpus.tokens[start:stop], self.seq_len, name, ends, start)

        if held_out:
            training, evaluation = map(windows, corpora)
        else:
            cut = min(corpora[0].tenth, len(corpora[0].tokens) - 2)
            training, evaluation = windows(corpora[0], stop=cut), windows(corpora[0], start=cut)
        return Splits(
            training,
            evaluation,
            ("input", "documents") if self.pack else "input",
            "-".join(corpus.entry.digest for corpus in corpora),
            f"{name}, {len(training.tokens):,} tokens and {len(evaluation.tokens):,} held out",
            whole=None if held_out else windows(corpora[0]),
            unit="tokens",
            kept=kept,
            extents=[corpus.extent() for corpus in corpora],
            notes=[note for corpus in corpora for note in corpus.entry.facts["notes"]],
        )

    def _streamed(self, dataset: tfds.Dataset) -> Splits:
        """With no copy in the cache, since such a data set may be far bigger than the disk."""
        tf, column = tensorflow(), self.text_column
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


@dataclass(frozen=True)
class _Windows(Indexed):
    """In evaluation, every token but the first is a target once. In training, each epoch moves
    the windows' edges."""

    tokens: np.ndarray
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
        window = np.asarray(self.tokens.take(where, mode="clip"), np.int32)
        features = {"input": window[:, :-1], "mask": where[:, 1:] < len(self.tokens)}
        if self.ends is not None:
            numbers = np.searchsorted(self.ends, where + self.offset, side="right")
            features["documents"] = (numbers[:, :-1] - numbers[:, :1] + 1).astype(np.int32)
            features["mask"] &= numbers[:, 1:] == numbers[:, :-1]
        return features, window[:, 1:]
