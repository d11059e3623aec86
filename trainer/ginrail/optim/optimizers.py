"""Optax's optimizers, with annotated arguments. A schedule can set any number here by name."""

from typing import Any

import jax
import optax

from ginrail.base.ranges import Count, NonNegative, Positive, Rate
from ginrail.optim import mup
from ginrail.optim.tensors import described_at, per_tensor


def Adam(
    learning_rate: NonNegative = 1e-3, b1: Rate = 0.9, b2: Rate = 0.999, eps: Positive = 1e-8
) -> optax.GradientTransformation:
    """Adam, without weight decay.

    Args:
        learning_rate: the step size, unless a schedule sets it.
        b1, b2: the decays of the first and second moments.
        eps: added to the root of the second.
    """
    return per_tensor(mup.entrywise(optax.adam(learning_rate, b1, b2, eps)))


def AdamW(
    learning_rate: NonNegative = 1e-3,
    b1: Rate = 0.9,
    b2: Rate = 0.999,
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.01,
) -> optax.GradientTransformation:
    """Adam with decoupled weight decay, which spares biases and norms.

    Args:
        learning_rate, b1, b2, eps: as in `Adam`.
        weight_decay: at each step, matrices shrink by this times the learning rate.
    """
    adamw = optax.adamw(learning_rate, b1, b2, eps, weight_decay=weight_decay, mask=_matrices)
    return per_tensor(mup.entrywise(adamw))


def Adafactor(
    learning_rate: NonNegative = 1e-2,
    decay_rate: Positive = 0.8,
    momentum: Rate | None = None,
    multiply_by_parameter_scale: bool = True,
    min_dim_size_to_factor: Count = 128,
) -> optax.GradientTransformation:
    """Adafactor, which keeps a row and a column of statistics for each large matrix.

    Args:
        learning_rate: the step size, unless a schedule sets it.
        decay_rate: the exponent in the second moment's decay, 1 - step^-decay_rate.
        momentum: the decay of the updates' moving average. None keeps none.
        multiply_by_parameter_scale: whether a tensor's update is scaled by its root mean square.
        min_dim_size_to_factor: a matrix is factored if both its sides are this long.
    """
    adafactor = optax.adafactor(
        learning_rate,
        min_dim_size_to_factor,
        decay_rate,
        multiply_by_parameter_scale=multiply_by_parameter_scale,
        momentum=momentum,
    )
    return per_tensor(adafactor)


def RMSProp(
    learning_rate: NonNegative = 1e-3,
    decay: Rate = 0.9,
    eps: Positive = 1e-8,
    momentum: Rate | None = None,
) -> optax.GradientTransformation:
    """RMSProp, with optional momentum.

    Args:
        learning_rate: the step size, unless a schedule sets it.
        decay: of the moving average of squared gradients.
        eps: added to that average, under the root.
        momentum: the share of the last update that is kept. None keeps none.
    """
    return per_tensor(mup.entrywise(optax.rmsprop(learning_rate, decay, eps, momentum=momentum)))


def SGD(
    learning_rate: NonNegative = 1e-2,
    momentum: Rate = 0.9,
    nesterov: bool = False,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """Stochastic gradient descent with momentum. Weight decay spares biases and norms.

    Args:
        learning_rate: the step size, unless a schedule sets it.
        momentum: the share of the last update that is kept.
        nesterov: whether to use Nesterov's momentum.
        weight_decay: this multiple of each matrix is added to its gradient.
    """
    decay = optax.add_decayed_weights(weight_decay, _matrices)
    return per_tensor(optax.chain(decay, optax.sgd(learning_rate, momentum, nesterov)))


def _matrices(params: Any) -> Any:
    return jax.tree.map_with_path(lambda keys, x: described_at(keys).is_matrix(x.ndim), params)
