"""Between text and token ids."""

from ginrail.data.tokenizers.byte import Bytes
from ginrail.data.tokenizers.byte_level_bpe import ByteLevelBPE
from ginrail.data.tokenizers.character import Characters
from ginrail.data.tokenizers.chat import chat_tokens
from ginrail.data.tokenizers.export import huggingface_files
from ginrail.data.tokenizers.interface import (
    END,
    PADDING,
    UNKNOWN,
    Artifacts,
    SpecialTokens,
    Tokenizer,
    Vocabulary,
    prompt_tokens,
    special_tokens_of,
    vocabulary_for,
)
from ginrail.data.tokenizers.pretrained import PretrainedTokenizer
from ginrail.data.tokenizers.sentence_piece import SentencePiece

__all__ = [
    "END",
    "PADDING",
    "UNKNOWN",
    "Artifacts",
    "ByteLevelBPE",
    "Bytes",
    "Characters",
    "PretrainedTokenizer",
    "SentencePiece",
    "SpecialTokens",
    "Tokenizer",
    "Vocabulary",
    "chat_tokens",
    "huggingface_files",
    "prompt_tokens",
    "special_tokens_of",
    "vocabulary_for",
]
