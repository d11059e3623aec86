"""What llama.cpp needs of an export beyond what transformers does, and what it will get wrong.

Its converter takes any SentencePiece model, but a tokenizer.json of bytes only if it knows that one
by a hash. Its SentencePiece joins the neighbours that make the best piece, whatever the algorithm.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ginrail.data.tokenizers.bundle import PIECES, TOKENIZER
from ginrail.huggingface.architecture import rotaries_of, windows_of
from ginrail.huggingface.families import model_of
from ginrail_models import DecoderLM
from ginrail_models.blocks import by_layer

_SPACE = "\u2581"
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# What each character stands for in a vocabulary of bytes.
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def with_pieces(files: dict[str, bytes], is_published: bool) -> dict[str, bytes]:
    """A tokenizer's files, with a SentencePiece model if the converter needs one."""
    spec = _spec_of(files)
    is_fit = spec["model"]["type"] == "BPE" and (
        spec["model"].get("byte_fallback") or not is_published
    )
    return files | {PIECES: _as_pieces(spec)} if is_fit and PIECES not in files else files


def limits(config: Mapping[str, Any], files: Mapping[str, bytes]) -> Iterator[str]:
    """Of the model that `config` describes, and its tokenizer. Each follows 'llama.cpp'."""
    yield from _model_limits(model_of("The export", config), config["model_type"])
    yield from _tokenizer_limits(files, config["model_type"])


def _tokenizer_limits(files: Mapping[str, bytes], model_type: str) -> Iterator[str]:
    spec = _spec_of(files)
    if PIECES not in files:
        if not _is_byte_level(spec):
            yield "can't convert a tokenizer of this kind"
    elif model_type == "gpt2":
        yield "converts GPT-2's shape only with a published tokenizer. Train a DecoderLM for it"
    elif _is_byte_level(spec):
        yield (
            "doesn't know this tokenizer, so it gets the nearest SentencePiece model. That may cut "
            "white space and contractions otherwise, and can't show a token that is part of a "
            "character. SentencePiece() passes exactly"
        )
    else:
        if spec["model"]["type"] != "BPE":
            yield "has no unigram algorithm for this shape, so it cuts prompts into other tokens"
        if "Precompiled" in json.dumps(spec["normalizer"]):
            yield "doesn't fold case or normalise Unicode. Do that to its prompts"
        if not spec["model"].get("byte_fallback"):
            yield "has no unknown token, so it fails on a character that the vocabulary lacks"


def _model_limits(model: DecoderLM, model_type: str) -> Iterator[str]:
    """Its converter passes over these settings without a word."""
    like_llama = "llama", "mistral", "mixtral", "olmo2", "qwen2", "qwen3", "qwen3_moe", "smollm3"
    usual = {"gpt2": "gelu", **dict.fromkeys(like_llama, "silu")}
    if model_type not in usual:
        return
    activation = getattr(by_layer(model, "feed_forward")[0], "activation", model.activation)
    if not activation.endswith(usual[model_type]):
        yield f"computes {usual[model_type]}, not {activation}, so its text will be wrong"
    usual_turns = all(bool(x) == (i % 4 < 3) for i, x in enumerate(rotaries_of(model)))
    if model_type == "smollm3" and not usual_turns:
        yield "leaves rotary positions out of just every fourth layer, so its text will be wrong"
    if window := min(filter(None, windows_of(model)), default=None):
        yield f"ignores the attention's window, so its text will be wrong after {window} tokens"
    if model_type == "gpt2" and model.d_ff != 4 * model.d_model:
        yield "runs GPT-2's shape only where d_ff is 4 times d_model"


def _spec_of(files: Mapping[str, bytes]) -> dict[str, Any]:
    """In today's form, since an old file leaves much out."""
    import tokenizers

    return json.loads(tokenizers.Tokenizer.from_buffer(files[TOKENIZER]).to_str())


def _is_byte_level(spec: Mapping[str, Any]) -> bool:
    return "ByteLevel" in json.dumps(spec["pre_tokenizer"])


def _as_pieces(spec: Mapping[str, Any]) -> bytes:
    """With the same ids. A piece scores the higher, the earlier it is merged."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    bpe, kinds, is_byte_level = spec["model"], ModelProto.SentencePiece, _is_byte_level(spec)
    merged = list(map("".join, bpe["merges"]))
    ranks = {token: rank for rank, token in reversed(list(enumerate(merged)))}
    added = {x["id"]: x["content"] for x in spec["added_tokens"]}
    tokens = {number: token for token, number in bpe["vocab"].items()} | added
    has_bytes = bool(bpe.get("byte_fallback")) or is_byte_level
    pieces: dict[str, tuple[float, Any]] = {}
    for number in range(max(tokens) + 1):
        text = token = tokens.get(number, "")
        rank, kind = ranks.get(token, len(merged)), kinds.NORMAL
        if number in added:
            kind = kinds.CONTROL
        elif is_byte_level:
            text = _text_of(bytes(map(_BYTES.__getitem__, token)))
            # GPT-2's rule gives a word the last of the spaces before it.
            rank += len(merged) * text.isspace()
        # llama.cpp looks for no space but this one.
        text = _SPACE if text == "<0x20>" and _SPACE not in bpe["vocab"] else text
        text = text.replace(" ", _SPACE)
        if token == bpe.get("unk_token"):
            kind = kinds.UNKNOWN
        elif re.fullmatch("<0x[0-9A-F]{2}>", text):
            kind = kinds.BYTE
        if not text or "\0" in text or text in pieces:
            text, kind = f"<unused {number}>", kinds.UNUSED
        pieces[text] = -rank, kind
    # SentencePiece opens no model that lacks these. The converter drops those past the embedding.
    for byte in range(256 * has_bytes):
        pieces.setdefault(f"<0x{byte:02X}>", (0, kinds.BYTE))
    if not bpe.get("unk_token"):
        pieces["<unknown token>"] = 0, kinds.UNKNOWN
    has_prefix = _SPACE in json.dumps(
        [spec["normalizer"], spec["pre_tokenizer"]], ensure_ascii=False
    )
    return ModelProto(
        pieces=[{"piece": text, "score": x, "type": kind} for text, (x, kind) in pieces.items()],
        trainer_spec={"model_type": "BPE", "byte_fallback": has_bytes},
        normalizer_spec={"add_dummy_prefix": has_prefix, "remove_extra_whitespaces": False},
    ).SerializeToString()


def _text_of(content: bytes) -> str:
    """Parts of characters can only be spelt out."""
    text = content.decode(errors="ignore")
    is_whole = len(content) > 1 and text.encode() == content
    return text if is_whole else "".join(f"<0x{byte:02X}>" for byte in content)
