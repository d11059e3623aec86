"""Running text, cut into windows for a language model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ginrail.data import files, tfds
from ginrail.data.batches import Batch
from ginrail.data.indexed import Examples, Indexed, fingerprint
from ginrail.data.lazy_tensorflow import tensorflow
from ginrail.data.sources import Splits
from ginrail.data.tokenizers import Bytes, Kept, Tokenizer, vocabulary_for
from ginrail.errors import UsageError
from ginrail.ranges import Count, DataPath

_BYTES = Bytes()


@dataclass(frozen=True)
class Text:
    """Windows of `seq_len` tokens, each with the tokens that follow as its target.

    `path` is a file, a folder of files or tfds:NAME; None is Python's standard library. The
    last 10% is held out, unless there is an `eval_path` or a TFDS split to evaluate on.
    """

    path: DataPath | None = None
    seq_len: Count = 1024
    eval_path: DataPath | None = None
    eval_split: str | None = None
    text_feature: str = "text"
    tokenizer: Tokenizer = _BYTES

    def load(self, kept: Kept | None = None) -> Splits:
        from_tfds = self.path is not None and self.path.startswith(tfds.PREFIX)
        if self.eval_path if from_tfds else self.eval_split:
            raise UsageError("Use Text.eval_path with files, and Text.eval_split with tfds:NAME.")
        if from_tfds and self.tokenizer != _BYTES:
            raise UsageError("Text from TFDS is read as bytes. Unset Text.tokenizer, or use files.")
        return replace(
            self._from_tfds() if from_tfds else self._from_files(kept or {}), unit="tokens"
        )

    def blank_batch(self) -> Batch:
        """One example of the right shapes, without reading anything."""
        tokens = np.zeros((1, self.seq_len), np.int32)
        return Batch((tokens,), tokens, tokens.astype(np.float32))

    def _from_files(self, kept: Kept) -> Splits:
        name = self.path or "Python's standard library"
        found = files.files_at(self.path) if self.path else files.standard_library()
        text = files.read_joined(found)
        if self.eval_path:
            train, held_out = text, files.read_joined(files.files_at(self.eval_path))
        else:
            train, held_out = np.split(text, [len(text) * 9 // 10])
        if self.tokenizer != _BYTES and len(held_out):
            # Decoded whole and cut again, since a character can span the cut.
            parts = [
                files.as_text(x.tobytes(), name)
                for x in ([train, held_out] if self.eval_path else [text])
            ]
            cut = len(parts[0]) * 9 // 10
            parts = parts if self.eval_path else [parts[0][:cut], parts[0][cut:]]
            vocabulary, kept = vocabulary_for(self.tokenizer, kept, lambda: parts[:1])
            train, held_out = (np.array(vocabulary.encode(part), np.int32) for part in parts)
            text = np.concatenate([train, held_out])
        if len(held_out) < 2:
            raise UsageError(f"{self.eval_path or name} is empty, or nearly. Give more text.")
        return Splits(
            _Windows(train, self.seq_len, name),
            _Windows(held_out, self.seq_len, name),
            "input",
            fingerprint([train, held_out]),
            f"{name}, {len(train):,} tokens and {len(held_out):,} held out",
            whole=None if self.eval_path else _Windows(text, self.seq_len, name),
            kept=kept,
        )

    def _from_tfds(self) -> Splits:
        tf, builder = tensorflow(), tfds.prepared_builder(str(self.path))
        tfds.require_feature(builder, self.text_feature, "Text.text_feature")

        def to_bytes(record: Any) -> Any:
            return tf.io.decode_raw(record[self.text_feature] + "\n", tf.uint8)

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

        return tfds.splits_of(builder, self.eval_split, to_windows, decode)


@dataclass(frozen=True)
class _Windows(Indexed):
    """In evaluation, every token but the first is a target once. In training, each epoch moves
    the windows' edges."""

    tokens: np.ndarray
    length: int
    name: str

    def count(self, training: bool) -> int:
        targets = len(self.tokens) - 1
        if not training:
            return -(-targets // self.length)
        if targets < self.length:
            raise UsageError(
                f"{self.name} has {len(self.tokens):,} tokens to train on, and one window needs "
                f"{self.length + 1:,}. Give more text, or a lower --gin.SEQ_LEN."
            )
        return max(1, (targets - self.length + 1) // self.length)

    def read(self, indices: np.ndarray, epoch_seed: tuple[int, int] | None) -> Examples:
        starts = indices * self.length
        if epoch_seed is not None:
            room = len(self.tokens) - self.count(training=True) * self.length
            starts += np.random.default_rng([*epoch_seed, 1]).integers(room)
        where = starts[:, None] + np.arange(self.length + 1)
        window = self.tokens.take(where, mode="clip")
        return {"input": window[:, :-1], "mask": where[:, 1:] < len(self.tokens)}, window[:, 1:]
