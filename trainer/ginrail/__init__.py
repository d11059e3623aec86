"""A command-line trainer for JAX, driven by gin configs."""

from ginrail.errors import Diverged, Interrupted, RunFailure, UsageError

__all__ = ["Diverged", "Interrupted", "RunFailure", "UsageError"]
