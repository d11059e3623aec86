"""How likely a model finds many short answers, in few shapes and with little padding."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from ginrail.core import Layer, Transformed, Variables
from ginrail.core.capabilities import HasHead
from ginrail.core.log_probs import token_scores
from ginrail.data.datasets.questions import Answer, laid_out
from ginrail.data.loading.batches import Batch
from ginrail.data.loading.packed import best_fit
from ginrail.decoding.probing import Probe, is_shipped

# The feature that numbers the group to which each target is added.
GROUP = "group"
_LEAST_WIDTH, _LEAST_PACKED, _TOKENS_PER_DEVICE = 32, 256, 2048


def group_totals(model: Layer, batch: Batch, chunk_size: int, groups: int) -> jax.Array:
    """[groups, 3]: the summed log-probabilities of each one's targets, how many of those greedy
    decoding misses, and how many there are."""
    # Small enough that whole chunks of the contexts are skipped.
    chunk_size = min(chunk_size, max(256, batch.target.size // 8))
    log_probs, is_greedy = token_scores(model, batch.inputs, batch.target, chunk_size, batch.mask)
    values, mask = jnp.stack([log_probs, ~is_greedy, jnp.ones_like(log_probs)], -1), batch.mask
    weighted = jnp.where(mask[..., None] != 0, values * mask[..., None], 0)
    return jax.ops.segment_sum(weighted.reshape(-1, 3), batch.features[GROUP].ravel(), groups)


def can_pack(model: Layer, is_packed: bool, step_version: int) -> bool:
    """Whether it keeps a row's documents apart. In older steps, their positions run on."""
    return step_version > 1 and (is_packed or (is_shipped(model) and isinstance(model, HasHead)))


@dataclass(frozen=True)
class Likelihoods:
    model: Transformed
    variables: Variables
    context: int
    pack: bool
    # From global batches to the `group_totals` of each.
    totals: Callable[[Iterator[Batch]], Iterable[np.ndarray]]
    # A batch has a multiple of so many rows.
    rows: int = 1
    devices: int = 1

    def of(self, answers: Sequence[Answer]) -> tuple[np.ndarray, np.ndarray]:
        """Each one's log-probability, and whether greedy decoding gives it."""
        new = [*answers[:1], *map(_without_shared, answers[1:], answers)]
        plan = list(self._plan(np.array([len(x.tokens) - 1 for x in new], int)))
        batches = (self._batch([[new[x] for x in row] for row in rows], n) for rows, n in plan)
        by_token: dict[int, np.ndarray] = {}
        for totals, (rows, _) in zip(self.totals(batches), plan, strict=True):
            members = np.concatenate(rows).tolist()
            parts = np.split(totals, np.cumsum([new[x].count for x in members]))
            by_token |= zip(members, map(np.copy, parts), strict=False)
        found, whole = np.zeros((len(answers), 3)), np.zeros((0, 3))
        for index, answer in enumerate(answers):
            whole = np.concatenate([whole[: answer.count - new[index].count], by_token[index]])
            found[index] = whole.sum(0)
        return found[:, 0], found[:, 1] == 0

    def _plan(self, lengths: np.ndarray) -> Iterator[tuple[list[np.ndarray], int]]:
        """For each batch, the members of its rows, and its width."""
        least = _LEAST_PACKED if self.pack else _LEAST_WIDTH
        widths = 2 ** np.ceil(np.log2(np.maximum(lengths, least))).astype(int)
        widths = np.minimum(widths, self.context)
        if not is_shipped(self.model.layer):  # It may take only the length that it was trained at.
            takes = Probe(self.model).takes
            refused = [x for x in set(widths.tolist()) if not takes(self.variables, x)]
            widths[np.isin(widths, refused)] = self.context
        for width in np.unique(widths).tolist():
            members = np.flatnonzero(widths == width)
            order, ends = np.arange(len(members)), np.arange(len(members)) + 1
            if self.pack:
                order, ends = best_fit(lengths[members], width)
            rows = np.split(members[order], ends[:-1])
            most = self.rows * max(1, _TOKENS_PER_DEVICE * self.devices // (width * self.rows))
            count = -(-len(rows) // most)
            size = self.rows * -(-len(rows) // (count * self.rows))
            rows += [members[:0]] * (-len(rows) % size)
            yield from ((rows[start : start + size], width) for start in range(0, len(rows), size))

    def _batch(self, rows: Sequence[Sequence[Answer]], width: int) -> Batch:
        features, target = laid_out(rows, width)
        inputs = (features["input"], features["documents"])[: 1 + self.pack]
        mask = features["mask"]
        # Each scored token is a group of its own.
        groups = (mask != 0).cumsum(dtype=np.int32).reshape(mask.shape) - 1
        return Batch(inputs, target, mask, {GROUP: groups})


def _without_shared(answer: Answer, previous: Answer) -> Answer:
    """A question's answers often begin alike, and the head need score that part only once."""
    if len(answer.tokens) - answer.count != len(previous.tokens) - previous.count:
        return answer
    size = min(len(answer.tokens), len(previous.tokens))
    shared = int(np.cumprod(answer.tokens[:size] == previous.tokens[:size]).sum())
    return answer._replace(count=min(answer.count, len(answer.tokens) - shared))
