"""What a layer can ask for: parameters, state, constants and controls."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ginrail.base.axes import EXPERT, TENSOR
from ginrail.base.errors import UsageError, did_you_mean
from ginrail.base.params import Axes, ParamInfo, Role, info_key, parametrization
from ginrail.core.frame import Frame, current_frame, is_initializing
from ginrail.core.keys import key_for
from ginrail.core.shards import gathered
from ginrail.core.slices import cut_only

Initializer = Callable[[jax.Array, tuple[int, ...]], jax.Array]
T = TypeVar("T")


def param(
    name: str,
    shape: Sequence[int],
    init: Initializer,
    dtype: DTypeLike | None = None,
    axes: Axes = (),
    role: Role | None = None,
) -> jax.Array:
    """A trainable array of the calling layer.

    Args:
        name: its name within that layer.
        shape: its shape.
        init: `(key, shape) -> array`, which creates it.
        dtype: a type to cast it to, before its shards are gathered. It is still stored as created.
        axes: a name or None for each axis. A first axis `'expert'` makes it a stack of parameters,
            each of which is initialised and updated alone.
        role: `'input'`, `'hidden'`, `'output'` or `'vector'`, which Muon and weight decay read.
    """
    frame = current_frame()
    path, shape = frame.scope.claim(name), tuple(shape)
    if path not in frame.params:
        _create(frame, path, shape, init, ParamInfo(tuple(axes), role))
    # The named axes of which this device computes with its own part, and the mesh's axis for each.
    sliced = {frame.tensor.param_axis: TENSOR} if frame.tensor else {}
    sliced |= {EXPERT: EXPERT} if frame.own_experts else {}
    cuts = {axis: sliced[x] for axis, x in enumerate(axes, -len(axes)) if x and x in sliced}
    value = cut_only(gathered(frame.params[path], dtype), cuts)
    if value.shape != shape:
        raise UsageError(
            f"Parameter '{path}' has shape {list(value.shape)}, but the layer needs {list(shape)}. "
            "Use the sizes that the variables were created with."
        )
    return value


def state(name: str, init: Callable[[], Any]) -> jax.Array:
    """An array that the layer itself updates with `set_state`, once in each step.

    Args:
        name: its name within the calling layer.
        init: takes no arguments, and returns the first value.
    """
    frame = current_frame()
    path = frame.scope.claim(name)
    if path not in frame.state:
        initial_state = _require_init(frame, "state", path, frame.state)
        frame.state[path] = initial_state[path] = jnp.asarray(init())
    return jnp.asarray(frame.state[path])


def set_state(name: str, value: Any) -> None:
    """Replaces state that the layer has asked for, keeping its shape and type.

    Args:
        name: as it was given to `state`.
        value: the new array.
    """
    frame = current_frame()
    path = frame.scope.path_of(name)
    frame.require_own_trace(f"set the state '{path}'")
    if path not in frame.state:
        raise UsageError(f"There is no state '{path}' to set. Call state('{name}', init) first.")
    old = frame.state[path]
    if jnp.shape(value) != jnp.shape(old):
        raise UsageError(
            f"State '{path}' has shape {list(jnp.shape(old))} and can't take one of "
            f"{list(jnp.shape(value))}. Create it with the shape that it will have."
        )
    frame.state[path] = jnp.asarray(value, jnp.result_type(old))


def constant(name: str, value: Any) -> Any:
    """A Python value that is fixed at init, and stored with the variables.

    Args:
        name: its name within the calling layer.
        value: None, a number, a string or a tuple of such. After init it is ignored.
    """
    frame = current_frame()
    path = frame.scope.claim(name)
    if path not in frame.constants:
        _require_init(frame, "constant", path, frame.constants)
        frame.constants[path] = frozen(value)
    return frame.constants[path]


def control(name: str, default: float) -> jax.Array:
    """A scalar in the state that the layer only reads, and that a schedule can set.

    Args:
        name: its name within the calling layer. A schedule's entry of that name sets it.
        default: its value where no schedule does.
    """
    value = state(name, lambda: jnp.float32(default))
    frame = current_frame()
    if is_initializing():
        # The constant of the same path tells a control from state that was learnt.
        frame.constants[frame.scope.path_of(name)] = float(default)
    return value


def remember(compute: Callable[[], T]) -> T:
    """The result of `compute()`, which a reversible backward pass reuses and doesn't recompute.

    For discrete choices, which rounding in the reconstructed input could flip.

    Args:
        compute: takes no arguments, and returns arrays.
    """
    frame = current_frame()
    path = frame.next_use("remembered")
    if path in frame.state:
        return frame.state[path]
    value = compute()
    if frame.recording:
        frame.require_own_trace("remember a value")
        frame.state[path] = value
    return value


def frozen(value: Any) -> Any:
    """A constant in the one form that is hashable and survives JSON."""
    if isinstance(value, list | tuple):
        return tuple(frozen(item) for item in value)
    if value is None or isinstance(value, int | float | str):
        return value
    raise UsageError(f"A constant can't be a {type(value).__name__}. Keep arrays in state.")


def _create(
    frame: Frame, path: str, shape: tuple[int, ...], init: Initializer, info: ParamInfo
) -> None:
    _require_init(frame, "parameter", path, frame.params)
    _check(path, shape, info)
    key = key_for(frame, path)
    if rule := parametrization.get():
        info, init = rule(path, shape, info, init)
    if info.has_experts:
        keys = jax.random.split(key, shape[0])
        frame.params[path] = jax.vmap(lambda key: init(key, shape[1:]))(keys)
    else:
        frame.params[path] = jnp.asarray(init(key, shape))
    if info != ParamInfo():
        frame.constants[info_key(path)] = tuple(info)


def _check(path: str, shape: tuple[int, ...], info: ParamInfo) -> None:
    if info.role not in (None, *get_args(Role)):
        raise UsageError(f"'{path}' has the role {info.role!r}. Choose from {get_args(Role)}.")
    if info.axes and len(info.axes) != len(shape):
        raise UsageError(
            f"'{path}' has the shape {list(shape)}, but the axes {list(info.axes)}. Give each axis "
            "a name, or None."
        )
    if EXPERT in info.axes[1:]:
        raise UsageError(
            f"'{path}' has the axes {list(info.axes)}. Put '{EXPERT}' first, or if it is one "
            "matrix, as a router is, name that axis otherwise."
        )


def _require_init(frame: Frame, kind: str, path: str, known: dict[str, Any]) -> dict[str, Any]:
    if frame.initial_state is None:
        raise UsageError(
            f"The variables have no {kind} '{path}'. Create them with this same model."
            + did_you_mean(path, known)
        )
    frame.require_own_trace(f"create the {kind} '{path}'")
    return frame.initial_state
