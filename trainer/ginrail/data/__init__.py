"""Data sets, and their way into numpy batches."""

from ginrail.data.images import Images
from ginrail.data.indexed import Arrays
from ginrail.data.mixture import Mixture
from ginrail.data.pipelines import Pipeline
from ginrail.data.sentences import LabelledText, ParallelText
from ginrail.data.stream import dataset_to_stream
from ginrail.data.synthetic import Copy, Duplication
from ginrail.data.text import Text
from ginrail.data.tokenizers import Bytes, Characters, SentencePiece

__all__ = [
    "Arrays",
    "Bytes",
    "Characters",
    "Copy",
    "Duplication",
    "Images",
    "LabelledText",
    "Mixture",
    "ParallelText",
    "Pipeline",
    "SentencePiece",
    "Text",
    "dataset_to_stream",
]
