"""Sentences and their translations."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count, DataPath, MayChange
from ginrail.data.datasets import sentences
from ginrail.data.formats import layout
from ginrail.data.formats.records.tables import Column
from ginrail.data.formats.text_files import TextReader
from ginrail.data.interface import DataSpec
from ginrail.data.loading.indexed import Examples
from ginrail.data.loading.padded import pad
from ginrail.data.loading.sources import Side, Splits
from ginrail.data.preparation import prepared
from ginrail.data.preparation.prepared import Prepared
from ginrail.data.preparation.record_files import ParallelFiles
from ginrail.data.preparation.records import Records, Sequences
from ginrail.data.tokenizers import END, PADDING, Artifacts, Tokenizer, Vocabulary


@dataclass(frozen=True)
class ParallelText:
    """Sentences and their translations.

    The inputs are the source's tokens and the target's, shifted right. Both end with token 1, and
    share one vocabulary.

    Args:
        path: a folder with `train.SOURCE` and `train.TARGET`, line for line, or tables.
        source, target: the endings of those files, or the tables' columns.
        eval_split, tokenizer, encoding, split_by, normalize: as in `Text`.
        length_buckets: as in `LabelledText`.
        max_len: the most tokens on either side of a pair that is trained on. Longer ones are left
            out and counted. Held-out pairs are read whole.
        truncate: cuts all pairs at `max_len` instead.
        drop_blank: leaves out pairs of lines with one blank side, which otherwise exit 2.
    """

    path: DataPath
    source: Column = "en"
    target: Column = "de"
    eval_split: str | None = None
    tokenizer: Tokenizer = sentences.PIECES
    length_buckets: Sequence[Count] = (16, 32, 64)
    max_len: Count = 128
    encoding: MayChange[str | None] = None
    split_by: layout.SplitBy = "content"
    normalize: bool | None = None
    truncate: bool = False
    drop_blank: bool = False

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

        return sentences.splits_of(self, data, sequences.lengths.max(1), self.length_buckets, batch)

    def tokens_of(self, text: str, vocabulary: Vocabulary) -> list[int]:
        """A sentence as the model is given it. One over `max_len` is refused."""
        return sentences.uncut([*vocabulary.encode(text), END], text, self.max_len, "ParallelText")

    def held_out_pairs(self) -> list[tuple[str, ...]]:
        """The sentences to validate on, each with its translation."""
        if prepared.read(self, {}):
            raise UsageError(f"{self.path} has tokens alone. Name the original files.")
        records = self._records()
        pairs = itertools.chain.from_iterable(block.values() for block in records.blocks())
        return list(itertools.compress(pairs, records.sides() == Side.VALIDATION))

    def _records(self) -> Records:
        columns = {"ParallelText.source": self.source, "ParallelText.target": self.target}
        records = Records.of(self, ParallelFiles(columns, TextReader.of(self), self.drop_blank))
        sentences.require_filled(records, columns)
        return records

    def _to_arrays(self, artifacts: Artifacts) -> Prepared:
        records = self._records()
        return sentences.tokenised(self, records, records.sides(), artifacts, self.truncate)
