"""What a run has trained on, by content, so that none of it is scored as held out."""

import io
import zipfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ginrail.base.errors import UsageError
from ginrail.base.paths import write_whole
from ginrail.data.loading.indexed import fingerprint
from ginrail.data.loading.sorted_arrays import distinct, is_among
from ginrail.data.loading.sources import Side, Source, Splits
from ginrail.runs.folder import TRAINED_ON, RunFolder
from ginrail.runs.record import FORMAT_VERSION, require_known_format

# A run lists at most so many examples. Of a Mixture, those of its smaller sources.
MOST_EXAMPLES = 2**24

# Running text is compared by passages of so many tokens, of which one in 16 is looked at.
_PASSAGE, _BLOCK, _BLOCKS = 64, 2**16, 64
# Licences and other boilerplate give unrelated texts some passages in common.
_MOST_SHARED, _MOSTLY, _FEW = 0.1, 0.5, 4
# Documents of fewer tokens, on average, are records.
_RECORD = 2**12
_ODD = np.uint64(0x9E3779B97F4A7C15)
# A run asks for them twice, and so does each trial of a sweep.
_recent_passages: deque[tuple[tuple[str, int], np.ndarray]] = deque(maxlen=8)


def _no_keys() -> np.ndarray:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class TrainedOn:
    # Of the run's own data: see `identity_of`.
    identity: str = ""
    # These are hashes, in ascending order.
    examples: np.ndarray = field(default_factory=_no_keys)
    passages: np.ndarray = field(default_factory=_no_keys)
    # Examples and passages that it trained on before its data changed, and no longer does.
    earlier: np.ndarray = field(default_factory=_no_keys)
    earlier_passages: np.ndarray = field(default_factory=_no_keys)

    @classmethod
    def of(cls, splits: Splits, before: "TrainedOn | None" = None) -> "TrainedOn":
        before = before or cls()
        if before.identity == identity_of(splits):
            return before
        inventories = (part.inventory for part in _leaves(splits) if part.inventory)
        examples, room = [_no_keys()], MOST_EXAMPLES
        for inventory in sorted(inventories, key=lambda x: len(x.keys)):
            if (room := room - len(inventory.keys)) >= 0:
                examples.append(inventory.trained.values)
        now = np.concatenate(examples)
        now.sort(kind="stable")  # Which only merges the parts.
        earlier = distinct(*(x[~is_among(x, now)] for x in (before.examples, before.earlier)))
        text = distinct(*map(_trained_passages, _leaves(splits)))
        earlier_text = before.passages[~is_among(before.passages, text)]
        return cls(identity_of(splits), now, distinct(text, earlier_text), earlier, earlier_text)

    @classmethod
    def read(cls, folder: RunFolder) -> "TrainedOn | None":
        file = folder.path / TRAINED_ON
        if not folder.has_weights() or not file.exists():
            return None
        try:
            stored = dict(np.load(io.BytesIO(file.read_bytes())))
            require_known_format(int(stored.pop("format_version")), file)
            return cls(str(stored.pop("identity")), **stored)
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            raise UsageError(f"{file} is damaged. Restore it, or remove it.") from None

    def write(self, folder: RunFolder) -> None:
        if not len(self.examples) + len(self.passages) + len(self.earlier):
            return
        content = io.BytesIO()
        np.savez(content, format_version=FORMAT_VERSION, **vars(self))
        with folder.writing():
            write_whole(folder.path / TRAINED_ON, content.getvalue())

    def before_now(self) -> "TrainedOn":
        """What the data's own split doesn't know of."""
        return TrainedOn(passages=self.earlier_passages, earlier=self.earlier)

    def can_check(self, splits: Splits) -> bool:
        return all(
            (x.inventory and len(self.examples))
            or (_tokens_of(x.train) is not None and len(self.passages))
            for x in _leaves(splits)
        )

    def unseen(self, splits: Splits, side: Side | None) -> tuple[Source | None, int]:
        """One side's examples, or with None all, less those trained on; and how many those are."""
        source, count = _side_of(splits, side), 0
        if source and splits.inventory and len(self.examples) + len(self.earlier):
            if side is None:
                members, keys = np.arange(len(splits.inventory.keys)), splits.inventory.keys
            else:
                members, keys = splits.inventory.held_out(side)
            is_seen = self._has(np.asarray(keys))
            if count := int(is_seen.sum()):
                source = None if is_seen.all() else splits.inventory.source(members[~is_seen])
        for part in splits.parts:
            if self.unseen(part, side)[1]:
                raise UsageError(f"The run has trained on examples of {part.description}.")
        if (share := _share_of(source, self.passages)) > _MOST_SHARED:
            raise UsageError(f"The run has trained on about {share:.0%} of this text.")
        return source, count

    def overlap(self, splits: Splits) -> str:
        """A digest of which of their examples were trained on, whatever the tokenizer."""
        keys = np.asarray(splits.inventory.keys) if splits.inventory else _no_keys()
        return fingerprint([keys[self._has(keys)]])

    def _has(self, keys: np.ndarray) -> np.ndarray:
        return is_among(keys, self.examples) | is_among(keys, self.earlier)


def require_apart(splits: Splits) -> None:
    """For running text, which can't be told apart example by example."""
    parts = list(_leaves(splits))
    passages = list(map(_trained_passages, parts))
    for part in parts:
        # Its own tail is what a lone text holds out, even if it repeats itself.
        rivals = [y for x, y in zip(parts, passages, strict=True) if x is not part or not x.whole]
        # Records have been compared whole, and may all follow one template.
        limit = _MOSTLY if _has_records(part) else _MOST_SHARED
        if (share := max(_share_of(x, *rivals) for x in (part.eval, part.test))) > limit:
            raise UsageError(
                f"About {share:.0%} of the held-out text also stands in the training text: "
                f"{part.description}.\nTake it out of there. In a Mixture, give each file to one "
                "source."
            )


def identity_of(splits: Splits) -> str:
    """The same for the same files and split, however their examples are cut or packed."""
    return "-".join((x.inventory and x.inventory.digest) or x.fingerprint for x in _leaves(splits))


def _leaves(splits: Splits) -> Iterator[Splits]:
    if not splits.parts:
        yield splits
    for part in splits.parts:
        yield from _leaves(part)


def _side_of(splits: Splits, side: Side | None) -> Source | None:
    if side is None:
        return splits.whole or splits.train
    return splits.test if side == Side.TEST else splits.eval


def _tokens_of(source: Source | None) -> Any:
    return getattr(source, "tokens", None)


def _has_records(splits: Splits) -> bool:
    tokens, count = _tokens_of(splits.train), len(splits.inventory.keys) if splits.inventory else 0
    return tokens is not None and count > _FEW and len(tokens) < _RECORD * count


def _share_of(source: Source | None, *passages: np.ndarray) -> float:
    """How much of its text is among these."""
    if not any(map(len, passages)):
        return 0
    own = _passages_in(source)
    is_shared = np.any([is_among(own, x) for x in passages], 0)
    return float(is_shared.mean()) if is_shared.sum() > _FEW else 0


def _trained_passages(splits: Splits) -> np.ndarray:
    if (tokens := _tokens_of(splits.train)) is None:
        return _no_keys()
    key = splits.fingerprint, len(tokens)
    if key not in (recent := dict(_recent_passages)):
        recent[key] = _passages_in(splits.train)
        _recent_passages.append((key, recent[key]))
    return recent[key]


def _passages_in(source: Source | None) -> np.ndarray:
    """Hashes of passages that are chosen by their content, so that it doesn't matter where they
    stand. Of a long text it reads the start, and blocks that are spread over the rest."""
    if (tokens := _tokens_of(source)) is None:
        return _no_keys()
    stride = max(_BLOCK, 1 << (len(tokens) // _BLOCKS).bit_length())
    starts = {*range(0, len(tokens), _BLOCK)[:_BLOCKS], *range(0, len(tokens), stride)}
    found = [_no_keys()]
    for start in starts:
        hashes = np.asarray(tokens[start : start + _BLOCK]).astype(np.uint64)
        for power in range(_PASSAGE.bit_length() - 1):
            # Each now covers twice as many tokens.
            first, second = hashes[: -(2**power)], hashes[2**power :]
            hashes = (first ^ (first >> 31)) * _ODD + second
        found.append(hashes[hashes * _ODD >> 60 == 0])
    return distinct(*found)
