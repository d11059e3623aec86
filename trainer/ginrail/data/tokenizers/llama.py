"""Llama 2's tokenizer, and its relatives', as transformers rebuilds them from their files."""

import json
from collections.abc import Mapping
from typing import Any

from ginrail.data.tokenizers.interface import SPACE_MARK


def is_llama(config: Mapping[str, Any]) -> bool:
    return str(config.get("tokenizer_class")).startswith("LlamaTokenizer")


def rebuilt(tokenizer_json: bytes, config: Mapping[str, Any]) -> bytes:
    """The files put a space before every stretch of text, and look for </s> only after a space."""
    spec = json.loads(tokenizer_json)
    # Some tokenizers of bytes name this class too.
    if SPACE_MARK not in spec["model"]["vocab"]:
        return tokenizer_json
    scheme = "always" if config.get("legacy") else "first"
    spec["normalizer"] = None
    spec["pre_tokenizer"] = {
        "type": "Metaspace",
        "replacement": SPACE_MARK,
        "prepend_scheme": "never" if config.get("add_prefix_space") is False else scheme,
        "split": False,
    }
    return json.dumps(spec, ensure_ascii=False).encode()
