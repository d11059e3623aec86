"""How each kind of data set finds its records in files."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ginrail.base.errors import UsageError
from ginrail.data.formats import class_folders, files, layout, tfds
from ginrail.data.formats.files import File
from ginrail.data.formats.layout import Division, SplitBy
from ginrail.data.formats.records import line_files, tables
from ginrail.data.formats.records.tables import Columns, TextRecord
from ginrail.data.formats.text_files import TextReader

_FILES_AT_A_TIME, _TRIED = 256, 9

# Reads a file, or a few that belong together. An interrupted preparation goes on from the next.
Read = Callable[[], Iterator[TextRecord]]


@dataclass
class RecordFiles:
    """Tables, with these columns. Its `repr` tells the cache how they are read."""

    # Whether records that ask the same may be split up, if they have many different answers.
    HAS_OPEN_QUESTIONS: ClassVar[bool] = True

    columns: Columns
    reader: TextReader = field(repr=False)

    def divided(self, found: Sequence[File], eval_split: str | None, split_by: SplitBy) -> Division:
        return layout.divided(found, eval_split, split_by=split_by)

    def reads(self, found: Sequence[File]) -> list[Read]:
        return [functools.partial(self.in_file, file) for file in found]

    def in_file(self, file: File) -> Iterator[TextRecord]:
        return tables.rows(file, self.columns, self.reader)

    def in_tfds(self, dataset: tfds.Dataset, split: Any) -> Iterator[TextRecord]:
        return dataset.rows(split, self.columns)


@dataclass
class ParallelFiles(RecordFiles):
    """Tables, or pairs of files whose endings are the two columns."""

    drop_blank: bool

    def reads(self, found: Sequence[File]) -> list[Read]:
        source, target = map(str, self.columns.values())
        read = functools.partial(line_files.aligned, reader=self.reader, drop_blank=self.drop_blank)
        pairs = line_files.paired(found, source, target, self.reader)
        return [functools.partial(read, *pair) for pair in pairs] or super().reads(found)


@dataclass
class LabelledFiles(RecordFiles):
    """Tables, files of lines, or a folder of texts for each class."""

    # Each file's class, if they lie in folders that name it.
    _classes: dict[File, str] = field(default_factory=dict, repr=False)

    def divided(self, found: Sequence[File], eval_split: str | None, split_by: SplitBy) -> Division:
        data = class_folders.at_usual_depth(layout.without_metadata(found))
        if split_by == "position" or not self._are_texts(data):
            return super().divided(found, eval_split, split_by)
        division, self._classes = class_folders.divided(found, data, eval_split)
        return division

    def reads(self, found: Sequence[File]) -> list[Read]:
        if not self._classes:
            return super().reads(found)
        starts = range(0, len(found), _FILES_AT_A_TIME)
        return [functools.partial(self._texts, found[x : x + _FILES_AT_A_TIME]) for x in starts]

    def in_file(self, file: File) -> Iterator[TextRecord]:
        return line_files.labelled(file, self.columns, self.reader)

    def _texts(self, found: Sequence[File]) -> Iterator[TextRecord]:
        for file in found:
            text = "\n".join(line for _, line in self.reader.lines(file))
            yield TextRecord(str(file), (text, self._classes[file]))

    def _are_texts(self, found: Sequence[File]) -> bool:
        """Whether they lie in several folders, and most have no labels of their own."""
        is_unbound = list(self.columns.values()) == ["text", "label"]
        if not is_unbound or len({file.parts[:-1] for file in found}) == 1:
            return False
        tried = found[:: -(-len(found) // _TRIED)]
        return 2 * sum(map(self._has_labels, tried)) < len(tried)

    def _has_labels(self, file: File) -> bool:
        try:
            first = next(line_files.labelled(file, self.columns, TextReader("")), None)
        except UsageError:
            first = None
        return first is not None or files.ending(file) in tables.ENDINGS
