"""Data sets from TensorFlow Datasets: tfds:NAME, tfds:NAME:SPLIT, or a prepared folder."""

from ginrail.data.formats.tfds.dataset import Dataset
from ginrail.data.formats.tfds.finding import PREFIX, find

__all__ = ["PREFIX", "Dataset", "find"]
