"""Prompts without replies, for a language model that learns from rewards for its own."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count, DataPath, MayChange
from ginrail.data.datasets import labels
from ginrail.data.formats.layout import SplitBy
from ginrail.data.formats.records.tables import Column, TextRecord
from ginrail.data.formats.text_files import TextReader
from ginrail.data.interface import DataSpec
from ginrail.data.loading import stored_arrays
from ginrail.data.loading.indexed import Examples, Indexed, fingerprint
from ginrail.data.loading.padded import Padded
from ginrail.data.loading.sources import IN_USE, Side, Splits
from ginrail.data.preparation import prepared
from ginrail.data.preparation.chats.conversations import ChatFiles, prompt_in
from ginrail.data.preparation.chats.encoding import texts_in
from ginrail.data.preparation.chats.prompts import Request
from ginrail.data.preparation.chats.taught import note_empty_turns
from ginrail.data.preparation.prepared import Prepared
from ginrail.data.preparation.records import Records, Sequences
from ginrail.data.tokenizers import Artifacts, Bytes, Tokenizer, Vocabulary, special_tokens_of

_BYTES = Bytes()
_BUCKETS, _WIDTH_MULTIPLE = [2**n for n in range(6, 25)], 8


@dataclass(frozen=True)
class Prompts:
    """Records with a prompt each, for `GRPO`, whose reward gets the whole record.

    The prompt is a text or messages in `prompt`, `instruction` or `question`, or a chat in
    `messages` less its last reply. It may have `system` and `tools` beside it. The input is its
    tokens, which the mask marks, and the feature `row` is the record in JSON.

    Args:
        path, tokenizer, eval_split, length_buckets, encoding, context, normalize, split_by: as in
            `Chat`.
        seq_len: the most tokens of a prompt and a reply together. A prompt that leaves no room is
            left out, and counted. With None, it is `context`.
        prompt_column: the column with the prompts.
        plain: whether a bare text is continued as it is, and not made a turn in the chat template.
    """

    path: DataPath
    seq_len: Count | None = 1024
    tokenizer: Tokenizer = _BYTES
    eval_split: str | None = None
    length_buckets: Sequence[Count] | None = None
    prompt_column: Column | None = None
    encoding: MayChange[str | None] = None
    context: Count = 1024
    normalize: bool | None = None
    split_by: SplitBy = "content"
    plain: bool = False

    @property
    def spec(self) -> DataSpec:
        return DataSpec(
            "language modelling",
            self.tokenizer,
            self._limit,
            ("prompt",),
            is_chat=not self.plain,
            is_plain=self.plain,
        )

    def load(self, kept: Artifacts | None = None) -> Splits:
        data = prepared.read_or_make(self, kept or {})
        sequences, padding = Sequences(data.arrays), data.facts["padding"]
        lengths, edges = sequences.lengths[:, 0], np.asarray(data.arrays["ends"])

        def batch(indices: np.ndarray, width: int) -> Examples:
            mask = np.arange(width) < lengths[indices, None]
            tokens = np.full(mask.shape, padding, np.int32)
            tokens[mask] = np.concatenate(sequences.read("tokens", indices))
            rows = stored_arrays.spans(data.arrays["text"], *edges[indices].T)
            texts = np.array([x.tobytes().decode() for x in rows], object)
            return {"prompt": tokens, "mask": mask, "row": texts}, tokens

        def source(members: np.ndarray) -> Indexed | None:
            if not len(members := members[lengths[members] < self._limit]):
                return None
            widest = -(-int(lengths[members].max()) // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
            return Padded(
                lengths[members],
                _BUCKETS if self.length_buckets is None else self.length_buckets,
                lambda indices, width: batch(members[indices], width),
                min(widest, self._limit),
            )

        sides = np.asarray(data.arrays["sides"])
        train, validation, test = (source(np.flatnonzero(sides == x)) for x in IN_USE)
        whole = (
            source(np.flatnonzero(np.isin(sides, IN_USE))) if data.facts["is_one_split"] else None
        )
        return data.splits(self.path, (train, validation, whole, test), "prompt", "tokens", source)

    @property
    def _limit(self) -> int:
        return self.seq_len or self.context

    def _to_arrays(self, artifacts: Artifacts) -> Prepared:
        named = {} if self.prompt_column is None else {"Prompts.prompt_column": self.prompt_column}
        records = Records.of(self, _PromptFiles(named, TextReader.of(self)))
        sides, findings = records.sides(), records.findings()
        note_empty_turns(findings, records)
        trained = records.trained(self.tokenizer, artifacts, sides != Side.TRAIN, texts_in)
        entry = records.tokenised(trained, _Encode(trained.dtype, self.plain))
        arrays = entry.loaded("tokens")
        findings.lengths(lengths := arrays["lengths"][:, 0])
        if not (fits := lengths < self._limit).all():
            problem = (
                f"{(~fits).sum():,} of {len(fits):,} prompts leave no room for a reply within "
                f"{self._limit:,} tokens, the first at {records.where(int(fits.argmin()))}."
            )
            remedy = "raise Prompts.seq_len (SEQ_LEN), if the model takes more."
            if fits[sides == Side.TRAIN].mean() < 0.5:
                raise UsageError(f"{problem} Shorten them, or {remedy}")
            findings.notes.append(f"{problem} They are left out. To keep them, {remedy}")
        identity, facts = records.identity(sides)
        return Prepared(
            arrays | records.entry.loaded("text") | identity,
            fingerprint([records.entry.digest, entry.digest, sides, fits]),
            records.summary(sides, "prompts", fits),
            trained.artifacts,
            [labels.extent(arrays["highest"], records.where, "token")],
            findings,
            facts | {"padding": special_tokens_of(trained.vocabulary).padding},
        )


class _PromptFiles(ChatFiles):
    """Gives two texts in JSON: what there is to reply to, and the record."""

    FEATURES = "prompt", "answer"
    # The model is given the prompt alone, whatever else tells its records apart.
    HAS_OPEN_QUESTIONS = False

    def _as_text(self, where: str, columns: Mapping[str, Any]) -> TextRecord:
        conversation, is_chat = prompt_in(where, columns, self.columns)
        for message in conversation["messages"]:
            message["content"] = self.reader.tidied(message["content"])
        parts = conversation | {"is_chat": is_chat}, dict(columns)
        texts = (json.dumps(x, ensure_ascii=False, default=str) for x in parts)
        return TextRecord(where, tuple(x.encode(errors="replace").decode() for x in texts))


@dataclass(frozen=True)
class _Encode:
    dtype: np.dtype
    is_plain: bool

    def __call__(self, vocabulary: Vocabulary, records: list[tuple[str, ...]]) -> dict[str, Any]:
        tokens = []
        for conversation in (json.loads(text) for text, _ in records):
            is_chat = conversation.pop("is_chat") or not self.is_plain
            request = Request("The prompt", {}, conversation, is_chat)
            tokens.append(np.array(request.tokens(vocabulary, is_dated=False), self.dtype))
        return {
            "tokens": np.concatenate(tokens),
            "lengths": np.array([[len(x)] for x in tokens], np.int32),
            "highest": np.array([x.max() for x in tokens]),
        }
