"""What a model generates, scored or shown at each evaluation."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ginrail.base.direction import SUBSET
from ginrail.base.errors import UsageError
from ginrail.base.ranges import Count, Natural, NonNegative, check_fields
from ginrail.core import transform
from ginrail.core.capabilities import ImageGenerator
from ginrail.data.datasets.parallel_text import ParallelText
from ginrail.data.interface import spec_of
from ginrail.data.loading.batches import Batch, evaluation_batches
from ginrail.data.loading.indexed import spread_indices
from ginrail.data.loading.sources import HostShard
from ginrail.data.tokenizers import Vocabulary, special_tokens_of
from ginrail.data.tokenizers.byte_counts import unknown_token
from ginrail.decoding import Sampler
from ginrail.decoding.placement import on_host
from ginrail.generation.scores import text_scores
from ginrail.generation.sentences import translate
from ginrail.parallel import hosts
from ginrail.parallel.messages import only_warning
from ginrail.training.callbacks.base import Callback, Loop, Run
from ginrail.training.held_out import HeldOut, spread
from ginrail.training.objectives.current_model import CurrentModel

_BATCH = 32
_NEEDS = "GeneratedText needs a translator or a language model, and held-out data."
# In a reference, what the tokenizer has no token for.
_LOST = "\N{WHITE SQUARE}"


@dataclass(frozen=True)
class GeneratedText(Callback):
    """A callback that adds `generated/bleu` and `generated/exact_match` to each evaluation.

    A translator is given each source. A language model is given what comes before the first tokens
    that are scored, such as a chat up to the assistant's turn, and takes the likeliest tokens.
    BLEU is sacreBLEU's, with a tokenizer that suits the script of the references.

    Args:
        examples: how many held-out examples to decode, spread evenly over them.
        beams: the width of a translator's search.
        samples: how many of the outputs to log.
    """

    examples: Count = 200
    beams: Count = 1
    samples: Natural = 2

    def __post_init__(self) -> None:
        check_fields(self)

    def on_start(self, run: Run) -> None:
        loop = run.loop
        spec = spec_of(loop.options.data)
        if not spec.length or spec.task.endswith("classification"):
            raise UsageError(_NEEDS)
        if spec.task != "translation":
            _prompts_and_answers(next(self._batches(loop, 1)))
        vars(self)["_references"] = self._references_in_files(loop)

    def on_evaluation(self, run: Run, metrics: Mapping[str, float]) -> None:
        loop = run.loop
        spec, model = spec_of(loop.options.data), run.model
        vocabulary = model.vocabulary if spec.tokenizer else None
        ends = special_tokens_of(vocabulary).ends if vocabulary else ()
        batches = list(self._batches(loop, self.examples))
        if spec.task == "translation":
            decoder = model.decoder(spec.length or 0)
            sources = [np.trim_zeros(x, "b").tolist() for b in batches for x in b.inputs[0]]
            targets = [target.tolist() for batch in batches for target in batch.target]
            found = list(zip(translate(decoder, sources, self.beams), targets, strict=True))
        else:
            found = [pair for batch in batches for pair in _continue(model, batch, ends)]
        outputs = [_text(x, vocabulary, ends) for x, _ in found]
        references = vars(self)["_references"] or _decoded([y for _, y in found], vocabulary, ends)
        pairs = list(zip(outputs, references, strict=True))
        scores = text_scores(outputs, references)
        if sum(len(batch.target) for batch in self._batches(loop, self.examples + 1)) > len(pairs):
            scores[SUBSET] = len(pairs)
        if not hosts.is_alone():  # Hosts may round differently, and must decide alike.
            scores = multihost_utils.broadcast_one_to_all(jax.tree.map(np.float32, scores))
        run.add_metrics({f"generated/{name}": score for name, score in scores.items()})
        for index, (output, reference) in enumerate(pairs[: self.samples]):
            run.add_sample(f"generated/{index}", f"{output}\nReference: {reference}")

    def _references_in_files(self, loop: Loop) -> list[str] | None:
        """Tokens may have lost part of them. None if the data has only tokens to give."""
        data, has_all = loop.options.data, not _own_set(loop).left_out
        with contextlib.suppress(UsageError):  # It is a prepared folder.
            if isinstance(data, ParallelText) and has_all:
                references = [target.strip() for _, target in data.held_out_pairs()]
                if loop.options.eval_version == 1:
                    return references[: self.examples]
                return [references[n] for n in spread_indices(len(references), self.examples)]
        spec = spec_of(data)
        if spec.task == "translation" and any(
            getattr(x, "truncate", False) for x in getattr(data, "sources", [data])
        ):
            lengths = (batch.mask.sum(1).max() for batch in self._batches(loop, self.examples))
            if max(lengths) >= (spec.length or 0):
                raise UsageError(
                    "GeneratedText would score against references that are cut at max_len. Give "
                    "the original files as one ParallelText, or set ParallelText.truncate = False."
                )
        return None

    def _batches(self, loop: Loop, limit: int) -> Iterator[Batch]:
        """Whole on every host, and without filler."""
        source = _own_set(loop).source
        source = spread(source, limit) if loop.options.eval_version > 1 else source
        for batch in evaluation_batches(source, loop.splits.input_name, HostShard(_BATCH), limit):
            is_real = batch.mask.reshape(len(batch.mask), -1).any(1)
            yield jax.tree.map(lambda x: x[is_real], batch)  # noqa: B023


@dataclass(frozen=True)
class Samples(Callback):
    """A callback that logs a language model's continuations, or an image generator's images, at
    each evaluation.

    Args:
        prompts: texts, or conversations as `[{'role': 'user', 'content': ...}]`.
        max_tokens: the most to add to each.
        images: how many images to draw.
        temperature: of the sampling.
    """

    prompts: Sequence[str | Sequence[Mapping[str, str]]] = ("",)
    max_tokens: Count = 100
    images: Count = 8
    temperature: NonNegative = 0.8

    def __post_init__(self) -> None:
        check_fields(self)

    def on_start(self, run: Run) -> None:
        options = run.loop.options
        if spec_of(options.data).task != "language modelling" and not isinstance(
            options.model, ImageGenerator
        ):
            raise UsageError(
                "Samples needs a language model or an image generator. For a translator, use "
                "GeneratedText."
            )

    def on_evaluation(self, run: Run, metrics: Mapping[str, float]) -> None:
        with only_warning("sample this model"):  # All hosts take part.
            if spec_of(run.loop.options.data).tokenizer is None:
                run.add_sample("images", self._images(run.model))
                return
            texts = run.model.generate(self.prompts, self.max_tokens, Sampler(self.temperature))
            for index, (prompt, text) in enumerate(zip(self.prompts, texts, strict=True)):
                shown = prompt + text if isinstance(prompt, str) else text
                run.add_sample(f"sample/{index}", shown)

    def _images(self, model: CurrentModel) -> np.ndarray:
        layer: Any = model.transformed.layer
        images = functools.partial(layer.sample, self.images, self.temperature)
        draw = jax.jit(transform(images, model.transformed.dtype).apply)
        return np.hstack(list(on_host(draw(model.variables, jax.random.key(0))[0])))


def _own_set(loop: Loop) -> HeldOut:
    """The run's validation split, less what it trained on before its data changed."""
    if (found := next((x for x in loop.held_out if not x.prefix), None)) is None:
        raise UsageError(_NEEDS)
    return found


def _continue(model: CurrentModel, batch: Batch, ends: Sequence[int]) -> Iterator[Any]:
    prompts, answers = _prompts_and_answers(batch)
    limit = max(map(len, answers)) * (2 if ends else 1)
    found = (x.tokens for x in model.sample(prompts, limit, Sampler(0, stop_tokens=ends)))
    # With no end token, an answer is as long as its reference.
    return ((x if y[-1] in ends else x[: len(y)], y) for x, y in zip(found, answers, strict=True))


def _prompts_and_answers(batch: Batch) -> tuple[list[list[int]], list[list[int]]]:
    """The first stretch of each row that is scored, and its own document up to there."""
    prompts, answers = [], []
    tokens, *documents = batch.inputs
    for row, mask in enumerate(batch.mask):
        if not mask.ndim or mask[0]:
            raise UsageError(
                "GeneratedText needs data with prompts that aren't scored, such as Chat. For "
                "running text, use Samples."
            )
        first = int(mask.astype(bool).argmax())
        start = int((documents[0][row] == documents[0][row, first]).argmax()) if documents else 0
        prompts.append(tokens[row, start : first + 1].tolist())
        answers.append(
            batch.target[row, first:][: np.append(mask[first:] != 0, False).argmin()].tolist()
        )
    return prompts, answers


def _text(tokens: Sequence[int], vocabulary: Vocabulary | None, ends: Sequence[int]) -> str:
    tokens = list(itertools.takewhile(lambda token: token not in ends, tokens))
    return (
        "".join(vocabulary.decode(tokens)) if vocabulary else " ".join(map(str, tokens))
    ).strip()


def _decoded(
    references: Sequence[Sequence[int]], vocabulary: Vocabulary | None, ends: Sequence[int]
) -> list[str]:
    """Nothing matches what the tokenizer lost, not even an unknown token in an output."""
    texts = [_text(tokens, vocabulary, ends) for tokens in references]
    unknown = unknown_token(vocabulary) if vocabulary else -1
    mark = _text([unknown], vocabulary, ()) if unknown >= 0 else ""
    return [text.replace(mark, _LOST) for text in texts] if mark else texts
