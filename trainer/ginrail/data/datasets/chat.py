"""Conversations, for a language model that learns the assistant's part."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal

import numpy as np

from ginrail.base.errors import UsageError
from ginrail.base.patterns import as_list
from ginrail.base.ranges import Count, DataPath, MayChange
from ginrail.data.datasets import labels
from ginrail.data.datasets.mixture import Mixture
from ginrail.data.datasets.prompts import Prompts
from ginrail.data.formats import cache
from ginrail.data.formats.layout import SplitBy
from ginrail.data.formats.records.tables import Column, Columns
from ginrail.data.formats.text_files import TextReader
from ginrail.data.interface import Data, DataSpec
from ginrail.data.loading.batches import Batch, blank_tokens
from ginrail.data.loading.indexed import Examples, Indexed, Members, fingerprint
from ginrail.data.loading.packed import best_fit
from ginrail.data.loading.padded import Padded
from ginrail.data.loading.sources import IN_USE, Side, Splits
from ginrail.data.preparation import prepared
from ginrail.data.preparation.chats.conversations import ChatFiles
from ginrail.data.preparation.chats.encoding import Encode, format_of, texts_in
from ginrail.data.preparation.chats.openings import by_opening
from ginrail.data.preparation.chats.taught import taught
from ginrail.data.preparation.findings import MOST_UNKNOWN_TARGETS
from ginrail.data.preparation.prepared import Prepared
from ginrail.data.preparation.records import Records, Sequences
from ginrail.data.tokenizers import Artifacts, Bytes, Tokenizer, special_tokens_of

_BYTES = Bytes()
# Of the widest batch, so that devices can share its positions equally.
_WIDTH_MULTIPLE = 16
_POWERS_OF_TWO = [2**n for n in range(6, 25)]
# Where the length follows the data. Shorter rows would pack badly.
_LEAST_PACKED = 512


@dataclass(frozen=True)
class Chat:
    """Conversations in the tokenizer's chat template. Only the assistant's turns are scored.

    A record has `messages`, ShareGPT's `conversations`, `prompt` and `completion`, or Alpaca's
    `instruction`, `input` and `output`; or the columns named here. A part of one that would never
    reach the model is refused.

    Args:
        path: a file of records, a folder, a glob or `tfds:NAME`.
        seq_len: the most tokens of a conversation. Longer ones are left out, and counted. With
            None, it follows the data, up to `context`.
        tokenizer: turns text into tokens, and has the template.
        pack: whether several conversations share a row. A second input then numbers them.
        eval_split, encoding, normalize, split_by: as in `Text`.
        length_buckets: without `pack`, a conversation is padded to the first of these that holds
            it. By default the powers of two from 64.
        messages_column: the column with whole conversations.
        prompt_column, completion_column: or those with one turn each.
        context_column: a text that follows the first prompt.
        verdict_column: says whether a record's replies are good. Bad ones aren't taught.
        leave_out: what the model isn't to get: columns, keys of messages, `'reasoning'`, `'system'`
            turns, the `'tools'` on offer, `'tool_calls'` and their results, or any number of
            conversations that are `'too_long'`.
        context: the most tokens that the model takes. The Trainer sets a pretrained model's.
        reading: `'lenient'` drops whatever a layout or a template doesn't know, and cuts long
            conversations short.
        plain: whether to use no template. A completion then follows its prompt as it is, with an
            end token after it.
    """

    path: DataPath
    seq_len: Count | None = 1024
    tokenizer: Tokenizer = _BYTES
    pack: bool = False
    eval_split: str | None = None
    length_buckets: Sequence[Count] | None = None
    messages_column: Column | None = None
    prompt_column: Column | None = None
    completion_column: Column | None = None
    encoding: MayChange[str | None] = None
    context_column: Column | None = None
    verdict_column: Column | None = None
    leave_out: str | Sequence[str] = ()
    context: Count = 1024
    normalize: bool | None = None
    split_by: SplitBy = "content"
    reading: Literal["whole", "lenient"] = "whole"
    plain: bool = False

    # The arrays that mark tokens, and the class that makes them.
    _MARKS: ClassVar[tuple[str, ...]] = ("mask",)
    _ENCODE: ClassVar[type[Encode]] = Encode
    _KIND: ClassVar[str] = "conversations"

    @property
    def spec(self) -> DataSpec:
        inputs = ("input", "documents") if self._has_documents else ("input",)
        task: Any = "language modelling"
        spec = DataSpec(task, self.tokenizer, self._limit, inputs, blank_batch=self._blank)
        return replace(spec, is_chat=not self.plain, is_plain=self.plain)

    def load(self, kept: Artifacts | None = None) -> Splits:
        data = prepared.read_or_make(self, kept or {})
        sequences, facts = Sequences(data.arrays), data.facts
        lengths, width = sequences.lengths[:, 0] - 1, self.seq_len or facts["width"]
        buckets = _POWERS_OF_TWO if self.length_buckets is None else self.length_buckets

        def source(members: np.ndarray, edges: np.ndarray) -> Indexed | None:
            """Each row has the `members` between two `edges`."""

            def batch(indices: np.ndarray, width: int) -> Examples:
                rows = [members[edges[row] : edges[row + 1]] for row in indices]
                return self._batch(sequences, rows, width, facts["padding"])

            if len(edges) < 2:
                return None
            if self.pack:
                return Members(np.arange(len(edges) - 1), lambda indices: batch(indices, width))
            own = np.diff(np.append(0, lengths[members].cumsum())[edges])
            return Padded(own, buckets, batch, min(_rounded(own.max()), width))

        def of_records(indices: np.ndarray) -> Indexed | None:
            owners = np.asarray(data.arrays["owners"])
            members, ends = self._rows(np.isin(owners, indices), lengths, owners, width)
            return source(members, np.append(0, ends))

        members, edges = np.asarray(data.arrays["members"]), np.append(0, data.arrays["row_ends"])
        first, second = facts["training_rows"], len(edges) - 1 - facts.get("test_rows", 0)
        sources = (
            source(members, edges[: first + 1]),
            source(members, edges[first : second + 1]),
            source(members, edges) if facts["is_one_split"] else None,
            source(members, edges[second:]),
        )
        inputs = self.spec.inputs if self._has_documents else "input"
        return data.splits(self.path, sources, inputs, "tokens", of_records)

    @property
    def _limit(self) -> int:
        return self.seq_len or self.context

    @property
    def _has_documents(self) -> bool:
        return self.pack

    def _blank(self) -> Batch:
        width = self._limit
        if self.seq_len is None:
            with contextlib.suppress(UsageError):  # Without the files, the widest there can be.
                width = prepared.read_or_make(self, {}).facts["width"]
        return blank_tokens(width, 1 + self._has_documents)

    def _to_arrays(self, artifacts: Artifacts) -> Prepared:
        source, owner = self._files(), type(self).__name__
        records = by_opening(Records.of(self, source))
        sides = records.sides()
        trained = records.trained(self.tokenizer, artifacts, sides != Side.TRAIN, texts_in)
        if not source.is_lenient and not format_of(trained.vocabulary, self.plain).ends_turns:
            raise UsageError(
                "The chat template puts no end token after a reply, so the model would never learn "
                "to stop. Set PretrainedTokenizer.chat_template to 'default', or to a Jinja file "
                "that has {{ eos_token }} there."
            )
        encode = self._ENCODE(
            self._limit + 1, trained.dtype, trained.unknown, source.is_lenient, self.plain, owner
        )
        entry = records.tokenised(trained, encode)
        arrays = entry.loaded("tokens", *self._MARKS)
        lengths = arrays["lengths"][:, 0] - 1
        owners = np.repeat(np.arange(len(records)), arrays.get("sequences", 1))
        findings = records.findings()
        is_taught, too_long = taught(source, records, arrays, owners, self._limit, findings)
        if not (is_taught & (sides == Side.TRAIN)).any():
            raise UsageError(
                f"{self.path}: No conversation to train on has a reply that ends within "
                f"{self._limit:,} tokens, and the longest has {arrays['uncut'].max() - 1:,}. Give "
                f"them replies, or raise {owner}.seq_len (SEQ_LEN)."
            )
        is_used = arrays["is_scored"] & is_taught[owners]
        parts = [is_used & (sides[owners] == side) for side in IN_USE]
        findings.unknown_in(trained, arrays, parts[:2], MOST_UNKNOWN_TARGETS)
        widest = max(_rounded(self._widest(lengths * is_used, owners)), _LEAST_PACKED * self.pack)
        width = self.seq_len or min(widest, self.context)

        def lay_out(draft: cache.Draft) -> None:
            found = [self._rows(part, lengths, owners, width) for part in parts]
            for members, ends in found:
                draft.append("row_ends", draft.length("members") + ends)
                draft.append("members", members)
            draft.facts = {"training_rows": len(found[0][1]), "test_rows": len(found[2][1])}

        rows = cache.cached(("rows", self.pack, width), fingerprint(parts), lay_out, within=entry)
        identity, facts = records.identity(sides)
        facts |= {"padding": special_tokens_of(trained.vocabulary).padding, "width": width}
        return Prepared(
            {name: arrays[name] for name in ("tokens", *self._MARKS, "lengths")}
            | {**rows.loaded(), **identity, "owners": np.where(is_used, owners, -1)},
            fingerprint([entry.digest, rows.digest, rows.facts["training_rows"]]),
            records.summary(sides, self._KIND, is_taught) + too_long,
            trained.artifacts,
            [labels.extent(arrays["highest"], lambda index: records.where(owners[index]), "token")],
            findings,
            rows.facts | facts,
        )

    def _files(self) -> ChatFiles:
        if self.messages_column and (self.prompt_column or self.completion_column):
            raise UsageError(
                "Chat.messages_column holds whole conversations. Unset it, or Chat.prompt_column "
                "and Chat.completion_column."
            )
        leave_out = tuple(as_list(self.leave_out))
        return ChatFiles(self._named(), TextReader.of(self), leave_out, self.reading == "lenient")

    def _named(self) -> Columns:
        return {
            f"{type(self).__name__}.{x.name}": column
            for x in fields(self)
            if x.name.endswith("_column") and (column := getattr(self, x.name)) is not None
        }

    def _widest(self, lengths: np.ndarray, owners: np.ndarray) -> int:
        """The least width of a row that holds any of these sequences."""
        return lengths.max()

    def _rows(
        self, is_member: np.ndarray, lengths: np.ndarray, owners: np.ndarray, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Those sequences, row after row, and where each row ends among them."""
        members = np.flatnonzero(is_member)
        if not self.pack:
            return members, np.arange(len(members)) + 1
        order, ends = best_fit(lengths[members], width)
        return members[order], ends

    def _batch(
        self, sequences: Sequences, rows: Sequence[np.ndarray], width: int, padding: int
    ) -> Examples:
        tokens, target = np.full((2, len(rows), width), padding, np.int32)
        numbers, marks = np.zeros_like(tokens), np.zeros((len(self._MARKS), *tokens.shape), bool)
        arrays = (sequences.read(x, np.concatenate(rows)) for x in ("tokens", *self._MARKS))
        found = zip(*arrays, strict=True)
        for row, members in enumerate(rows):
            stop = 0
            for number, (ids, *marked) in enumerate(itertools.islice(found, len(members)), 1):
                place = row, slice(stop, stop := stop + len(ids) - 1)
                tokens[place], target[place] = ids[:-1], ids[1:]
                numbers[place], marks[:, *place] = number, [x[1:] for x in marked]
        features = {"input": tokens, **dict(zip(self._MARKS, marks, strict=True))}
        return features | ({"documents": numbers} if self._has_documents else {}), target


def within_context(data: Data, context: int) -> Data:
    """The data for a model that takes so many tokens."""
    if isinstance(data, Mixture):
        return replace(data, sources=[within_context(x, context) for x in data.sources])
    if isinstance(data, Chat | Prompts) and not data.seq_len:
        return replace(data, context=context)
    return data


def _rounded(length: Any) -> int:
    return -(-int(length) // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
