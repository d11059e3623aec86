"""Whether an output depends on what it shouldn't: later tokens, padding, or how it is computed."""

import numpy as np

from ginrail.base.errors import UsageError, first_line
from ginrail.checks.subject import (
    TOLERANCE,
    CheckFailed,
    ModelUnderTest,
    NotApplicable,
    differences,
    is_tokens,
)
from ginrail.decoding.cached import Cached
from ginrail.layers.attention.documents import leak_in

DECODED_TOKENS = 256


def future(subject: ModelUnderTest, seed: int) -> str:
    index, inputs = _history(subject), list(subject.batch.inputs)
    tokens, rng = inputs[index], np.random.default_rng(seed)
    length, choices = tokens.shape[1], max(2, int(tokens.max()) + 1)
    others = ((tokens + rng.integers(1, choices, tokens.shape)) % choices).astype(tokens.dtype)
    for mode in ("eval", "train"):
        before = subject.outputs(seed, subject.batch.inputs, mode)
        for cut in sorted({1, length // 3 or 1, length // 2, length - 1}):
            inputs[index] = np.where(np.arange(length) < cut, tokens, others)
            gaps = differences(before[:, :cut], subject.outputs(seed, inputs, mode)[:, :cut])
            if gaps.max() > TOLERANCE:
                raise CheckFailed(
                    f"in {mode} mode, the output at position {np.argmax(gaps > TOLERANCE)} changed "
                    f"with the tokens from {cut} on. Look for attention that isn't causal, or a "
                    "mean, convolution or norm over the length."
                )
    return "earlier outputs don't change with later tokens"


def padding(subject: ModelUnderTest, seed: int) -> str:
    if subject.history is None and not subject.is_padded:
        raise NotApplicable("the inputs aren't padded sequences")
    inputs = subject.batch.inputs
    count = max(1, min(x.shape[1] for x in inputs if is_tokens(x)) // 2 - 1)
    padded = [x * (np.arange(x.shape[1]) < count) if is_tokens(x) else x for x in inputs]
    try:
        short = subject.outputs(seed, [x[:, :count] if is_tokens(x) else x for x in inputs])
    except (TypeError, ValueError):
        raise NotApplicable("the model takes only one length") from None
    long = subject.outputs(seed, padded)
    gap = differences(short, long if long.shape == short.shape else long[:, :count]).max()
    if gap > TOLERANCE:
        raise CheckFailed(
            f"padding {count} tokens with zeros changed their outputs by {gap:.1%}. Mask token 0 "
            "in attention, pooling and recurrent layers."
        )
    return "padding doesn't change an output"


def documents(subject: ModelUnderTest, seed: int) -> str:
    patterns = subject.structure.patterns
    if patterns and (leak := leak_in(patterns, max(2, *subject.batch.inputs[0].shape[1:2]))):
        raise CheckFailed(f"{leak}.")
    if not subject.is_packed:
        if not patterns:
            raise NotApplicable("the data isn't packed")
        return "the attention patterns would keep documents apart"
    tokens = subject.batch.inputs[0]
    start, length = tokens.shape[1] // 2 | 1, tokens.shape[1]
    numbers = np.broadcast_to(1 + (np.arange(length, dtype=np.int32) >= start), tokens.shape)
    second = subject.outputs(seed, [tokens, numbers])[:, start:]
    first = subject.outputs(seed, [np.roll(tokens, -start, 1), 3 - np.roll(numbers, -start, 1)])
    if (gap := differences(first[:, : length - start], second).max()) > TOLERANCE:
        raise CheckFailed(
            f"a document's outputs change by {gap:.1%} when another stands before it. Give the "
            "second input to every layer that reads positions or other tokens, or don't pack."
        )
    return "a document's outputs don't change with its place in a row"


def decoding(subject: ModelUnderTest, seed: int) -> str:
    index, inputs = _history(subject), subject.batch.inputs
    # Later inputs, such as the numbers of packed documents, have no part in decoding.
    source, tokens = inputs[:index], inputs[index]
    full = subject.outputs(seed, inputs[: index + 1])[:, :DECODED_TOKENS]
    decoder, variables, steps = Cached(subject.model, tokens.shape[1]), subject.variables(seed), []
    try:
        cache = decoder.start(variables, len(tokens), *source)
        for column in tokens.T[:DECODED_TOKENS]:
            logits, cache = decoder.step(variables, cache, column)
            steps.append(logits)
    except UsageError as error:  # A layer's own word that it has no cache.
        raise NotApplicable(f"the model doesn't decode ({first_line(error)})") from None
    except Exception as error:
        raise CheckFailed(
            f"a token at a time, it raises {type(error).__name__}: {first_line(error)}. Fix the "
            "layer's decoding, or raise ginrail.UsageError there if it has none."
        ) from None
    gaps = differences(full, np.stack(steps, 1))
    if gaps.max() > TOLERANCE:
        raise CheckFailed(
            f"a token at a time, the logits differ from position {np.argmax(gaps > TOLERANCE)} on, "
            f"by up to {gaps.max():.1%}. A layer that reads positions or earlier tokens must keep "
            "them in state when mode() is 'decode'. Until then, sampling takes a full pass a token."
        )
    return f"{len(steps)} cached steps give the logits of the full pass"


def _history(subject: ModelUnderTest) -> int:
    if subject.history is None:
        raise NotApplicable("the targets aren't the next tokens of an input")
    return subject.history
