"""TensorFlow and TFDS, imported on first use: they cost 3 s and 500 MiB."""

import contextlib
import functools
import os
from typing import Any


@functools.cache
def tensorflow() -> Any:
    """TensorFlow, quiet and with no accelerator in sight."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    import tensorflow as tf

    # It refuses if the user's own code has already started it with other settings.
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices(tf.config.list_physical_devices("CPU"))
    return tf


@functools.cache
def tensorflow_datasets() -> Any:
    tensorflow()
    import tensorflow_datasets as tfds

    return tfds
