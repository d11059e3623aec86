"""Whether this is a TPU machine, judged without asking a metadata server."""

import importlib.util
import os
from pathlib import Path


def has_tpu_chips() -> bool:
    product = Path("/sys/class/dmi/id/product_name")
    has_files = any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev").glob("vfio/[0-9]*"))
    return has_files and product.exists() and "Google" in product.read_text()


def keep_tpu_library_offline() -> None:
    """Once installed, as for `plan`, it asks the network where it is whenever JAX starts."""
    if not has_tpu_chips() and importlib.util.find_spec("libtpu"):
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        os.environ.setdefault("TPU_WORKER_ID", "0")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-16")
        os.environ.setdefault("TPU_LOG_DIR", "disabled")
