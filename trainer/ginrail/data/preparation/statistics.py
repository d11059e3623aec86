"""What was loaded, in a few lines, and what looks wrong in it."""

from collections.abc import Sequence

import numpy as np

from ginrail.data.tokenizers import SentencePiece, Tokenizer

# The shares that earn a warning.
MOST_UNKNOWN, MOST_CUT = 0.3, 0.1


class Findings:
    """`details` are for `ginrail check`, and `notes` are warnings."""

    def __init__(self, notes: Sequence[str] = (), details: dict[str, str] | None = None) -> None:
        self.notes, self.details = list(notes), dict(details or {})

    def lengths(self, lengths: np.ndarray, of: str = "") -> None:
        low, middle, high, top = np.percentile(lengths, [0, 50, 95, 100], method="lower")
        self.details["lengths"] = (
            f"{of}{low:,} to {top:,} tokens, median {middle:,}, 95% within {high:,}"
        )

    def cut_short(
        self, is_cut: np.ndarray, kind: str, binding: str, most: float = MOST_CUT
    ) -> None:
        self.details["cut short"] = f"{is_cut.sum():,} {kind} ({is_cut.mean():.1%})"
        if is_cut.mean() > most:
            self.notes.append(f"{self.details['cut short']} are cut short. Raise {binding}.")

    def unknown(self, tokenizer: Tokenizer, *splits: tuple[int, int]) -> None:
        """For training and then the held-out split, the counts of unknown tokens and of all."""
        shares = {
            x: a / b for x, (a, b) in zip(["training", "held-out"], splits, strict=False) if b
        }
        self.details["unknown"] = ", ".join(
            f"{x:.1%} of {name} tokens" for name, x in shares.items()
        )
        name, share = max(shares.items(), key=lambda item: item[1])
        if share > MOST_UNKNOWN:
            is_words = isinstance(tokenizer, SentencePiece) and tokenizer.algorithm == "word"
            remedy = "Set SentencePiece.algorithm = 'bpe'" if is_words else "Use ByteLevelBPE"
            self.notes.append(
                f"{share:.0%} of the {name} tokens are unknown to the tokenizer. {remedy}, or "
                f"raise {type(tokenizer).__name__}.vocab_size."
            )

    def classes(self, train: np.ndarray, held_out: np.ndarray, names: Sequence[str]) -> None:
        def name(number: int) -> str:
            return names[number] if names else str(number)

        present, counts = np.unique(train, return_counts=True)
        listed = [f"{name(x)}: {count:,}" for x, count in zip(present[:20], counts, strict=False)]
        more = f" and {len(present) - 20:,} more" if len(present) > 20 else ""
        self.details["classes"] = f"{', '.join(listed)}{more} in training"
        if len(present) == 1:
            self.notes.append(
                f"Training has one class only, '{name(present[0])}'. Check the labels."
            )
        if len(lacking := np.setdiff1d(held_out, present)):
            self.notes.append(
                f"Training has no example of {len(lacking)} held-out class(es): "
                f"{', '.join(map(name, lacking[:8]))}. Shuffle the rows, or move some to training."
            )
        elif len(present) > max(20, len(train) // 2):
            self.notes.append(
                f"{len(train):,} examples have {len(present):,} classes. Check the labels."
            )

    def pixels(self, low: float, high: float, channels: int) -> None:
        self.details["pixels"] = f"{low:.3g} to {high:.3g}"
        if low == high:
            self.notes.append(f"Every pixel is {low:.3g}. Check the images.")
        elif low < 0 or not 0.1 < high <= 1:
            self.notes.append(f"The pixels are from {low:.3g} to {high:.3g}. Scale them to 0..1.")
        if channels > 4:
            self.notes.append(f"The images have {channels} channels. Check that those come last.")
