"""cuDNN's flash attention, for NVIDIA GPUs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ginrail.core.frame import current_frame
from ginrail.layers.attention.kernels.fitting import Target, in_pieces, piece_length
from ginrail.layers.attention.kernels.mask import AttentionMask

# It takes segments only as a dense mask, of 2 bytes for each query and key. So a window goes in
# short pieces, and a whole row is refused beyond 64 KiB a token.
PIECE, LONGEST_MASK = 512, 32768
WITHOUT_A_GPU = {"xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_AUTO"}


def obstacle(q: jax.Array, mask: AttentionMask, target: Target) -> str | None:
    if mask.soft_cap:
        return "a soft cap"
    if q.dtype.itemsize != 2:
        return "float32"
    if mask.segment_ids and piece_length(q.shape[1], mask.window, PIECE) > LONGEST_MASK:
        return f"over {LONGEST_MASK:,} packed or padded tokens"
    if mask.segment_ids and current_frame().is_mapped:
        return "a mask under vmap"  # JAX's rule for it wants a mask for each head.
    return f"heads of {q.shape[-1]}" if q.shape[-1] % 8 or q.shape[-1] > 128 else None


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask, target: Target
) -> jax.Array:
    if not mask.segment_ids:
        return _call(q, k, v, mask)
    return in_pieces(_call, q, k, v, mask, piece_length(q.shape[1], mask.window, PIECE))


def compiles_for(device: Any) -> bool:
    """With no GPU here. That takes NVIDIA's driver library, and a cuDNN that suits XLA."""
    there = NamedSharding(Mesh([device], ["device"]), PartitionSpec())
    q = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.bfloat16, sharding=there)
    try:
        jax.jit(lambda q: _call(q, q, q, AttentionMask(True))).lower(q).compile(WITHOUT_A_GPU)
    except RuntimeError:
        return False
    return True


def _call(q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask) -> jax.Array:
    window, visible = None if mask.window is None else (mask.window - 1, 0), None
    if ids := mask.segment_ids:
        visible = ids[0][:, None, :, None] == ids[1][:, None, None, :]
        if window:  # Its backward pass takes no window beside a mask.
            visible, window = jnp.triu(visible, -window[0]), None
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        mask=visible,
        scale=1.0,
        is_causal=mask.causal,
        local_window_size=window,
        implementation="cudnn",
    )
