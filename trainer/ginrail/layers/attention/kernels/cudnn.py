"""cuDNN's flash attention, for NVIDIA GPUs."""

import jax

from ginrail.layers.attention.kernels.mask import AttentionMask


def obstacle(q: jax.Array, mask: AttentionMask, platform: str) -> str | None:
    if q.dtype.itemsize != 2:
        return "float32"
    if mask.segment_ids is not None:
        return "packed or padded sequences"  # It would need a mask of length x length.
    return f"heads of {q.shape[-1]}" if q.shape[-1] % 8 or q.shape[-1] > 128 else None


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask, platform: str
) -> jax.Array:
    window = None if mask.window is None else (mask.window - 1, 0)
    return jax.nn.dot_product_attention(
        q, k, v, scale=1.0, is_causal=mask.causal, local_window_size=window, implementation="cudnn"
    )
