"""What llama.cpp's converter reads. Its tokenizer has SentencePiece's algorithm for merges."""

import json
from dataclasses import replace

import pytest
import sentencepiece

from ginrail.data import ByteLevelBPE, Bytes, Characters, PretrainedTokenizer, SentencePiece
from ginrail.data.tokenizers import END, huggingface_files
from ginrail.huggingface import llama_cpp
from ginrail.huggingface.fitting import as_decoder, fitting_family
from ginrail.layers import LocalAttention
from ginrail_models import DecoderLM, TransformerLM
from support import samples, tiny_tokenizers

TEXTS = [*samples.sentences(30), "Café  two,\n\tone 12 é."]
LLAMA, GPT2 = DecoderLM(400, 16, 24, 1), TransformerLM(400, 16, 64, 1, activation="gelu")


def exported(tokenizer):
    learnt = tokenizer.learn(TEXTS)
    files = huggingface_files(tokenizer, {tokenizer.file_name: learnt}, False)
    is_published = isinstance(tokenizer, PretrainedTokenizer)
    return tokenizer.open(learnt), llama_cpp.with_pieces(files, is_published)


def config_for(model):
    return fitting_family(as_decoder(model, {})[0], None)[1]


@pytest.mark.parametrize(
    "tokenizer", [Bytes(), Characters(), ByteLevelBPE(400), SentencePiece(400)], ids=str
)
def test_a_sentencepiece_model_gives_our_tokens(tokenizer):
    ours, files = exported(tokenizer)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=files["tokenizer.model"])
    assert theirs.encode(TEXTS) == [ours.encode(text) for text in TEXTS]
    config = json.loads(files["tokenizer_config.json"])
    # By default it would add a start token and a space, and stop at token 2.
    assert config["add_bos_token"] is False
    assert config.get("add_prefix_space", True) == isinstance(tokenizer, SentencePiece)
    assert config["added_tokens_decoder"][str(END)]["content"] == config["eos_token"]


def test_a_published_tokenizer_gets_its_scores_back_or_is_left_to_the_converter(tmp_path):
    original = tiny_tokenizers.pieces(tmp_path / "tokenizer.model")
    _, files = exported(PretrainedTokenizer(str(tmp_path)))
    assert files.pop("tokenizer.model") == (tmp_path / "tokenizer.model").read_bytes()
    rebuilt = llama_cpp.with_pieces(files, is_published=True)["tokenizer.model"]
    assert sentencepiece.SentencePieceProcessor(model_proto=rebuilt).encode(TEXTS) == (
        original.encode(TEXTS)
    )
    tiny_tokenizers.published(tmp_path / "bytes")
    _, files = exported(PretrainedTokenizer(str(tmp_path / "bytes")))
    assert "tokenizer.model" not in files and not list(llama_cpp.limits(config_for(GPT2), files))
    assert config_for(GPT2)["n_ctx"] == GPT2.max_len


@pytest.mark.parametrize(
    ("model", "tokenizer", "expected"),
    [
        (LLAMA, Bytes(), []),
        (LLAMA, SentencePiece(400), []),
        (LLAMA, SentencePiece(400, "unigram", lowercase=True), ["unigram", "fold case"]),
        (LLAMA, Characters(), ["no unknown token"]),
        (LLAMA, ByteLevelBPE(300), ["nearest SentencePiece"]),
        (replace(LLAMA, activation="relu"), Bytes(), ["silu, not relu"]),
        (replace(LLAMA, attention=LocalAttention(4)), Bytes(), ["window"]),
        (replace(LLAMA, rotary=False), Bytes(), ["every fourth"]),
        (replace(LLAMA, rotary=[True, True, True, False], n_layers=4), Bytes(), []),
        (replace(GPT2, d_ff=24), Bytes(), ["4 times d_model", "published tokenizer"]),
    ],
)
def test_an_export_says_what_won_t_pass(model, tokenizer, expected):
    found = llama_cpp.limits(config_for(model), exported(tokenizer)[1])
    assert all(part in line for part, line in zip(expected, found, strict=True))
