"""Sentences in batches of a few shapes, and their translation."""

from collections.abc import Iterator, Sequence

import numpy as np

from ginrail.data.loading.padded import pad
from ginrail.data.tokenizers import END, PADDING
from ginrail.decoding import Beams, Decoder, beam_search

_BATCH = 32


def translate(decoder: Decoder, sources: Sequence[Sequence[int]], beams: int) -> list[list[int]]:
    search, found = Beams(beams, stop_tokens=[END]), dict[int, list[int]]()
    for rows, batch in padded_batches(sources, decoder.capacity):
        # The same limit for a sentence, whatever it is batched with.
        limit = min(decoder.capacity, 2 * batch.shape[1])
        outputs = beam_search(decoder, [[END]] * len(batch), limit, search, [batch])
        found |= zip(rows, outputs, strict=False)
    return [found[row] for row in range(len(sources))]


def padded_batches(
    sentences: Sequence[Sequence[int]], length: int, padding: int = PADDING
) -> Iterator[tuple[list[int], np.ndarray]]:
    """Each with the indices of its sentences."""
    longest = max([length, *map(len, sentences)])
    widths = [max(16, 2 ** (len(tokens) - 1).bit_length()) for tokens in sentences]
    widths = [min(x, longest) for x in widths]
    for width in sorted(set(widths)):
        members = [row for row, own in enumerate(widths) if own == width]
        for rows, filled in equal_batches(members):
            yield rows, pad([sentences[row] for row in filled], width, padding)


def equal_batches(members: list[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Each also filled up to one size, so that it is compiled once."""
    size = 1 if len(members) == 1 else _BATCH
    for start in range(0, len(members), size):
        rows = members[start : start + size]
        yield rows, (rows * size)[:size]
