"""JAX's cache of compiled programs, with which a resume or a sweep's trial starts quickly."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

from ginrail.paths import cache_folder

MAX_BYTES = 2**32


def turn_on() -> None:
    """Before JAX is imported. A user's own settings stand."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = cache_folder() / "programs"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            return
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        # With a limit JAX also locks, so that processes can share the folder.
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_BYTES))
    show = warnings.showwarning

    def repair_or_show(message: Any, *details: Any, **named: Any) -> None:
        # A kill can cut an entry short. JAX then warns on every run, and never replaces it.
        match = re.match(
            r"Error (read|writ)ing persistent compilation cache entry for '(.*?)'", str(message)
        )
        if not match:
            show(message, *details, **named)
        elif match[1] == "read":
            for entry in Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob(f"{match[2]}-*"):
                entry.unlink(missing_ok=True)

    warnings.showwarning = repair_or_show
