"""Picking tokens on the devices, with no sort of the vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ginrail.decoding.placement import by_rows

# The most tokens that one call draws for a row. Between calls, the host hears signals.
MOST_AT_ONCE = 64
_BLOCK = 256


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rule:
    """A `Sampler` as compiled code takes it. None turns a part off, and other values of a part
    need no new trace."""

    temperature: Any
    top_p: Any
    penalty: Any
    stop_tokens: Any
    top_k: int | None = field(metadata={"static": True})


class Rows(NamedTuple):
    """Each array has the batch as its first axis."""

    # Two words of 32 bits.
    seed: Any
    # How many tokens it has drawn, and the last.
    count: Any
    token: Any
    has_ended: Any
    # Which of the vocabulary's tokens it has, if there is a penalty.
    seen: Any


@jax.jit
def draw(rule: Rule, rows: Rows, logits: jax.Array) -> Rows:
    def of_row(row: Rows, logits: jax.Array) -> Rows:
        if rule.penalty is not None:
            lowered = jnp.where(logits < 0, logits * rule.penalty, logits / rule.penalty)
            logits = jnp.where(row.seen, lowered, logits)
        key = jax.random.wrap_key_data(row.seed, impl="threefry2x32")
        token = _pick(rule, jax.random.fold_in(key, row.count), logits).astype(jnp.int32)
        seen = None if row.seen is None else row.seen.at[token].set(True)
        has_ended = row.has_ended | (token == rule.stop_tokens).any()
        return Rows(row.seed, row.count + 1, token, has_ended, seen)

    return by_rows(jax.vmap(of_row)(rows, logits), logits)


def draw_many(
    step: Callable[[Any, jax.Array], tuple[jax.Array, Any]],
    cache: Any,
    rule: Rule,
    rows: Rows,
    count: jax.Array,
) -> tuple[jax.Array, Rows, Any]:
    """Steps and draws `count` times, or until all rows have ended. The tokens are
    [batch, MOST_AT_ONCE], and mean nothing after a row's end."""

    def goes_on(state: Any) -> jax.Array:
        index, _, rows, _ = state
        return (index < count) & ~rows.has_ended.all()

    def next_token(state: Any) -> Any:
        index, tokens, rows, cache = state
        logits, cache = step(cache, rows.token)
        rows = draw(rule, rows, logits)
        return index + 1, tokens.at[:, index].set(rows.token), rows, cache

    tokens = jnp.zeros((len(rows.token), MOST_AT_ONCE), jnp.int32)
    return jax.lax.while_loop(goes_on, next_token, (0, tokens, rows, cache))[1:]


def _pick(rule: Rule, key: jax.Array, logits: jax.Array) -> jax.Array:
    if rule.temperature is None:
        return logits.argmax()
    if rule.top_k is not None and rule.top_k < len(logits):
        logits, tokens = jax.lax.top_k(logits, rule.top_k)
        return tokens[_pick(replace(rule, top_k=None), key, logits)]
    logits = (logits - logits.max()) / rule.temperature
    if rule.top_p is None:
        return _categorical(key, logits)
    return _from_nucleus(key, logits, rule.top_p)


def _from_nucleus(key: jax.Array, logits: jax.Array, top_p: jax.Array) -> jax.Array:
    """By rejection. A token outside the nucleus rules out all that are less likely, so each try
    about halves the probability that is left outside."""
    probabilities, tokens = jax.nn.softmax(logits), jnp.arange(len(logits))

    def is_before(token: jax.Array) -> jax.Array:
        return (logits > logits[token]) | ((logits == logits[token]) & (tokens < token))

    def is_outside(state: Any) -> jax.Array:
        mass = jnp.where(is_before(state[1]), probabilities, 0).sum()
        return (mass >= top_p) & (mass > 0)

    def again(state: Any) -> Any:
        tries, token = state
        left = jnp.where(is_before(token), logits, -jnp.inf)
        return tries + 1, _categorical(jax.random.fold_in(key, tries), left)

    first = _categorical(jax.random.fold_in(key, 0), logits)
    return jax.lax.while_loop(is_outside, again, (1, first))[1]


def _categorical(key: jax.Array, logits: jax.Array) -> jax.Array:
    """A block, and then a token in it: noise for every token would take a CPU longer than the head.
    With a running sum in place of noise, rounding would often decide between rare tokens."""
    if len(logits) <= _BLOCK:
        return jax.random.categorical(key, logits)
    padded = jnp.pad(logits, (0, -len(logits) % _BLOCK), constant_values=-jnp.inf)
    blocks, (first, second) = padded.reshape(-1, _BLOCK), jax.random.split(key)
    block = jax.random.categorical(first, jax.nn.logsumexp(blocks, 1))
    return block * _BLOCK + jax.random.categorical(second, blocks[block])
