"""JAX's transforms of functions, for layers: they thread state and keys."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.core.frame import ByPath, Seed, current_frame, is_initializing
from ginrail.core.naming import Layer
from ginrail.core.shards import gathered
from ginrail.core.slices import whole
from ginrail.core.terms import terms_in
from ginrail.core.transforms.pure import Pure, without_effects

# (the layer's parameters, inputs, output, the output's gradient) -> those of parameters and inputs
Backward = Callable[[ByPath, tuple[Any, ...], Any, Any], tuple[ByPath, Sequence[Any]]]


def remat(layer: Layer) -> Layer:
    """Recomputes `layer` in the backward pass, with the same noise, to save its activations.

    Args:
        layer: the layer whose activations aren't kept.
    """
    return under(jax.checkpoint, layer)


def jit(layer: Layer) -> Layer:
    """Compiles `layer` as one piece. The Trainer compiles the whole model anyway.

    Args:
        layer: the layer to compile.
    """
    return under(jax.jit, layer)


def value_and_grad(layer: Layer, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Layer:
    """`jax.value_and_grad` of a layer, with respect to its inputs.

    Args:
        layer, argnums, has_aux: as in `grad`.
    """

    def differentiated(*inputs: Any) -> Any:
        frame, pure = current_frame(), Pure(layer)
        pure.create_variables(*inputs)

        def scalar(*inputs: Any) -> tuple[Any, Any]:
            output, state = pure(frame.params, frame.state, frame.seed, *inputs)
            return output[0] if has_aux else output, (output, state)

        gradient, (output, state) = jax.grad(scalar, argnums, has_aux=True)(*inputs)
        pure.commit(state)
        return output, gradient

    return differentiated


def grad(layer: Layer, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Layer:
    """`jax.grad` of a layer, with respect to its inputs.

    Args:
        layer: returns a scalar.
        argnums: which inputs to differentiate by.
        has_aux: whether it returns `(scalar, aux)`. The result is then `(gradient, aux)`.
    """

    def differentiated(*inputs: Any) -> Any:
        output, gradient = value_and_grad(layer, argnums, has_aux)(*inputs)
        return (gradient, output[1]) if has_aux else gradient

    return differentiated


def eval_shape(layer: Layer, *inputs: Any) -> Any:
    """The shapes of a layer's output. It leaves no variables, names or state behind.

    Args:
        layer: the layer to trace.
        inputs: its arguments.
    """
    return jax.eval_shape(without_effects(layer), *inputs)


def custom_backward(layer: Layer, backward: Backward) -> Layer:
    """Gives a layer its own backward pass.

    Args:
        layer: the forward pass.
        backward: a plain JAX function `(params, inputs, output, d_output) -> (d_params, d_inputs)`.
            The parameters have the names that the calling layer knows them by, and those left out
            get no gradient.
    """

    def with_backward(*inputs: Any) -> Any:
        frame, pure = current_frame(), Pure(layer)
        pure.create_variables(*inputs)
        prefix = frame.scope.path_of("")
        own = {p.removeprefix(prefix): x for p, x in frame.params.items() if p.startswith(prefix)}

        def plain(params: ByPath, state: ByPath, seed: Seed, inputs: Any) -> tuple[Any, ByPath]:
            return pure({prefix + name: x for name, x in params.items()}, state, seed, *inputs)

        def forward(params: ByPath, state: ByPath, seed: Seed, inputs: Any) -> tuple[Any, Any]:
            output, state = plain(params, state, seed, inputs)
            return (output, state), (params, inputs, output)

        def pull_back(saved: Any, cotangents: Any) -> tuple[Any, ...]:
            params, inputs, output = saved
            d_params, d_inputs = backward(params, inputs, output, cotangents[0])
            return jax.tree.map(jnp.zeros_like, params) | d_params, None, None, tuple(d_inputs)

        run: Any = jax.custom_vjp(plain)
        run.defvjp(forward, pull_back)
        params = {name: whole(gathered(x)) for name, x in own.items()}
        output, state = run(params, frame.state, frame.seed, inputs)
        if any(path.startswith(prefix) for path in terms_in(state)):
            # `backward` knows nothing of added losses, so JAX differentiates those.
            state |= terms_in(pure(frame.params, frame.state, frame.seed, *inputs)[1])
        state |= {k: x for k, x in terms_in(frame.state).items() if not k.startswith(prefix)}
        pure.commit(state)
        return output

    return with_backward


def under(transform: Callable[[Layer], Layer], layer: Layer) -> Layer:
    """The layer under a JAX transform that leaves its results as they are, such as `jax.jit`."""

    def transformed(*inputs: Any) -> Any:
        if is_initializing():
            return layer(*inputs)
        frame, pure = current_frame(), Pure(layer)
        run = transform(lambda *args: pure(*args, recording=frame.recording))
        output, state = run(frame.params, frame.state, frame.seed, *inputs)
        pure.commit(state)
        return output

    return transformed
