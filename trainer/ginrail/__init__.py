"""A command-line trainer for JAX, driven by gin configs."""

from ginrail.cloud import keep_tpu_library_offline
from ginrail.errors import Diverged, Interrupted, RunFailure, UsageError

__all__ = ["Diverged", "Interrupted", "RunFailure", "UsageError"]

keep_tpu_library_offline()
