"""muP's coordinate check: training moves each layer's output by as much at any width."""

import dataclasses
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ginrail.base.errors import UsageError, first_line
from ginrail.base.params import info_of
from ginrail.checks.subject import CheckFailed, ModelUnderTest, NotApplicable
from ginrail.core import Variables, transform
from ginrail.core.layer_outputs import outputs_of, unstacked_structure
from ginrail.layers.attention.gathered import unit_length, with_heads
from ginrail.optim import described_by
from ginrail.training.nontrainable import Nontrainable

# The rules hold at any base width, so two small copies of the model stand for it.
NARROW, WIDE = 32, 512
LAYERS, VOCABULARY, LENGTH, D_HEAD = 2, 256, 64, 16
STEPS, RATE = 3, 0.01
# Of the wide copy's sizes over the narrow one's. A step that is too large by the root of the width
# makes 4. Under right rules some terms vanish as that root, so only far less than 1/4 is a fault.
LEAST, MOST = 0.15, 1.75


def steadiness(subject: ModelUnderTest, seed: int) -> str:
    tokens = subject.batch.inputs[0][:, : LENGTH + 1] % VOCABULARY
    models = [_at_width(subject.trainer.model, width) for width in (NARROW, WIDE)]
    folded = _layers_with_multipliers(tokens, *models)
    narrow, wide = (_sizes(subject, model, tokens, seed) for model in models)
    worst = 1.0
    for name in (name for name in narrow if name not in folded):
        first, moved = (wide[name] + 1e-12) / (narrow[name] + 1e-12)
        # An output may start ever smaller, as the logits do.
        for verb, ratio in ("starts at", max(first, 1)), ("moves by", moved):
            if not LEAST < ratio < MOST:
                raise CheckFailed(
                    f"'{name}' {verb} {ratio:.2g} times as much at width {WIDE} as at {NARROW}. "
                    "Look at its parameters' roles, at sums over the width, and at the optimizer."
                )
            worst = max(worst, ratio, 1 / ratio)
    return f"from width {NARROW} to {WIDE}, each layer moves as much, within {worst:.1f} times"


def _at_width(model: Any, width: int) -> Any:
    def resized(x: Any, name: str = "") -> Any:
        if dataclasses.is_dataclass(x) and getattr(x, "role", None) != "output":
            own = [field.name for field in dataclasses.fields(x) if field.init]
            return replace(x, **{name: resized(getattr(x, name), name) for name in own})  # type: ignore[type-var]
        if type(x) in (list, tuple):
            return type(x)(resized(item, name) for item in x)
        if type(x) is dict:
            return {key: resized(item) for key, item in x.items()}
        if type(x) is int and name in ("d_model", "d_ff", "hidden", "features", "widths"):
            return max(1, round(x * NARROW / model.d_model)) * width // NARROW
        return x

    heads = (width if model.d_head else NARROW) // D_HEAD
    return replace(
        resized(model),
        base_width=NARROW,
        vocab_size=VOCABULARY,
        n_layers=min(model.n_layers, LAYERS),
        n_heads=heads,
        n_kv_heads=model.n_kv_heads and heads // 2,
        d_head=model.d_head and D_HEAD,
    )


def _layers_with_multipliers(tokens: np.ndarray, narrow: Any, wide: Any) -> set[str]:
    """Their outputs shrink on purpose. The scores and the logits show whether by enough."""
    key, inputs = jax.random.key(0), tokens[:, :-1]
    try:
        small, large = (jax.eval_shape(transform(x).init, key, inputs) for x in (narrow, wide))
    except UsageError as error:
        raise NotApplicable(f"it can't be built at other widths ({first_line(error)})") from None
    infos = {path: info_of(large.constants, path) for path in large.params}
    for path, info in infos.items():
        x, growth = large.params[path], info.wider_in * info.wider_out
        if info.is_matrix(x.ndim) and 2 * x.size < growth * small.params[path].size:
            raise NotApplicable(f"the size of '{path}' doesn't follow from the width")
    return {path.rpartition("/")[0] for path, info in infos.items() if info.multiplier != 1}


def _sizes(
    subject: ModelUnderTest, layer: Any, tokens: np.ndarray, seed: int
) -> dict[str, np.ndarray]:
    """For each layer in order: the mean size of its first output, and of the change in it."""
    model, inputs = transform(layer), tokens[:, :-1]
    structure, nontrainable = unstacked_structure(model, inputs), Nontrainable(subject.trainer)
    optimizer, settings = nontrainable.optimizer, dict(nontrainable.first_inputs().hyperparameters)
    if "learning_rate" in optimizer.arguments:  # A warm-up's first would move nothing.
        settings["learning_rate"] = RATE

    def coordinates(variables: Variables) -> dict[str, Any]:
        logits, found = outputs_of(model, structure.outputs, variables, inputs)
        scale = getattr(layer, "attention_scale", None)
        for path, (_, (heads, size)) in structure.patterns.items():
            found[f"{path}/scores"] = _scores(found, path, heads, size, scale)
        return {name: x for name, x in found.items() if _is_float(x)} | {"logits": logits}

    def measure(key: jax.Array) -> dict[str, jax.Array]:
        first = model.init(key, inputs, mode="eval")

        def loss(params: Any) -> jax.Array:
            logits, _ = model.apply(replace(first, params=params), jax.random.key(0), inputs)
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        def step(carry: Any, _: None) -> Any:
            params, state = carry
            value, grads = jax.value_and_grad(loss)(params)
            updates, state = optimizer.update(settings, grads, state, params, value)
            return (optax.apply_updates(params, updates), state), None

        with described_by(first.constants):
            start = first.params, optimizer.init(settings, first.params)
            (params, _), _ = jax.lax.scan(step, start, length=STEPS)
        both = jax.tree.map(lambda *xs: jnp.stack(xs), first, replace(first, params=params))
        return {
            name: jnp.stack([abs(before).mean(), abs(after - before).mean()])
            for name, (before, after) in jax.lax.map(coordinates, both).items()
        }

    with subject.trainer.active():  # These keys' draws compile fastest.
        sizes = jax.device_get(jax.jit(measure)(jax.random.key(seed, impl="unsafe_rbg")))
    return {name: sizes[name] for name in (*structure.outputs, *sizes) if name in sizes}


def _scores(
    outputs: dict[str, Any], path: str, heads: int, size: int, scale: float | None
) -> jax.Array:
    """Between all queries and keys of one attention layer, without their positions."""
    found = (outputs.get(f"{path}/{x}_norm", outputs.get(f"{path}/{x}")) for x in ("query", "key"))
    q, *k = (x.reshape(*x.shape[:2], -1, size) for x in found if x is not None)
    keys = with_heads(k[0], heads) * size**-0.5 if k else unit_length(q)
    return jnp.einsum("bqhd,bkhd->bhqk", q, keys) * (scale * size**0.5 if scale else 1)


def _is_float(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
