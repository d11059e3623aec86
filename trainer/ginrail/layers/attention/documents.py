"""Whether an attention pattern keeps packed documents apart."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ginrail.base.user_code import is_our_module
from ginrail.core import transform


def leak_in(patterns: Mapping[str, tuple[Any, tuple[int, ...]]], length: int) -> str | None:
    """Describes the first of the user's patterns that leaks. `patterns` is a `Structure`'s."""
    tried = []
    for pattern, heads in patterns.values():
        if is_our_module(type(pattern).__module__) or pattern in tried:
            continue
        tried.append(pattern)
        if _leaks(pattern, (1, length, *heads)):
            return (
                f"{type(pattern).__name__} lets a packed document see the one before it. Have its "
                "`attend` show a token only those with its own number in `mask`"
            )
    return None


def _leaks(pattern: Any, shape: tuple[int, ...]) -> bool:
    # At an odd place, so that it lies within any block of the pattern's.
    start, attend = shape[1] // 2 | 1, transform(pattern.attend)
    mask = 1 + (np.arange(shape[1]) >= start).astype(np.int32)[None]
    first, other = np.random.default_rng(0).standard_normal((2, 3, *shape), np.float32)
    changed = np.where(mask[..., None, None] == 1, other, first)
    run = jax.jit(lambda qkv: attend.init_with_output(jax.random.key(0), *qkv, mask, None)[0])
    with jax.default_matmul_precision("highest"):
        before, after = (np.asarray(run(x))[:, start:] for x in (first, changed))
    return bool(np.abs(before - after).max(initial=0) > 1e-3 * np.abs(before).max(initial=0))
