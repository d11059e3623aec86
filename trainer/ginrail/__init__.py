"""A command-line trainer for JAX, driven by gin configs."""

from ginrail.errors import Diverged, Interrupted, RunFailure, UsageError
from ginrail.parallel.cloud import keep_tpu_library_offline
from ginrail.ranges import MayChange

__all__ = ["Diverged", "Interrupted", "MayChange", "RunFailure", "UsageError"]

keep_tpu_library_offline()
