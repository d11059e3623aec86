"""How much text each token stands for, which makes losses comparable between tokenizers."""

import numpy as np

from ginrail.data.tokenizers.backends import TokenizerJson
from ginrail.data.tokenizers.bundle import BundledVocabulary
from ginrail.data.tokenizers.interface import Vocabulary


def bytes_per_token(vocabulary: Vocabulary, size: int) -> np.ndarray:
    """In UTF-8, for the ids below `size`. A special or unknown token counts as one byte."""
    backend = vocabulary.backend if isinstance(vocabulary, BundledVocabulary) else None
    special = set(backend.special.values()) if backend else set()
    is_byte_level = isinstance(backend, TokenizerJson) and "ByteLevel" in str(
        backend.tokenizer.decoder
    )

    def count(token: int) -> int:
        if token in special:
            return 1
        if backend and is_byte_level:  # Its tokens may end within a character.
            return len(backend.text_of(token))
        return len("".join(vocabulary.decode([token])).replace("\ufffd", "?").encode())

    return np.array([max(1, count(token)) for token in range(size)], np.float32)
