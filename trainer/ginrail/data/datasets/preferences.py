"""Pairs of a better and a worse reply, for a language model that learns to prefer the better."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ginrail.base.patterns import as_list
from ginrail.data.datasets.chat import Chat
from ginrail.data.formats.records.tables import Column
from ginrail.data.formats.text_files import TextReader
from ginrail.data.loading.batches import Batch
from ginrail.data.preparation.chats.encoding import EncodePairs
from ginrail.data.preparation.chats.pairs import PairFiles


@dataclass(frozen=True)
class Preferences(Chat):
    """Records with a `chosen` and a `rejected` reply, as texts or messages, for `DPO` and
    `BradleyTerry`. The prompt is in a column of its own, or is what both begin with.

    A row has both conversations, which its second input numbers. The mask marks the chosen reply,
    and the feature `rejected` the other.

    Args:
        seq_len: the most tokens of both conversations together. Longer pairs are left out, and
            counted. With None, it follows the data, up to `context`.
        chosen_column, rejected_column: the columns with the replies.
    """

    chosen_column: Column | None = None
    rejected_column: Column | None = None

    # Those of Chat's options that have no meaning here.
    pack: bool = field(default=False, init=False, repr=False)
    messages_column: None = field(default=None, init=False, repr=False)
    completion_column: None = field(default=None, init=False, repr=False)
    verdict_column: None = field(default=None, init=False, repr=False)
    reading: Any = field(default="whole", init=False, repr=False)

    _MARKS = "mask", "rejected"
    _ENCODE = EncodePairs
    _KIND = "pairs"

    @property
    def _has_documents(self) -> bool:
        return True

    def _blank(self) -> Batch:
        batch = super()._blank()
        return batch._replace(features={"rejected": batch.mask != 0})

    def _files(self) -> PairFiles:
        leave_out = tuple(as_list(self.leave_out))
        return PairFiles(self._named(), TextReader.of(self), leave_out, is_plain=self.plain)

    def _widest(self, lengths: np.ndarray, owners: np.ndarray) -> int:
        return int(np.bincount(owners, lengths).max())

    def _rows(
        self, is_member: np.ndarray, lengths: np.ndarray, owners: np.ndarray, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        members = np.flatnonzero(is_member)
        return members, np.unique(owners[members], return_counts=True)[1].cumsum()
