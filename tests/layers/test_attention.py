"""Each pattern against a loop that lists the keys of one query at a time."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ginrail import UsageError
from ginrail.core import transform
from ginrail.layers import (
    CrossAttention,
    DotProductAttention,
    LocalAttention,
    LSHAttention,
    SelfAttention,
)
from ginrail.layers.attention import banded, hashing
from support.checks import KEY, assert_close, normal, random_variables, run, slow


def numpy_buckets(q, n_hashes, factors):
    rotation = np.random.RandomState(0).standard_normal((n_hashes, q.shape[-1], sum(factors) // 2))
    buckets, turned = 0, np.einsum("td,rdn->rtn", q, rotation)
    parts = np.split(turned, np.cumsum(factors)[:-1] // 2, -1)
    for factor, part in zip(factors, parts, strict=True):
        buckets = buckets * factor + np.concatenate([part, -part], -1).argmax(-1)
    return buckets


def keys_seen(pattern, q, k, group, t):
    """With a key once for each round that finds it."""
    same = [s for s in range(len(q)) if group[s] == group[t]]
    if pattern.next_values and not isinstance(pattern, LSHAttention):
        return [s for s in same if s < t][-(pattern.window or len(q)) :] or [t]
    if isinstance(pattern, DotProductAttention):
        return [s for s in same if s <= t or not pattern.causal]
    if isinstance(pattern, LocalAttention):
        return [s for s in same if t - pattern.window < s <= t]
    seen = []
    for bucket in numpy_buckets(q, pattern.n_hashes, np.atleast_1d(pattern.n_buckets)):
        seen += [s for s in same if s < t and bucket[s] == bucket[t]][-pattern.chunk_len :]
    if pattern.hard_k:
        seen = sorted(set(seen), key=lambda s: -q[t] @ k[s])[: pattern.hard_k]
    return seen or [t]


def brute_force(pattern, q, k, mask):
    """[batch, heads, query, key]: how many times each key counts."""
    batch, length, heads, _ = q.shape
    counts = np.zeros((batch, heads, length, length), np.float32)
    for b, h, t in itertools.product(range(batch), range(heads), range(length)):
        np.add.at(counts[b, h, t], keys_seen(pattern, q[b, :, h], k[b, :, h], mask[b], t), 1)
    return counts


def weigh(xp, counts, q, k, v, next_values=False):
    weights = counts * xp.exp(xp.einsum("bqhd,bkhd->bhqk", q, k))
    if next_values:  # An earlier key's weight goes to the token after it.
        weights = xp.tril(weights, -1) @ np.eye(q.shape[1], k=1) + xp.triu(weights)
    return xp.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)


PATTERNS = [
    DotProductAttention(),
    DotProductAttention(chunk_size=7),
    DotProductAttention(causal=False, chunk_size=7),
    LocalAttention(5),
    LSHAttention(4, 1, 4),
    LSHAttention(2, 3, 7),
    LSHAttention((2, 4), 2, 3),
    LSHAttention(4, 3, 4, hard_k=3),
    LSHAttention((2, 4), 2, 3, next_values=True),
    LSHAttention(4, 3, 4, hard_k=3, next_values=True),
    DotProductAttention(chunk_size=7, next_values=True),
    LocalAttention(5, next_values=True),
]
# Every pattern is quick with a mask, and one of each kind without.
ONE_OF_EACH = PATTERNS[1], PATTERNS[3], PATTERNS[5]
CASES = [
    (pattern, *shape) if shape[1] or pattern in ONE_OF_EACH else slow(pattern, *shape)
    for shape in [(1, False), (45, False), (32, True)]
    for pattern in PATTERNS
]


@pytest.mark.parametrize(("pattern", "length", "masked"), CASES, ids=str)
def test_outputs_and_gradients_equal_brute_force(pattern, length, masked, monkeypatch):
    monkeypatch.setitem(banded.TILE_SLOTS, "cpu", 20)  # so that bands cross tiles
    q, k, v, weights = (normal(2, length, 2, 6, seed=seed) / 2 for seed in range(4))
    # Padding at the start of one example; two documents and padding in the other.
    groups = np.stack([np.arange(length) >= 5, np.digitize(np.arange(length), [9, 25]) % 3 + 1])
    mask = groups if masked else None

    def keys(q, k):
        return q / (q**2).sum(-1, keepdims=True) ** 0.5 if pattern.shares_keys else k

    counts = brute_force(pattern, q, keys(q, k), groups * masked)
    model = transform(lambda *qkv: pattern.attend(*qkv, mask, None))

    def with_gradients(function):
        y, pull_back = jax.vjp(lambda q, k, v: function(q, keys(q, k), v), q, k, v)
        return y, pull_back(weights)

    variables = jax.eval_shape(model.init, KEY, q, k, v)
    y, gradients = jax.jit(lambda: with_gradients(lambda *x: model.apply(variables, None, *x)[0]))()
    is_next = pattern.next_values
    assert_close(y, weigh(np, counts, q, keys(q, k), v, is_next))
    assert_close(gradients, with_gradients(lambda *x: weigh(jnp, counts, *x, is_next))[1], 1e-4)


@pytest.mark.parametrize(
    "pattern", [DotProductAttention(), LocalAttention(8), LSHAttention(2, 2, 8)], ids=str
)
@pytest.mark.slow
def test_dropout_is_unbiased_and_has_the_right_gradient(pattern):
    q, k, v, direction = (normal(1024, 24, 1, 4, seed=seed) / 2 for seed in range(4))
    model = transform(lambda *qkv: pattern.attend(*qkv, None, jnp.float32(0.3)))
    variables = jax.eval_shape(model.init, KEY, q, k, v)
    attend = jax.jit(lambda *qkv: model.apply(variables, KEY, *qkv, mode="train")[0])
    ones = attend(q, k, np.ones_like(v))
    assert abs(ones.mean() - 1) < 0.015 and ones.std() > 0.1

    def along(t):
        longer = q * (1 + t * direction[..., :1])  # which stays in its bucket
        return (attend(longer, k + t * direction, v + t * direction) * direction).mean()

    assert_close(jax.jit(jax.grad(along))(0.0), (along(0.02) - along(-0.02)) / 0.04, 2e-4)


def test_dropout_is_shared_across_chunks():
    zeros = np.zeros((1, 32, 1, 4), np.float32)
    y, _ = run(lambda x: LocalAttention(8).attend(x, x, x + 1, None, jnp.float32(0.5)), zeros)
    assert np.array_equal(y[0, 8:16], y[0, 24:]) and y[0, 8:16].std() > 0


def test_the_sort_is_right_even_where_packed_keys_would_overflow():
    buckets = np.random.default_rng(0).integers(2**30 - 3, 2**30, (2, 50), dtype=np.int32)
    order, _ = hashing.sort_by_bucket(jnp.asarray(buckets), 2**30)
    assert np.array_equal(order, np.argsort(buckets, kind="stable"))


def test_many_buckets_are_factored_and_an_odd_count_is_refused():
    assert hashing.bucket_factors(2048) == (32, 64)
    with pytest.raises(UsageError, match="even number"):
        run(SelfAttention(LSHAttention(5)), normal(1, 4, 8))


def test_the_published_form_equals_brute_force():
    q, k, v = (normal(1, 22, 1, 6, seed=seed) / 2 for seed in range(3))
    counts = np.zeros((22, 22))
    for buckets in numpy_buckets(q[0, :, 0], 2, [4]):
        chunk = np.argsort(np.argsort(buckets, kind="stable")) // 5
        counts += np.isin((chunk[:, None] - chunk) % 5, [0, 1]) * np.tri(22, k=-1)
    counts += np.diag(counts.sum(1) == 0)
    y, _ = run(lambda *qkv: LSHAttention(4, 2, 5, published=True).attend(*qkv, None, None), q, k, v)
    assert_close(y, weigh(np, counts, q, k, v))


@pytest.mark.parametrize("option", [{"hard_k": 2}, {"next_values": True}], ids=str)
def test_the_published_form_refuses_the_options_that_it_lacks(option):
    with pytest.raises(UsageError, match=f"has no {min(option)}"):
        run(SelfAttention(LSHAttention(4, published=True, **option)), normal(1, 4, 8))


@pytest.mark.parametrize(
    "pattern",
    [
        DotProductAttention(window=3, next_values=True),
        slow(LocalAttention(3, next_values=True)),
        slow(LSHAttention(2, 2, 3, next_values=True)),
    ],
    ids=str,
)
def test_a_layer_with_next_values_and_grouped_heads_equals_numpy(pattern):
    # A number that comes again starts a new document: its last key would bring another's value.
    mask, documents = (np.repeat([x], [2, 6, 1, 5, 2], 1) for x in ([0, 1, 2, 1, 0], range(5)))
    layer, x = SelfAttention(pattern, 4, n_kv_heads=2), normal(1, 16, 8)
    variables = random_variables(layer, x)
    assert set(variables.params) == {"query/kernel", "value/kernel", "output/kernel"}
    q, v = ((x @ variables.params[f"{n}/kernel"]).reshape(1, 16, -1, 2) for n in ("query", "value"))
    k = q / np.linalg.norm(q, axis=-1, keepdims=True)
    mixed = weigh(np, brute_force(pattern, q, k, documents), q, k, v.repeat(2, 2), True)
    y, _ = jax.jit(transform(layer).apply)(variables, None, x, mask)
    assert_close(y, mixed.reshape(x.shape) @ variables.params["output/kernel"])


def test_next_values_need_causal_attention():
    with pytest.raises(UsageError, match="next_values needs causal"):
        run(SelfAttention(DotProductAttention(causal=False, next_values=True)), normal(1, 4, 8))


def test_cross_attention_matches_numpy():
    x, memory, mask = normal(2, 3, 4), normal(2, 5, 6), np.arange(5) < np.array([[5], [2]])
    y, variables = run(CrossAttention(2, chunk_size=2), x, memory, mask)
    q, k, v = (
        (z @ variables.params[f"{name}/kernel"]).reshape(2, -1, 2, 3)
        for name, z in [("query", x), ("key", memory), ("value", memory)]
    )
    mixed = weigh(np, mask[:, None, None], q / 3**0.5, k, v).reshape(2, 3, 6)
    assert_close(y, mixed @ variables.params["output/kernel"])


def test_exact_attention_needs_memory_linear_in_the_length():
    model = transform(SelfAttention(DotProductAttention(chunk_size=64), 2))

    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, length, 16), jnp.float32)
        gradient = jax.jit(jax.grad(lambda v, x: model.apply(v, None, x)[0].sum()))
        compiled = gradient.lower(jax.eval_shape(model.init, KEY, x), x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8192) < 4.5 * temporary_bytes(2048)
