"""Data sets with a sentence on each line: translations, and labelled text."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from ginrail.data import files
from ginrail.data.indexed import Examples, fingerprint
from ginrail.data.padded import Padded, pad
from ginrail.data.sources import Splits
from ginrail.data.tokenizers import END, PADDING, Kept, SentencePiece, Tokenizer, vocabulary_for
from ginrail.errors import UsageError
from ginrail.ranges import Count, DataPath

_PIECES = SentencePiece()


@dataclass(frozen=True)
class ParallelText:
    """A folder with train.SOURCE and train.TARGET, line for line, and perhaps val.* too.

    The inputs are the source's tokens and the target's, shifted right. Both end with token 1, and
    share one vocabulary. Sentences are cut at `max_len` tokens.
    """

    path: DataPath
    source: str = "en"
    target: str = "de"
    eval_split: str | None = None
    tokenizer: Tokenizer = _PIECES
    length_buckets: Sequence[Count] = (16, 32, 64)
    max_len: Count = 128

    def load(self, kept: Kept | None = None) -> Splits:
        train, held_out, origin = self.pairs()
        vocabulary, kept = vocabulary_for(
            self.tokenizer, kept or {}, lambda: list(itertools.chain(*train))
        )

        def source(pairs: Sequence[tuple[str, str]]) -> Padded:
            tokens = [[[*vocabulary.encode(s)[: self.max_len - 1], END] for s in p] for p in pairs]

            def batch(indices: np.ndarray, width: int) -> Examples:
                source, target = (pad([tokens[i][side] for i in indices], width) for side in (0, 1))
                shifted = np.pad(target[:, :-1], [(0, 0), (1, 0)], constant_values=END)
                return {"source": source, "shifted": shifted, "mask": target != PADDING}, target

            return Padded(np.array([max(map(len, p)) for p in tokens]), self.length_buckets, batch)

        description = f"{self.path}, {len(train):,} pairs and {len(held_out):,} held out ({origin})"
        names, contents = ("source", "shifted"), _fingerprint(train, held_out, kept)
        return Splits(
            source(train), source(held_out), names, contents, description, unit="tokens", kept=kept
        )

    def pairs(self) -> tuple[list[tuple[str, str]], list[tuple[str, str]], str]:
        """The sentences to train on and to evaluate on, and where the latter come from."""
        found = files.files_at(self.path)

        def read(split: str) -> list[tuple[str, str]]:
            paths = [files.named(found, f"{split}.{side}") for side in (self.source, self.target)]
            source, target = map(files.read_lines, paths)
            if len(source) != len(target):
                raise UsageError(
                    f"{paths[0]} has {len(source):,} lines and {paths[1].name} {len(target):,}. "
                    "They must match line for line."
                )
            return [pair for pair in zip(source, target, strict=True) if any(pair)]

        return files.train_and_held_out(read, files.eval_split_in(found, self.eval_split))


@dataclass(frozen=True)
class LabelledText:
    """Lines of a class number, a space and a text: one file, or a folder with train.* and test.*.

    The input is the text's tokens, cut at `max_len` and padded with 0.
    """

    path: DataPath
    eval_split: str | None = None
    tokenizer: Tokenizer = _PIECES
    length_buckets: Sequence[Count] = (16, 32, 64)
    max_len: Count = 256

    def load(self, kept: Kept | None = None) -> Splits:
        found = files.files_at(self.path)
        is_alone = len(found) == 1 and self.eval_split is None
        train, held_out, origin = files.train_and_held_out(
            lambda split: _labelled(found[0] if is_alone else files.named(found, split)),
            None if is_alone else files.eval_split_in(found, self.eval_split),
        )
        vocabulary, kept = vocabulary_for(self.tokenizer, kept or {}, lambda: [t for _, t in train])

        def source(rows: Sequence[tuple[int, str]]) -> Padded:
            labels = np.array([label for label, _ in rows], np.int32)
            tokens = [vocabulary.encode(text)[: self.max_len] or [END] for _, text in rows]

            def batch(indices: np.ndarray, width: int) -> Examples:
                return {"input": pad([tokens[i] for i in indices], width)}, labels[indices]

            return Padded(np.array(list(map(len, tokens))), self.length_buckets, batch)

        description = f"{self.path}, {len(train):,} texts and {len(held_out):,} held out ({origin})"
        whole = source(train + held_out) if origin == files.LAST_TENTH else None
        contents = _fingerprint(train, held_out, kept)
        return Splits(
            source(train), source(held_out), "input", contents, description, whole, kept=kept
        )


def _labelled(path: epath.Path) -> list[tuple[int, str]]:
    rows = []
    for number, line in enumerate(files.read_lines(path), 1):
        if line:
            label, *text = line.split(maxsplit=1)
            if not label.isdecimal():
                raise UsageError(
                    f"{path}:{number}: Start each line with its class, a number from 0."
                )
            rows.append((int(label), "".join(text)))
    return rows


def _fingerprint(train: Any, held_out: Any, kept: Kept) -> str:
    contents = [ascii((train, held_out)).encode(), *kept.values()]
    return fingerprint(np.frombuffer(content, np.uint8) for content in contents)
