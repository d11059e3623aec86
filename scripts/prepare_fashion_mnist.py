"""Prepares tfds:fashion_mnist with no network, from Debian's dataset-fashion-mnist.

usage: scripts/run python scripts/prepare_fashion_mnist.py [FOLDER OF THE FOUR IDX FILES]
"""

import sys

from ginrail.data.lazy_tensorflow import tensorflow_datasets

folder = sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist"
builder = tensorflow_datasets().builder("fashion_mnist")
builder.URL = folder.rstrip("/") + "/"
builder.download_and_prepare()
