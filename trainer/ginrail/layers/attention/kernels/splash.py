"""Splash attention, JAX's Pallas kernel for TPUs. Elsewhere it is interpreted, slowly."""

from typing import Any

import jax
import jax.numpy as jnp

from ginrail.layers.attention.kernels.mask import AttentionMask

LANES = 128
BLOCKS = (512, 256, LANES)


def obstacle(q: jax.Array, mask: AttentionMask, platform: str) -> str | None:
    is_highest = jax.config.jax_default_matmul_precision == "highest"
    if platform == "tpu" and q.dtype.itemsize == 2 and is_highest:
        return "bfloat16 at the highest precision"  # The TPU's compiler refuses the kernel.
    return f"under {LANES} tokens" if q.shape[1] < LANES else None


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask, platform: str
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    batch, length, heads, _ = q.shape
    extra, ids = -length % LANES, mask.segment_ids
    if extra and (ids or not mask.causal):
        # The padding is a segment of its own.
        own = ids or (jnp.zeros((batch, length), jnp.int32),) * 2
        padded = [
            jnp.pad(x.astype(jnp.int32), [(0, 0), (0, extra)], constant_values=-(2**31))
            for x in own
        ]
        ids = padded[0], padded[1]
    shape = (length + extra,) * 2
    visible: splash.Mask = splash.CausalMask(shape) if mask.causal else splash.FullMask(shape)
    if mask.window:
        visible = splash.LocalMask(shape, (mask.window - 1, 0), 0)
    block = next(size for size in BLOCKS if shape[0] % size == 0)
    sizes = ["q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"]
    blocks: Any = {f"block_{name}": block for name in sizes}
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([visible] * heads),
        block_sizes=splash.BlockSizes(**blocks),
        interpret=platform != "tpu",
    )
    q, k, v = (jnp.pad(x, [(0, 0), (0, extra), (0, 0), (0, 0)]).swapaxes(1, 2) for x in (q, k, v))
    segments = ids and splash.SegmentIds(*(x.astype(jnp.int32) for x in ids))
    return jnp.asarray(jax.vmap(kernel)(q, k, v, segments)).swapaxes(1, 2)[:, :length]
