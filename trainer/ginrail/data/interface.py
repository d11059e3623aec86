"""What a data set declares about itself, and how it is loaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

from ginrail.data.loading.batches import Batch
from ginrail.data.loading.sources import Splits
from ginrail.data.tokenizers import Artifacts, Tokenizer, Vocabulary

Task = Literal[
    "language modelling", "translation", "text classification", "image classification", "other"
]


@dataclass(frozen=True)
class DataSpec:
    """What is known of a data set before anything is read.

    Args:
        task: decides what `ginrail sample` does with the run: `'language modelling'`,
            `'translation'`, `'text classification'`, `'image classification'` or `'other'`.
        tokenizer: turns its text into tokens.
        length: the most tokens that an input can have.
        inputs: the names of the model's inputs, in order.
        tokens_of: encodes a sentence to translate or classify, as training does.
        blank_batch: gives one example of the right shapes, so that `ginrail plan` needs no files.
        is_chat: whether the text is conversations, written out by the tokenizer's chat template.
        stages: the lengths by first step, if there are several. `length` is the longest.
        is_plain: whether the text is prompts and completions, with no template but an end token.
    """

    task: Task = "other"
    tokenizer: Tokenizer | None = None
    length: int | None = None
    inputs: tuple[str, ...] = ("input",)
    tokens_of: Callable[[str, Vocabulary], list[int]] | None = None
    blank_batch: Callable[[], Batch] | None = None
    is_chat: bool = False
    stages: Mapping[int, int] | None = None
    is_plain: bool = False

    @property
    def has_only_prompts(self) -> bool:
        return self.task == "language modelling" and self.inputs == ("prompt",)

    @property
    def is_packed(self) -> bool:
        return self.task == "language modelling" and "documents" in self.inputs


@runtime_checkable
class Data(Protocol):
    """A description of a data set, which reads nothing before `load`.

    It says what it is in an attribute or property `spec`, a `DataSpec`.
    """

    def load(self, kept: Artifacts | None = None) -> Splits:
        """`kept` has the files that the run has learnt from its data, such as a vocabulary."""


def spec_of(data: Any) -> DataSpec:
    """A class with no spec is text for a language model if it has a tokenizer and a seq_len."""
    if isinstance(spec := getattr(data, "spec", None), DataSpec):
        return spec
    tokenizer, length = getattr(data, "tokenizer", None), getattr(data, "seq_len", None)
    return DataSpec("language modelling" if tokenizer and length else "other", tokenizer, length)
