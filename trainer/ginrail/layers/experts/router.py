"""Choosing each token's experts, and keeping their loads even."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from ginrail.base.ranges import NonNegative, Positive
from ginrail.core import (
    add_loss,
    control,
    is_initializing,
    log_metric,
    mode,
    param,
    remember,
    splittable,
    state,
)
from ginrail.core.frame import current_frame
from ginrail.core.terms import position_weights
from ginrail.core.variables import Initializer
from ginrail.layers.experts.load import BIAS, BIAS_RATE, LOAD, counted
from ginrail.layers.initializers import Normal

_SMALL = Normal()
_TINY = 1e-15  # Its square, in a quotient's gradient, is still a float32.


@splittable
@dataclass(frozen=True)
class Router:
    """[batch, length, features] -> each token's experts and their gates, [batch, length, top_k].

    It computes in float32. Its load is balanced only under a Trainer, which counts the whole batch.

    Args:
        scores: `'softmax'` over all experts, or a `'sigmoid'` for each.
        renormalize: whether a token's gates are scaled to sum to 1, which equals a softmax after
            the top k. By default they are, unless `top_k` is 1, where no gradient would be left.
        scale: multiplies the gates.
        balance_weight: of Switch Transformer's loss, which is taken with the last step's load. A
            schedule can set it. None leaves the loss out.
        bias_rate: how far each step moves a bias against the expert's load, as in DeepSeek-V3. It
            sways the choice and not the gates. A schedule sets it as `expert_bias_rate`. None
            leaves the bias out.
        init: the kernel's initializer.
    """

    scores: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool | None = None
    scale: Positive = 1.0
    balance_weight: NonNegative | None = 0.01
    bias_rate: NonNegative | None = None
    init: Initializer = _SMALL

    def __call__(self, x: jax.Array, n_experts: int, top_k: int) -> tuple[jax.Array, jax.Array]:
        shape = x.shape[-1], n_experts
        kernel = param("kernel", shape, self.init, jnp.float32, ("model", None), "output")
        logits = jnp.matmul(x.astype(jnp.float32), kernel, precision="highest")
        scores = jax.nn.softmax(logits) if self.scores == "softmax" else jax.nn.sigmoid(logits)
        ranked = logits  # Scores may round to a tie.
        if self.bias_rate is not None:
            control(BIAS_RATE, self.bias_rate)
            ranked = scores + state(BIAS, lambda: jnp.zeros(n_experts))
        choices = remember(lambda: jax.lax.top_k(jax.lax.stop_gradient(ranked), top_k)[1])
        is_chosen = jax.nn.one_hot(choices, n_experts)
        gates = (is_chosen * scores[..., None, :]).sum(-1)
        if self.renormalize or (self.renormalize is None and top_k > 1):
            gates = _shares(gates)
        if current_frame().collects_terms or (is_initializing() and mode() == "train"):
            self._report(_shares(scores))
            weights = position_weights(*x.shape[:2])[..., None, None]
            gates = counted(gates, (weights * is_chosen).sum((0, 1, 2)))
        return choices, self.scale * gates

    def _report(self, shares: jax.Array) -> None:
        count = shares.shape[-1]
        load = state(LOAD, lambda: jnp.full(count, 1 / count, jnp.float32))
        log_metric("router_entropy", jax.scipy.special.entr(shares).sum(-1))
        if self.balance_weight is not None:
            # With this step's load it would be a product of two means, which parts can't add up to.
            weight = control("balance_weight", self.balance_weight)
            add_loss("balance_loss", weight * count * (shares * load).sum(-1))


def _shares(x: jax.Array) -> jax.Array:
    return x / jnp.maximum(x.sum(-1, keepdims=True), _TINY)
