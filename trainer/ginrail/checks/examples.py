"""A batch's examples as a person can read them."""

import itertools
import sys
from collections.abc import Callable

import numpy as np

from ginrail.data.datasets import labels
from ginrail.data.interface import DataSpec
from ginrail.data.loading.batches import Batch
from ginrail.data.loading.sources import Splits
from ginrail.data.tokenizers import END, PADDING, Vocabulary, special_tokens_of
from ginrail.data.tokenizers.chat import ChatFormat

CHARACTERS = 160


class ExampleView:
    def __init__(
        self,
        batch: Batch,
        spec: DataSpec,
        splits: Splits,
        is_whole: bool = False,
        quoted: Callable[[str], str] = repr,
    ) -> None:
        """Long texts are cut, unless it `is_whole`."""
        self._batch, self._spec, self._quoted = batch, spec, quoted
        self._limit = sys.maxsize if is_whole else CHARACTERS
        tokenizer, self._classes = spec.tokenizer, labels.names_in(splits.kept)
        self._vocabulary = tokenizer and tokenizer.open(splits.kept.get(tokenizer.file_name, b""))
        names = spec.inputs if len(spec.inputs) == len(batch.inputs) else splits.input_name
        given = zip([*(names or ()), "target"], [*batch.inputs, batch.target], strict=False)
        self.arrays = dict(given) | {"target": batch.target, **batch.features}

    def parts(self, row: int) -> dict[str, str]:
        """Each of its arrays; or its conversations, as 'chat', 'chat 2' and so on."""
        if self._spec.has_only_prompts and self._vocabulary:
            return self._prompt(row, self._vocabulary)
        if not ((self._spec.is_chat or self._spec.is_plain) and self._vocabulary):
            return {name: self._shown(name, x[row]) for name, x in self.arrays.items()}
        tokens, *packed = (x[row] for x in self._batch.inputs)
        numbers = packed[0] if packed else np.ones_like(tokens)
        rejected, found = self._batch.features.get("rejected"), {}
        for n in range(1, numbers.max() + 1):
            name, mask = "chat", self._batch.mask[row]
            if rejected is not None:
                name, mask = (
                    ("chosen", mask) if mask[numbers == n].any() else ("rejected", rejected[row])
                )
            name = f"{name} {n}" if name in found else name
            found[name] = self._as_chat(row, numbers == n, mask, self._vocabulary)
        return found

    def without_repeats(self, row: int) -> dict[str, str]:
        """A language model's input and target are one text, a token apart."""
        parts, tokens, target = self.parts(row), self._batch.inputs[0][row], self._batch.target[row]
        is_text = self._spec.task == "language modelling" and self._vocabulary and "target" in parts
        if not (is_text and np.array_equal(tokens[1:], target[:-1])):
            return parts
        features = {name: parts[name] for name in self._batch.features}
        return {"text": self._shown("text", np.append(tokens, target[-1])), **features}

    def _shown(self, name: str, x: np.ndarray) -> str:
        if (x := np.asarray(x)).dtype.kind in "OSU":  # For an objective's `prepare`.
            return self._quoted(str(x)[: self._limit])
        if x.ndim == 0 and self._classes and name == "target":
            return f"{x} ({self._classes[x]})"
        if self._vocabulary and x.ndim == 1 and x.dtype.kind in "iu" and name != "documents":
            return self._as_text(x, self._vocabulary)
        if x.ndim > 1:
            spread = f"from {x.min():.3g} to {x.max():.3g}, mean {x.mean():.3g}"
            return f"{list(x.shape)} values {spread}"
        most = 24 if self._limit == CHARACTERS else self._limit
        return np.array2string(x, sys.maxsize, precision=3, threshold=most, edgeitems=10)

    def _prompt(self, row: int, vocabulary: Vocabulary) -> dict[str, str]:
        """With its record, unless the objective has prepared the batch."""
        tokens, record = self._batch.inputs[0][row], self._batch.features.get("row")
        length = len(np.trim_zeros(tokens != special_tokens_of(vocabulary).padding, "b"))
        found = {"prompt": self._quoted(ChatFormat(vocabulary).decode(tokens[:length].tolist()))}
        return found | ({} if record is None else {"row": self._shown("row", record[row])})

    def _as_chat(
        self, row: int, where: np.ndarray, mask: np.ndarray, vocabulary: Vocabulary
    ) -> str:
        """A conversation up to its last scored token, with those [[in brackets]]."""
        batch, limit, text = self._batch, self._limit, ""
        tokens = [*batch.inputs[0][row, where][:1].tolist(), *batch.target[row, where].tolist()]
        scored = np.trim_zeros(mask[where] != 0, "b")
        marked = zip(tokens, [False, *scored], strict=False)
        for is_scored, run in itertools.groupby(marked, lambda item: item[1]):
            part = ChatFormat(vocabulary).decode([token for token, _ in run])
            part = part if len(part) <= 2 * limit else f"{part[:limit]}...{part[-limit:]}"
            text += f"[[{part}]]" if is_scored else part
        return self._quoted(text)

    def _as_text(self, tokens: np.ndarray, vocabulary: Vocabulary) -> str:
        is_own, limit = special_tokens_of(vocabulary) != (PADDING, None, (END,)), self._limit
        hidden = () if is_own else (PADDING, END)
        if self._spec.task == "text classification":
            tokens = tokens[
                : len(np.trim_zeros(tokens != special_tokens_of(vocabulary).padding, "b"))
            ]
        text = "".join(vocabulary.decode(int(t) for t in tokens[:limit] if t not in hidden))
        return self._quoted(text[:limit]) + ("..." if max(len(tokens), len(text)) > limit else "")
