"""The frame: everything that a running layer can ask for, held in a thread-local context."""

import contextlib
import contextvars
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike, DTypeLike

from ginrail.base.errors import UsageError
from ginrail.core.structure import structure

Mode = Literal["train", "eval", "decode"]
# Arrays by their paths, such as 'head/bias'.
ByPath = dict[str, Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Alias:
    """A layer that a scan runs under `paths[0]` draws the keys of `paths[index]`."""

    index: jax.Array
    paths: tuple[str, ...] = field(metadata={"static": True})


class Seed(NamedTuple):
    """A key, and where in the global batch the inputs at hand lie."""

    key: jax.Array | None
    first_example: ArrayLike = 0
    first_position: ArrayLike | None = None
    # How much each of these examples or positions counts, for `add_loss` and `log_metric`.
    weights: jax.Array | None = None
    aliases: tuple[Alias, ...] = ()

    def for_iteration(self, index: ArrayLike) -> "Seed":
        return self if self.key is None else self._replace(key=jax.random.fold_in(self.key, index))


class SequenceSplit(NamedTuple):
    """Each device along a mapped axis has `length` positions, or some heads of all positions."""

    axis_name: str
    length: int
    by_heads: bool = False


class TensorSplit(NamedTuple):
    """Under tensor parallelism, what this device has only a slice of in the running code."""

    # The name of the axis along which `param` cuts parameters.
    param_axis: str | None = None
    # Whether activations are cut along their last axis, or along their heads.
    by_features: bool = False
    by_heads: bool = False


class Prefill(NamedTuple):
    """A full pass over a prompt of `length` tokens and padding, which fills the decoding caches."""

    length: ArrayLike
    filled: set[str]


# The constant that keeps `padding_token` with the variables.
PADDING = "#padding"


class Training(NamedTuple):
    """What a Trainer tells its model."""

    # Whether a row of the batch may hold several documents.
    is_packed: bool = False
    # The paths of the state of frozen layers.
    frozen_state: frozenset[str] = frozenset()
    # None outside a Trainer.
    step_version: int | None = None
    # The token that the data's tokenizer pads with.
    padding: int = 0


@dataclass
class Scope:
    """One call of one layer: its path, and the names that this call has given out."""

    path: str = ""
    names: set[str] = field(default_factory=set)

    def path_of(self, name: str) -> str:
        return f"{self.path}/{name}" if self.path else name

    def claim(self, name: str) -> str:
        if name in self.names:
            raise UsageError(
                f"The name '{self.path_of(name)}' is used twice. Give each layer its own, as in "
                "child('first', layer)(x); to share weights, keep that child and call it again."
            )
        self.names.add(name)
        return self.path_of(name)


@dataclass
class Frame:
    params: ByPath
    state: ByPath
    constants: dict[str, Any]
    seed: Seed
    mode: Mode
    dtype: DTypeLike
    # How many tokens a new decoding cache holds.
    capacity: int | None = None
    # The mapped axis over which the batch is divided, if there is one.
    axis_name: str | tuple[str, ...] | None = None
    sequence: SequenceSplit | None = None
    tensor: TensorSplit | None = None
    # Among how many devices experts may be divided, and whether `param` now gives only this one's.
    expert_parts: int = 1
    own_experts: bool = False
    prefill: Prefill | None = None
    # Chooses a kernel for exact attention. With none, a model runs on any device.
    kernels: Any = None
    # Whether the layer runs under `vmap`.
    is_mapped: bool = False
    # Present only while variables may be created: the state as it was before any write.
    initial_state: ByPath | None = None
    # Whether `remember` keeps its values in the state, for a backward pass to replay.
    recording: bool = False
    # Whether `add_loss` and `log_metric` have slots in the state.
    collects_terms: bool = False
    # Whether each child's output goes to its slots in the state.
    records_outputs: bool = False
    training: Training = field(default_factory=Training)
    scope: Scope = field(default_factory=Scope)
    uses: Counter[str] = field(default_factory=Counter)
    # The JAX trace in which the frame was entered.
    trace: Any = None

    def next_use(self, purpose: str) -> str:
        """A name that stands for "the n-th time this layer did this"."""
        path = self.scope.path_of(purpose)
        self.uses[path] += 1
        return f"{path}#{self.uses[path]}"

    def require_own_trace(self, action: str) -> None:
        """Effects under a raw JAX transform would leak tracers or repeat random numbers."""
        if get_opaque_trace_state() != self.trace:
            raise UsageError(
                f"Can't {action} under a raw JAX transform. Use ours in its place, such as "
                "ginrail.core.scan for jax.lax.scan, or ginrail.core.remat for jax.checkpoint."
            )


_current: contextvars.ContextVar[Frame] = contextvars.ContextVar("frame")


@contextlib.contextmanager
def entered(frame: Frame) -> Iterator[Frame]:
    frame.trace = get_opaque_trace_state()
    token = _current.set(frame)
    try:
        yield frame
    finally:
        _current.reset(token)


def current_frame() -> Frame:
    try:
        return _current.get()
    except LookupError:
        raise UsageError(
            "A layer ran outside a transform. Use ginrail.core.transform(layer).init and .apply."
        ) from None


def mode() -> Mode:
    """'train', 'eval', or 'decode', which is evaluation a token at a time from caches."""
    return current_frame().mode


def is_initializing() -> bool:
    """Whether this call creates the variables."""
    return current_frame().initial_state is not None


def padding_token() -> int:
    """What the run's tokenizer pads texts with: 0, unless it is a pretrained one."""
    frame = current_frame()
    if is_initializing() and frame.training.padding:
        frame.constants[PADDING] = frame.training.padding
    return frame.constants.get(PADDING, 0)


def is_frozen(layer: str = "") -> bool:
    """Whether the state of the running layer, or of one within it, must stay as it is."""
    frame = current_frame()
    start = frame.scope.path_of(f"{layer}/" if layer else "")
    return any(path.startswith(start) for path in frame.training.frozen_state)


def keeps_fault(fault: str) -> bool:
    """Whether a stored run goes on with this fault, which the Trainer then warns of."""
    if is_outdated := current_frame().training.step_version == 1:
        structure().faults.add(fault)
    return is_outdated


def compute_dtype() -> DTypeLike:
    """The type for matrix multiplications. Parameters stay float32."""
    return current_frame().dtype


def platform() -> str:
    """The kind of device that is being traced for."""
    kernels = current_frame().kernels
    return kernels.platform if kernels else jax.default_backend()


def for_device(sizes: Mapping[str, int]) -> int:
    """The size for that platform. One that isn't listed gets the CPU's."""
    return sizes.get(platform(), sizes["cpu"])


def decode_capacity() -> int:
    """How many tokens a decoding cache that is being created must hold."""
    capacity = current_frame().capacity
    if capacity is None:
        raise UsageError("Decoding needs its caches: call init(..., mode='decode', capacity=N).")
    return capacity


def mean_over_devices(x: Any) -> Any:
    """Turns a statistic of this device's examples into that of all devices' examples.

    Args:
        x: a mean over this device's examples: an array or a pytree of arrays.
    """
    axis_name = current_frame().axis_name
    return x if axis_name is None else jax.lax.pmean(x, axis_name)
