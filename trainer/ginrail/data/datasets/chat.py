"""Conversations, for a language model that learns the assistant's part."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ginrail.data.datasets import conversations, labels
from ginrail.data.formats import cache
from ginrail.data.formats.files import File
from ginrail.data.formats.records import tables
from ginrail.data.formats.records.tables import Column, Columns, Row
from ginrail.data.formats.text_files import TextReader
from ginrail.data.interface import DataSpec
from ginrail.data.loading.batches import blank_tokens
from ginrail.data.loading.indexed import Examples, Indexed, fingerprint
from ginrail.data.loading.packed import best_fit
from ginrail.data.loading.padded import Padded
from ginrail.data.loading.sources import Splits
from ginrail.data.preparation import prepared, tokenising
from ginrail.data.preparation.prepared import Prepared
from ginrail.data.preparation.records import Part, Records, Sequences
from ginrail.data.tokenizers import Artifacts, Bytes, Tokenizer, Vocabulary, special_tokens_of
from ginrail.data.tokenizers.chat import ChatFormat
from ginrail.data.tokenizers.templates import DEFAULT, render
from ginrail.errors import UsageError
from ginrail.ranges import Count, DataPath

_BYTES = Bytes()
# Of the widest batch, so that devices can share its positions equally.
_WIDTH_MULTIPLE = 16


@dataclass(frozen=True)
class Chat:
    """Conversations in the tokenizer's chat template. Only the assistant's turns are scored.

    A record has `messages`, ShareGPT's `conversations`, `prompt` and `completion`, or Alpaca's
    `instruction`, `input` and `output`; or the columns named here.

    Args:
        path: a file of records, a folder, a glob or `tfds:NAME`.
        seq_len: the tokens at which a conversation is cut.
        tokenizer: turns text into tokens, and has the template.
        pack: whether several conversations share a row. A second input then numbers them.
        eval_split, encoding: as in `Text`.
        length_buckets: without `pack`, a conversation is padded to the first of these that holds
            it.
        messages_column: the column with whole conversations.
        prompt_column, completion_column: or those with one turn each.
    """

    path: DataPath
    seq_len: Count = 1024
    tokenizer: Tokenizer = _BYTES
    pack: bool = False
    eval_split: str | None = None
    length_buckets: Sequence[Count] = (64, 128, 256, 512)
    messages_column: Column | None = None
    prompt_column: Column | None = None
    completion_column: Column | None = None
    encoding: str | None = None

    @property
    def spec(self) -> DataSpec:
        inputs = ("input", "documents") if self.pack else ("input",)
        blank = functools.partial(blank_tokens, self.seq_len, len(inputs))
        return DataSpec(
            "language modelling", self.tokenizer, self.seq_len, inputs, None, blank, is_chat=True
        )

    def load(self, kept: Artifacts | None = None) -> Splits:
        data = prepared.read_or_make(self, kept or {})
        sequences, members = Sequences(data.arrays), np.asarray(data.arrays["members"])
        row_ends, count = np.asarray(data.arrays["row_ends"]), data.facts["training_rows"]
        edges = np.concatenate([[0], row_ends])

        def source(start: int, stop: int) -> Indexed | None:
            def batch(indices: np.ndarray, width: int) -> Examples:
                rows = [members[edges[row] : edges[row + 1]] for row in start + indices]
                return self._batch(sequences, rows, width, data.facts["padding"])

            if start == stop:
                return None
            if self.pack:
                return _Packed(stop - start, lambda indices: batch(indices, self.seq_len))
            lengths = sequences.lengths[members[start:stop], 0] - 1
            widest = -(-int(lengths.max()) // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
            return Padded(lengths, self.length_buckets, batch, min(widest, self.seq_len))

        whole = source(0, len(row_ends)) if data.facts["is_one_split"] else None
        sources = source(0, count), source(count, len(row_ends)), whole
        return data.splits(self.path, sources, self.spec.inputs if self.pack else "input", "tokens")

    def _to_arrays(self, kept: Artifacts) -> Prepared:
        records, tokenizer = self._records(), self.tokenizer
        held_out = records.held_out() & (len(records) > 1)
        vocabulary, kept = records.vocabulary(tokenizer, kept, held_out, _texts_in)
        dtype, unknown = (
            tokenising.token_type(tokenizer, vocabulary),
            tokenising.unknown_token(tokenizer),
        )
        entry = records.tokenised(tokenizer, kept, _Encode(self.seq_len + 1, dtype, unknown))
        arrays, is_used = entry.arrays, entry.arrays["is_scored"]
        if not (is_used & ~held_out).any():
            raise UsageError(
                f"{self.path}: No conversation has a token of the assistant's among its first "
                f"{self.seq_len:,}. Give it replies, or raise Chat.seq_len."
            )
        findings = records.findings()
        findings.lengths(arrays["uncut"])
        findings.cut_short(arrays["is_cut"], "conversations", "Chat.seq_len", most=0)
        if unused := int((~is_used).sum()):
            findings.notes.append(
                f"{unused:,} conversations have no reply to score, and are left out."
            )
        if empty := _empty_turns(records):
            findings.notes.append(
                f"{empty['count']:,} conversations have an empty prompt or reply, the first at "
                f"{empty['first']}. Fill them in, or drop them."
            )
        if not ChatFormat(vocabulary).ends_turns:
            findings.notes.append(
                "The chat template puts no end token after a reply, so the model won't learn to "
                "stop. Add {{ eos_token }} there."
            )
        if unknown >= 0:
            parts = ~held_out, held_out
            findings.unknown(
                tokenizer,
                *((arrays["unknown"][x].sum(), arrays["lengths"][x].sum()) for x in parts),
            )

        def lay_out(draft: cache.Draft) -> dict[str, Any]:
            counts = []
            for members in (np.flatnonzero(is_used & part) for part in (~held_out, held_out)):
                order, ends = np.arange(len(members)), np.arange(len(members)) + 1
                if self.pack:
                    order, ends = best_fit(arrays["lengths"][members, 0] - 1, self.seq_len)
                draft("row_ends", draft.length("members") + ends)
                draft("members", members[order])
                counts.append(len(ends))
            return {"training_rows": counts[0]}

        rows = cache.cached(("rows", self.pack), None, lay_out, within=entry)
        return Prepared(
            {name: arrays[name] for name in ("tokens", "mask", "lengths")} | rows.arrays,
            fingerprint([entry.digest, rows.digest, rows.facts["training_rows"]]),
            records.summary(held_out, "conversations", is_used),
            kept,
            [labels.extent(arrays["highest"], records.where)._replace(kind="token")],
            findings,
            rows.facts
            | {
                "padding": special_tokens_of(vocabulary).padding,
                "is_one_split": not records.in_training,
            },
        )

    def _records(self) -> Records:
        reader, named = TextReader("Chat", self.encoding), self._named()

        def as_row(where: str, record: Any) -> Row:
            conversation = conversations.conversation_in(where, record, named)
            text = json.dumps(conversation, ensure_ascii=False, default=str)
            return Row(where, (text.encode(errors="replace").decode(),))

        def read(file: File) -> Iterator[Row]:
            found = tables.records(file, named, reader, conversations.USUAL_COLUMNS)
            return itertools.starmap(as_row, found)

        def parts_in(found: Sequence[File]) -> list[Part]:
            return [functools.partial(read, file) for file in found]

        # TFDS gives a record's features only by name.
        columns = {conversations.PROMPT: "prompt", conversations.COMPLETION: "completion", **named}

        def of_tfds(row: Row) -> Row:
            return as_row(row.where, dict(zip(map(str, columns.values()), row.values, strict=True)))

        return Records.at(self.path, self.eval_split, columns, reader, parts_in, of_tfds)

    def _named(self) -> Columns:
        named = {
            conversations.MESSAGES: self.messages_column,
            conversations.PROMPT: self.prompt_column,
            conversations.COMPLETION: self.completion_column,
        }
        if self.messages_column and (self.prompt_column or self.completion_column):
            raise UsageError(
                "Chat.messages_column holds whole conversations. Unset it, or Chat.prompt_column "
                "and Chat.completion_column."
            )
        return {binding: name for binding, name in named.items() if name is not None}

    def _batch(
        self, sequences: Sequences, rows: Sequence[np.ndarray], width: int, padding: int
    ) -> Examples:
        tokens, target = np.full((2, len(rows), width), padding, np.int32)
        numbers, mask = np.zeros_like(tokens), np.zeros(tokens.shape, bool)
        found = zip(
            *(sequences.read(x, np.concatenate(rows)) for x in ("tokens", "mask")), strict=True
        )
        for row, members in enumerate(rows):
            stop = 0
            for number, (ids, scored) in enumerate(itertools.islice(found, len(members)), 1):
                place = row, slice(stop, stop := stop + len(ids) - 1)
                tokens[place], target[place] = ids[:-1], ids[1:]
                numbers[place], mask[place] = number, scored[1:]
        features = {"input": tokens, "mask": mask}
        return features | ({"documents": numbers} if self.pack else {}), target


def _empty_turns(records: Records) -> dict[str, Any]:
    """The `count` of conversations with one and the place of the `first`, if there are any.

    It isn't part of `_Encode`, since every array of that goes into the data's fingerprint.
    """

    def find(_: cache.Draft) -> dict[str, Any]:
        found = [
            index
            for block in records.blocks()
            for index, (text,) in enumerate(block.values(), block.first)
            if any(map(conversations.is_empty, json.loads(text)["messages"]))
        ]
        return {"count": len(found), "first": records.where(found[0])} if found else {}

    return cache.cached("empty turns", None, find, within=records.entry).facts


def _texts_in(values: tuple[str, ...]) -> list[str]:
    """For a tokenizer to learn from. One that learns has the default template."""
    messages = json.loads(values[0])["messages"]
    return [render(DEFAULT, messages, eos_token="")]


@dataclass(frozen=True)
class _Encode:
    limit: int
    dtype: np.dtype
    unknown: int

    def __call__(self, vocabulary: Vocabulary, records: list[tuple[str, ...]]) -> dict[str, Any]:
        chat, limit = ChatFormat(vocabulary), self.limit
        whole = [chat.scored(limit=limit, **json.loads(text)) for (text,) in records]
        tokens = [np.array(ids[:limit], self.dtype) for ids, _ in whole]
        return {
            "tokens": np.concatenate(tokens),
            "mask": np.concatenate([mask[:limit] for _, mask in whole]),
            "lengths": np.array([[len(x)] for x in tokens], np.int32),
            "uncut": np.array([len(ids) for ids, _ in whole], np.int32),
            "is_cut": np.array([mask[limit:].any() for _, mask in whole]),
            "is_scored": np.array([mask[1:limit].any() for _, mask in whole]),
            "highest": np.array([max(ids[:limit], default=0) for ids, _ in whole], self.dtype),
            "unknown": np.array([ids[:limit].count(self.unknown) for ids, _ in whole], np.int32),
        }


@dataclass(frozen=True)
class _Packed(Indexed):
    rows: int
    batch: Callable[[np.ndarray], Examples]

    def count(self, training: bool) -> int:
        return self.rows

    def read(self, indices: np.ndarray, epoch_seed: tuple[int, int] | None) -> Examples:
        return self.batch(indices)
