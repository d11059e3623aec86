"""Which back end serves a call. A kernel must first agree with the reference on this device."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ginrail.base.background import started
from ginrail.base.errors import first_line
from ginrail.core import Variables, is_initializing, transform
from ginrail.core.frame import current_frame
from ginrail.layers.attention.kernels import cudnn, splash, xla
from ginrail.layers.attention.kernels.fitting import Target
from ginrail.layers.attention.kernels.mask import AttentionMask

Kernel = Literal["auto", "xla", "splash", "cudnn"]

BACK_ENDS: dict[str, Any] = {"splash": splash, "cudnn": cudnn}
_USUAL = {"tpu": "splash", "gpu": "cudnn"}
# Long enough for a kernel to skip a block of its largest size.
TEST_LENGTH, TEST_WINDOW = 1024, 200
# Low enough to bend scores of unit variance.
TEST_SOFT_CAP = 2.0
# Of the error's norm over the reference's. A TPU multiplies float32 in bfloat16 too.
TOLERANCE = 0.03


def exact_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: AttentionMask,
    rate: jax.Array | None,
    chunk_size: int,
) -> jax.Array:
    """Self-attention of scaled queries [batch, length, heads, d] to as many or fewer key heads."""
    if (out := fused_attention(q, k, v, mask, rate is not None)) is not None:
        return out
    kernels: Kernels | None = current_frame().kernels
    return xla.attend(q, k, v, mask, rate, chunk_size, not (kernels and kernels.counts))


def fused_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask, has_dropout: bool
) -> jax.Array | None:
    """The same by a fused kernel, or None where none applies."""
    kernels: Kernels | None = current_frame().kernels
    name = kernels.choose(q, k, mask, has_dropout) if kernels else "xla"
    # Initialisation isn't mapped over devices, which a kernel needs.
    if kernels is None or name == "xla" or is_initializing():
        return None
    return BACK_ENDS[name].attend(q, k, v, mask, kernels.target)


def wants_a_kernel() -> bool:
    kernels: Kernels | None = current_frame().kernels
    return kernels is not None and kernels.name != "xla"


class Case(NamedTuple):
    """All that a self-test has in common with the real call."""

    causal: bool
    has_window: bool
    has_segments: bool
    group: int
    d_head: int
    dtype: Any
    has_soft_cap: bool = False


class Kernels:
    """The choice of a back end for one run.

    `accept` is told why a self-test failed, or None, and decides whether the kernel is used.
    Without it there is no self-test, as for devices that are only compiled for. With `counts`, the
    trace is for counting FLOPs, so causal attention computes its whole square, as MFU has it.
    """

    def __init__(
        self,
        wanted: Kernel,
        target: Target,
        accept: Callable[[str, str | None], bool] | None,
        counts: bool = False,
    ) -> None:
        self.target, self._accept, self.counts = target, accept, counts
        self.platform = target.platform
        self.name: str = _USUAL.get(target.platform, "xla") if wanted == "auto" else wanted
        self._accepted: dict[Case, bool] = {}
        # For the header: each back end that was chosen, with the reason if it is a fallback.
        self.in_use: dict[str, None] = {}

    def choose(self, q: jax.Array, k: jax.Array, mask: AttentionMask, has_dropout: bool) -> str:
        name, obstacle = self.name, None
        if name != "xla":
            back_end = BACK_ENDS[name]
            obstacle = "dropout" if has_dropout else back_end.obstacle(q, mask, self.target)
            obstacle = obstacle and f"{name} doesn't take {obstacle}"
            group, has_ids = q.shape[2] // k.shape[2], mask.segment_ids is not None
            heads = group, q.shape[3], q.dtype
            case = Case(mask.causal, bool(mask.window), has_ids, *heads, bool(mask.soft_cap))
            if not obstacle and not self._is_accepted(case):
                obstacle = f"{name} failed its self-test"
        self.in_use[f"xla ({obstacle})" if obstacle else name] = None
        return "xla" if obstacle else name

    def _is_accepted(self, case: Case) -> bool:
        if (accept := self._accept) and case not in self._accepted:
            # On a thread, which is outside the trace that asks.
            verdict = started(lambda: accept(self.name, self_test(self.name, self.target, case)))
            self._accepted[case] = verdict.result()
        return self._accepted.get(case, True)


def self_test(name: str, target: Target, case: Case) -> str | None:
    """How the kernel's output or gradients differ from the reference's, if they do."""
    rng = np.random.default_rng(0)

    def normal(heads: int, scale: float = 1) -> jax.Array:
        shape = 1 + case.has_segments, TEST_LENGTH, heads, case.d_head
        return jnp.asarray(scale * rng.standard_normal(shape), case.dtype)

    q, k, v = normal(2 * case.group, case.d_head**-0.5), normal(2), normal(2)
    d_out = normal(2 * case.group)
    ids = jnp.arange(TEST_LENGTH) // jnp.array([[TEST_LENGTH * 2 // 3], [TEST_LENGTH // 7]])
    window = TEST_WINDOW if case.has_window else None
    cap = TEST_SOFT_CAP if case.has_soft_cap else None
    mask = AttentionMask(case.causal, window, (ids, ids) if case.has_segments else None, cap)

    def results(attend: Callable[..., jax.Array]) -> list[np.ndarray]:
        def both(*qkv: jax.Array) -> list[jax.Array]:
            out, pull_back = jax.vjp(attend, *qkv)
            return [out, *pull_back(d_out.astype(out.dtype))]

        return [np.asarray(x, np.float32) for x in jax.jit(both)(q, k, v)]

    def reference(*qkv: jax.Array) -> jax.Array:
        plain = transform(lambda q, k, v: xla.attend(q, k, v, mask))
        return plain.apply(Variables({}), None, *(x.astype(jnp.float32) for x in qkv))[0]

    try:
        actual = results(lambda q, k, v: BACK_ENDS[name].attend(q, k, v, mask, target))
    except Exception as error:  # A compiler or a driver raises errors of any type.
        return f"it raised {type(error).__name__}: {first_line(error)}"
    parts = ["output", "gradient of the queries", "gradient of the keys", "gradient of the values"]
    for part, a, b in zip(parts, actual, results(reference), strict=True):
        if not (gap := np.linalg.norm(a - b) / np.linalg.norm(b)) <= TOLERANCE:
            return f"its {part} is {gap:.0%} off"
    return None
