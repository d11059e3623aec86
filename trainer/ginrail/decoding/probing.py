"""Finding out how a model can be decoded.

No trace shows that a layer mixes positions without keeping them in a cache, so the model is run.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ginrail.core import Transformed, Variables, transform
from ginrail.core.structure import observed_structure
from ginrail.decoding.cached import Cached
from ginrail.decoding.full_passes import Padding
from ginrail.decoding.halves import Halves
from ginrail.decoding.placement import on_host

# Of a difference in float32, as a share of the largest logit.
_TOLERANCE = 1e-4


def is_shipped(layer: Any) -> bool:
    """One of our models, made of our layers. Its cache is exact, or it says that it has none."""

    def is_ours(part: Any) -> bool:
        if isinstance(part, list | tuple | dict):
            return all(map(is_ours, part.values() if isinstance(part, dict) else part))
        if part is None or isinstance(part, int | float | str):
            return True
        is_known = type(part).__module__.startswith(("ginrail.", "ginrail_models."))
        return is_known and dataclasses.is_dataclass(part) and is_ours(vars(part))

    # A feed-forward that is given, such as a Conv, may mix positions with no cache.
    is_closed = getattr(layer, "feed_forward", None) is None
    return type(layer).__module__.startswith("ginrail_models.") and is_closed and is_ours(layer)


class Probe:
    """On one example, in float32 whatever the model's precision. New weights need no new trace."""

    def __init__(self, model: Transformed) -> None:
        self._model = transform(model.layer)
        self._halves = Halves(self._model)
        self._full, self._stepped = jax.jit(self._full_pass), jax.jit(self._steps)

    def max_len(self, variables: Variables, capacity: int, source: Sequence[Any]) -> int | None:
        """How many positions the model has learnt, if it has a limit."""
        # It notes the limit before it refuses a longer input.
        with observed_structure() as structure, contextlib.suppress(Exception):
            # A new function, since a cached trace would note nothing.
            jax.eval_shape(lambda *x: self._full_pass(*x), variables, _blank(capacity), source)
        return min(structure.max_lens, default=None)

    def cache_is_exact(self, variables: Variables, capacity: int, source: Sequence[Any]) -> bool:
        try:
            with jax.default_matmul_precision("highest"):
                arguments = variables, self._tokens(variables, capacity, source), source
                stepped = self._stepped(*arguments)
                return stepped is not None and _agree(self._full(*arguments), stepped)
        except jax.errors.TracerArrayConversionError:
            return True  # Under the caller's jit, there are no values to compare.
        except Exception:  # If it isn't about decoding, the full pass will raise it too.
            return False

    def padding(self, variables: Variables, capacity: int, source: Sequence[Any]) -> Padding:
        """How a full pass pads its tokens, so that few lengths are compiled."""
        short = min(7, capacity - 1)
        if not (short and all(self.takes(variables, n, source) for n in (short, 1))):
            return max
        with jax.default_matmul_precision("highest"):
            tokens = self._tokens(variables, short, source)
            padded = np.pad(tokens, [(0, 0), (0, _power_of_two(capacity, short) - short)])
            bare, longer = (self._full(variables, x, source) for x in (tokens, padded))
        return _power_of_two if _agree(bare, longer[:, :short]) else min

    def takes(self, variables: Variables, length: int, source: Sequence[Any] = ()) -> bool:
        try:
            self._full.eval_shape(variables, _blank(length), source)
        except Exception:  # Such as a model with a matrix over the positions.
            return False
        return True

    def _tokens(self, variables: Variables, length: int, source: Sequence[Any]) -> np.ndarray:
        vocabulary = self._full.eval_shape(variables, _blank(length), source).shape[-1]
        return np.random.default_rng(0).integers(vocabulary, size=(1, length), dtype=np.int32)

    def _full_pass(self, variables: Variables, tokens: jax.Array, source: Any) -> jax.Array:
        context = self._halves.context(variables, *_first_row(source))
        return self._halves.full_pass(variables, tokens, context).astype(jnp.float32)

    def _steps(self, variables: Variables, tokens: jax.Array, source: Any) -> jax.Array | None:
        """None if the model keeps no cache."""
        cached = Cached(self._model, tokens.shape[1])
        if not (cache := cached.start(variables, 1, *_first_row(source))).state:
            return None
        _, logits = jax.lax.scan(lambda *x: cached.step(variables, *x)[::-1], cache, tokens.T)
        return logits.swapaxes(0, 1)


def _blank(length: int) -> np.ndarray:
    return np.zeros((1, length), np.int32)


def _first_row(source: Any) -> Any:
    return jax.tree.map(lambda x: x[:1] if x.ndim else x, source)


def _power_of_two(capacity: int, length: int) -> int:
    return min(capacity, max(32, 2 ** (length - 1).bit_length()))


def _agree(full: jax.Array, other: jax.Array) -> bool:
    """A model may rule tokens out, by infinite or huge negative logits."""
    a, b = on_host(full), on_host(other)
    scale = np.abs(a[np.abs(a) < 1e4]).max(initial=0)
    return np.allclose(a, b, _TOLERANCE, _TOLERANCE * scale, equal_nan=True)
