"""Data sets, and their way into numpy batches."""

from ginrail.data.images import Images
from ginrail.data.indexed import Arrays
from ginrail.data.pipelines import Pipeline
from ginrail.data.stream import dataset_to_stream
from ginrail.data.text import Text

__all__ = ["Arrays", "Images", "Pipeline", "Text", "dataset_to_stream"]
