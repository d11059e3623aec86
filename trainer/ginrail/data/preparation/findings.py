"""What was loaded, in a few lines, and what looks wrong in it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ginrail.data.preparation.tokenising import Trained
from ginrail.data.tokenizers import PretrainedTokenizer, SentencePiece, Tokenizer

# The shares above which data is refused. An unknown target is easy to predict, and so flatters.
MOST_UNKNOWN, MOST_UNKNOWN_TARGETS, MOST_CUT = 0.3, 0.01, 0.1
# So few unknown tokens or classes say nothing, whatever their share of a tiny split.
_FEW = 20


class OneClass(str):
    """The fault of having one class only, which other sources of a mixture can make up for."""


class Findings:
    """`details` are for `ginrail check`, `notes` are warnings, and `faults` refuse a new run."""

    def __init__(
        self,
        notes: Sequence[str] = (),
        details: dict[str, str] | None = None,
        faults: Sequence[str] = (),
    ) -> None:
        self.notes, self.details, self.faults = list(notes), dict(details or {}), list(faults)

    def lengths(self, lengths: np.ndarray, of: str = "") -> None:
        low, middle, high, top = np.percentile(lengths, [0, 50, 95, 100], method="lower")
        spread = f"{low:,} to {top:,} tokens, median {middle:,}, 95% within {high:,}"
        self.details["lengths"] = of + (spread if low < top else f"{top:,} tokens")

    def unknown(
        self, tokenizer: Tokenizer, *splits: tuple[int, int], most: float = MOST_UNKNOWN
    ) -> None:
        """For training and then the held-out split, the counts of unknown tokens and of all.

        `most` is for training. What only the held-out split has, a model never learns to predict.
        """
        limits, shares = {"training": most, "held-out": max(most, MOST_UNKNOWN)}, []
        for (name, limit), (count, total) in zip(limits.items(), splits, strict=False):
            shares += [f"{count / total:.1%} of {name} tokens"] if total else []
            if count > max(limit * total, _FEW):
                self.faults.append(
                    f"{count / total:.1%} of the {name} tokens are unknown to the tokenizer, and "
                    f"the limit is {limit:.1%}. {_remedy_for(tokenizer)}."
                )
        self.details["unknown"] = ", ".join(shares)

    def unknown_in(
        self, trained: Trained, arrays: Mapping[str, np.ndarray], splits: Sequence[Any], most: float
    ) -> None:
        """The same of tokenised records, among which each of the `splits` is a mask."""
        if trained.unknown >= 0:
            counts = ((arrays["unknown"][x].sum(), arrays["lengths"][x].sum()) for x in splits)
            self.unknown(trained.tokenizer, *counts, most=most)

    def classes(self, train: np.ndarray, held_out: np.ndarray, names: Sequence[str]) -> None:
        def name(number: int) -> str:
            return names[number] if names else str(number)

        present, counts = np.unique(train, return_counts=True)
        listed = [f"{name(x)}: {count:,}" for x, count in zip(present[:20], counts, strict=False)]
        more = f" and {len(present) - 20:,} more" if len(present) > 20 else ""
        self.details["classes"] = f"{', '.join(listed)}{more} in training"
        if len(present) == 1:
            only = f"Training has one class only, '{name(present[0])}'. Check the labels."
            self.faults.append(OneClass(only))
        elif len(present) > max(_FEW, len(train) // 2):
            self.faults.append(
                f"{len(train):,} examples have {len(present):,} classes. Check the labels."
            )
        if len(lacking := np.setdiff1d(held_out, present)):
            # A rare class may fall on one side by chance, and then only lowers the figures.
            is_rare = np.isin(held_out, lacking).sum() <= max(1, len(held_out) // 10)
            (self.notes if is_rare else self.faults).append(
                f"Training has no example of {len(lacking)} held-out class(es): "
                f"{', '.join(map(name, lacking[:8]))}. Check the labels, or move some to training."
            )

    def pixels(self, low: float, high: float, channels: int) -> None:
        self.details["pixels"] = f"{low:.3g} to {high:.3g}"
        if low == high:
            self.faults.append(f"Every pixel is {low:.3g}. Check the images.")
        elif low < 0 or not 0.1 < high <= 1:
            self.notes.append(f"The pixels are from {low:.3g} to {high:.3g}. Scale them to 0..1.")
        if channels > 4:
            self.notes.append(f"The images have {channels} channels. Check that those come last.")


def _remedy_for(tokenizer: Tokenizer) -> str:
    if isinstance(tokenizer, PretrainedTokenizer):
        return "Use a tokenizer that was made for such text"
    is_words = isinstance(tokenizer, SentencePiece) and tokenizer.algorithm == "word"
    other = "SentencePiece.algorithm = 'bpe'" if is_words else "ByteLevelBPE"
    return f"Train with {other}, or a higher {type(tokenizer).__name__}.vocab_size"
