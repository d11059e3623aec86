"""Data sets, and their way into numpy batches."""

from ginrail.data.datasets.arrays import Arrays
from ginrail.data.datasets.benchmarks import Continuation, MultipleChoice
from ginrail.data.datasets.chat import Chat
from ginrail.data.datasets.images import Images
from ginrail.data.datasets.labelled_text import LabelledText
from ginrail.data.datasets.mixture import Mixture
from ginrail.data.datasets.needle import Needle
from ginrail.data.datasets.parallel_text import ParallelText
from ginrail.data.datasets.pipelines import Pipeline
from ginrail.data.datasets.preferences import Preferences
from ginrail.data.datasets.prompts import Prompts
from ginrail.data.datasets.synthetic import Copy, Duplication, Recall
from ginrail.data.datasets.text import Text
from ginrail.data.interface import Data, DataSpec
from ginrail.data.loading.batches import Batch
from ginrail.data.loading.sources import HostShard, Source, Splits
from ginrail.data.loading.stream import dataset_to_stream
from ginrail.data.tokenizers import (
    ByteLevelBPE,
    Bytes,
    Characters,
    PretrainedTokenizer,
    SentencePiece,
    Tokenizer,
    Vocabulary,
)

__all__ = [
    "Arrays",
    "Batch",
    "ByteLevelBPE",
    "Bytes",
    "Characters",
    "Chat",
    "Continuation",
    "Copy",
    "Data",
    "DataSpec",
    "Duplication",
    "HostShard",
    "Images",
    "LabelledText",
    "Mixture",
    "MultipleChoice",
    "Needle",
    "ParallelText",
    "Pipeline",
    "Preferences",
    "PretrainedTokenizer",
    "Prompts",
    "Recall",
    "SentencePiece",
    "Source",
    "Splits",
    "Text",
    "Tokenizer",
    "Vocabulary",
    "dataset_to_stream",
]
