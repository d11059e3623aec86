"""Splash attention, JAX's Pallas kernel for TPUs. Elsewhere it is interpreted, slowly."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from ginrail.layers.attention.kernels.fitting import MULTIPLE, Target, in_pieces, piece_length
from ginrail.layers.attention.kernels.mask import AttentionMask

# It looks at every pair of a query and a key while tracing, so a window goes in pieces.
PIECE = 8192


def obstacle(q: jax.Array, mask: AttentionMask, target: Target) -> str | None:
    is_highest = jax.config.jax_default_matmul_precision == "highest"
    if target.platform == "tpu" and q.dtype.itemsize == 2 and is_highest:
        return "bfloat16 at the highest precision"  # The TPU's compiler refuses the kernel.
    return f"under {MULTIPLE} tokens" if q.shape[1] < MULTIPLE else None


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask, target: Target
) -> jax.Array:
    size = piece_length(q.shape[1], mask.window, PIECE, target.splash_block_size)
    return in_pieces(functools.partial(_call, target), q, k, v, mask, size)


def _call(
    target: Target, q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    shape = (q.shape[1],) * 2
    visible: splash.Mask = splash.CausalMask(shape) if mask.causal else splash.FullMask(shape)
    if mask.window:
        visible = splash.LocalMask(shape, (mask.window - 1, 0), 0)
    block = math.gcd(shape[0], target.splash_block_size)
    sizes = ["q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"]
    blocks: Any = {f"block_{name}": block for name in sizes}
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([visible] * q.shape[2]),
        block_sizes=splash.BlockSizes(**blocks),
        attn_logits_soft_cap=mask.soft_cap,
        interpret=target.platform != "tpu",
    )
    segments = mask.segment_ids and splash.SegmentIds(*mask.segment_ids)
    out = jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q, k, v)), segments)
    return jnp.asarray(out).swapaxes(1, 2)
