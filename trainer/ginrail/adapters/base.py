"""What all adapters share: from a library's init and apply to our variables and keys."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.base.errors import UsageError
from ginrail.core import (
    add_loss,
    decode_capacity,
    example_keys,
    is_initializing,
    mode,
    next_key,
    param,
    set_state,
    state,
)
from ginrail.core.frame import current_frame, keeps_fault
from ginrail.core.prefill import fill_cache, prompt_length

# The usual names of the argument that gives a module its mode, and its value in training.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}

# A collection or a type of variable, a name, and an array.
Sown = tuple[str, str, Any]


class Adapter:
    def __call__(self, *inputs: Any) -> Any:
        if mode() == "decode":
            return self._decode(*inputs)
        if (length := prompt_length()) is not None:
            fill_cache("inputs_so_far", lambda empty: _written(empty, inputs[0], 0))
            fill_cache("input_count", lambda _: length)
        return self._run(*inputs)

    def _init(self, key: jax.Array, inputs: tuple[Any, ...]) -> tuple[Any, Any, Any]:
        """The trees of parameters and of state, and one with whatever else `_apply` needs."""
        raise NotImplementedError

    def _apply(
        self, variables: tuple[Any, Any, Any], key: jax.Array, inputs: tuple[Any, ...]
    ) -> tuple[Any, Any, list[Sown]]:
        """The output, the new tree of state, and what was sown."""
        raise NotImplementedError

    def _shorten(self, path: str) -> str:
        """The path without the parts that say nothing to a reader."""
        return path

    def _run(self, *inputs: Any) -> Any:
        if is_initializing():
            params, old, rest = self._init(next_key(), inputs)
        else:
            params, old, rest = jax.eval_shape(lambda: self._init(jax.random.key(0), inputs))
        names = self._names([*_by_path(params), *_by_path(old)])
        params = _mapped(lambda path, x: param(names[path], jnp.shape(x), lambda *_: x), params)
        old = _mapped(lambda path, x: state(names[path], lambda: x), old)
        output, new, sown = self._apply((params, old, rest), _noise_key(), inputs)
        for path, value in _by_path(new).items():
            if path in names:
                set_state(names[path], value)
        for each in sown:
            _reap(*each)
        return output

    def _names(self, paths: Collection[str]) -> dict[str, str]:
        counts = Counter(map(self._shorten, paths))
        return {x: self._shorten(x) if counts[self._shorten(x)] == 1 else x for x in paths}

    def _decode(self, x: jax.Array, *others: Any) -> jax.Array:
        """The module has no cache that we know of, so it reads all the inputs so far again."""
        if others:
            raise UsageError(f"{type(self).__name__} can decode only a module that has one input.")

        def empty() -> jax.Array:
            return jnp.zeros((len(x), decode_capacity(), *x.shape[2:]), x.dtype)

        count = state("input_count", lambda: jnp.int32(0))
        so_far = _written(state("inputs_so_far", empty), x, count)
        set_state("inputs_so_far", so_far)
        set_state("input_count", count + 1)
        return jax.lax.dynamic_slice_in_dim(self._run(so_far), count, 1, 1)


def mode_arguments(taken: Collection[str], is_training: bool) -> dict[str, bool]:
    return {name: x == is_training for name, x in _MODE_ARGUMENTS.items() if name in taken}


def arguments_of(function: Callable[..., Any]) -> Collection[str]:
    return inspect.signature(function).parameters


def batch_axis() -> Any:
    """The mapped axis over which a batch norm finds the rest of the batch, or None."""
    return current_frame().axis_name


def names_a_loss(name: str) -> bool:
    return "loss" in name.lower()


def _reap(collection: str, name: str, value: Any) -> None:
    """Adds a sown loss to the objective, drops an intermediate, and refuses anything else."""
    is_loss = names_a_loss(collection) or names_a_loss(name)
    if not is_loss and collection.lower() in ("intermediate", "intermediates"):
        return
    is_in_a_trainer = current_frame().training.step_version is not None
    if not is_in_a_trainer or keeps_fault(f"the sown '{name}' is dropped"):
        return
    if not is_loss:
        raise UsageError(
            f"The module sows '{name}' in '{collection}', which may or may not be a loss. To add "
            "it to the objective, put 'loss' in either name. Otherwise sow it as an intermediate."
        )
    add_loss(f"sown_{name}", value)


def _noise_key() -> jax.Array:
    """A key for this device and microbatch. In inference there may be none to derive it from."""
    return jax.random.key(0) if current_frame().seed.key is None else example_keys(1)[0]


def _written(buffer: jax.Array, x: jax.Array, start: Any) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(buffer, x, start, 1)


def _text(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _by_path(tree: Any) -> dict[str, Any]:
    return {_text(path): x for path, x in jax.tree.leaves_with_path(tree)}


def _mapped(function: Callable[[str, Any], Any], tree: Any) -> Any:
    return jax.tree.map_with_path(lambda path, x: function(_text(path), x), tree)
