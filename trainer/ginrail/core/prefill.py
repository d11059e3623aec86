"""How layers fill their decoding caches from one full pass over a prompt."""

from collections.abc import Callable
from typing import Any

from jax.typing import ArrayLike

from ginrail.core.frame import current_frame, mode
from ginrail.core.variables import set_state


def prompt_length() -> ArrayLike | None:
    """During prefill, how many tokens come before the padding."""
    prefill = current_frame().prefill
    return None if prefill is None else prefill.length


def fill_cache(name: str, filled: Callable[[Any], Any]) -> None:
    """Sets the state that decoding calls `name` to `filled(the empty cache)`."""
    frame = current_frame()
    if frame.prefill is not None and (path := frame.scope.path_of(name)) in frame.state:
        set_state(name, filled(frame.state[path]))
        frame.prefill.filled.add(path)


def has_caches() -> bool:
    """Then layers are unrolled: stacking their caches for a scan would copy them at every token."""
    return mode() == "decode" or current_frame().prefill is not None
