"""Texts and their classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ginrail.base.ranges import Count, DataPath, MayChange
from ginrail.data.datasets import labels, sentences
from ginrail.data.datasets.sentences import LONGEST
from ginrail.data.formats import cache, layout
from ginrail.data.formats.records import tables
from ginrail.data.formats.records.tables import Column
from ginrail.data.formats.text_files import TextReader
from ginrail.data.interface import DataSpec
from ginrail.data.loading.indexed import Examples
from ginrail.data.loading.padded import pad
from ginrail.data.loading.sources import Side, Splits
from ginrail.data.preparation import prepared
from ginrail.data.preparation.prepared import Prepared
from ginrail.data.preparation.record_files import LabelledFiles
from ginrail.data.preparation.records import Records, Sequences
from ginrail.data.tokenizers import Artifacts, Tokenizer, Vocabulary

# The widths that long texts are padded to, when they are read whole.
_LONG_BUCKETS = 256, 512, 1024, 2048


@dataclass(frozen=True)
class LabelledText:
    """Texts and their classes, as numbers or names. The input is the text's tokens, padded with
    0 or with a pretrained tokenizer's own padding token.

    Args:
        path: one file, or a folder with `train.*` in it. A file is a table, or has lines of a class
            number or fastText's `__label__NAME`, a space and a text. Or a folder of texts for each
            class, as in `train/pos/1.txt`.
        eval_split, tokenizer, encoding, split_by, normalize: as in `Text`.
        text_column, label_column: a name, a path such as `'answers.0.text'`, or a number from 1.
        length_buckets: a text is padded to the first of these that holds it. Each costs a
            compilation.
        max_len: the tokens at which a text is cut. By default texts are read whole, and one of
            over 4,096 tokens is refused.
        special_tokens: whether a text has those that a pretrained tokenizer puts around it.
    """

    path: DataPath
    eval_split: str | None = None
    text_column: Column = "text"
    label_column: Column = "label"
    tokenizer: Tokenizer = sentences.PIECES
    length_buckets: Sequence[Count] = (16, 32, 64)
    max_len: Count | None = None
    encoding: MayChange[str | None] = None
    split_by: layout.SplitBy = "content"
    normalize: bool | None = None
    special_tokens: bool = True

    @property
    def spec(self) -> DataSpec:
        length = self.max_len or LONGEST
        return DataSpec("text classification", self.tokenizer, length, tokens_of=self.tokens_of)

    def load(self, kept: Artifacts | None = None) -> Splits:
        data = prepared.read_or_make(self, kept or {})
        sequences, classes = Sequences(data.arrays), np.asarray(data.arrays["classes"])

        def batch(indices: np.ndarray, width: int) -> Examples:
            tokens = pad(sequences.read("tokens", indices), width, data.facts.get("padding", 0))
            return {"input": tokens}, classes[indices]

        buckets = {*self.length_buckets, *(() if self.max_len else _LONG_BUCKETS)}
        return sentences.splits_of(self, data, sequences.lengths.max(1), sorted(buckets), batch)

    def tokens_of(self, text: str, vocabulary: Vocabulary) -> list[int]:
        """A text as the model is given it. One over `max_len` is refused."""
        tokens = sentences.encoded(vocabulary, text, self.special_tokens)
        return sentences.uncut(tokens, text, self.max_len or LONGEST, "LabelledText")

    def _to_arrays(self, artifacts: Artifacts) -> Prepared:
        columns = {
            "LabelledText.text_column": self.text_column,
            "LabelledText.label_column": self.label_column,
        }
        records = Records.of(self, LabelledFiles(columns, TextReader.of(self)))
        written, codes = _distinct_labels(records)
        if len(named := np.flatnonzero(records.named == Side.VALIDATION)):
            unique = [written[code] for code in np.unique(codes[named])]
            labels.require_labelled(unique, "LabelledText", lambda: records.where(named[0]))
        sentences.require_filled(records, columns)
        train = records.division.train if records.division else ()
        declared = tables.class_names(train, self.label_column)
        classes, names = labels.numbered(written, codes, records.where, artifacts, declared)
        sides = records.sides(classes)
        is_cut = self.max_len is not None
        data = sentences.tokenised(self, records, sides, artifacts, is_cut, (classes, names))
        lone = [code for code in codes[:3] if (codes == code).sum() == 1]
        if lone and names and str(self.label_column).isdecimal():
            data.findings.faults.append(
                f"Only one row, at the top, has the class '{written[lone[0]]}'. If it is a header "
                "or a title, name the columns instead of numbering them, or drop it."
            )
        is_trained = sides == Side.TRAIN
        data.findings.classes(classes[is_trained], classes[~is_trained], labels.names_in(names))
        return replace(
            data,
            arrays=data.arrays | {"classes": classes},
            artifacts={**data.artifacts, **names},
            extents=[*data.extents, labels.extent(classes, records.where)],
        )


def _distinct_labels(records: Records) -> tuple[list[str], np.ndarray]:
    """As they are written, and for each record which of them it has."""

    def build(draft: cache.Draft) -> None:
        codes: dict[str, int] = {}
        for block in records.blocks():
            found = [codes.setdefault(label, len(codes)) for _, label in block.values()]
            draft.append("codes", np.array(found, np.int32))
        draft.facts["written"] = list(codes)

    entry = cache.cached("labels", None, build, within=records.entry)
    return entry.facts["written"], np.asarray(entry.arrays["codes"])
