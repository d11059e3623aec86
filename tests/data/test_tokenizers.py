"""Pretrained and exported tokenizers, against their makers' libraries."""

import json
import shutil

import numpy as np
import pytest
import tokenizers

from ginrail import UsageError
from ginrail.base import hub
from ginrail.data import (
    ByteLevelBPE,
    Bytes,
    Characters,
    ParallelText,
    PretrainedTokenizer,
    SentencePiece,
    Text,
)
from ginrail.data.tokenizers import chat_tokens, huggingface_files, prompt_tokens, special_tokens_of
from support import samples, tiny_tokenizers
from support.sandbox import not_fetched, oracle

PARTS = [*samples.WORDS, " ", " ", "  ", "\n", "é", "日本", "😀", "Ten", "<unk>", "12", "!"]
TURNS = [
    {"role": "user", "content": "one é"},
    {"role": "assistant", "content": "two 12"},
    {"role": "user", "content": "three?"},
]
OURS = [
    Bytes(),
    Characters(),
    SentencePiece(60),
    SentencePiece(40, "unigram"),
    SentencePiece(60, lowercase=True),
    ByteLevelBPE(300),
]


def texts(count=40):
    rng = np.random.default_rng(0)
    return ["".join(rng.choice(PARTS, rng.integers(1, 12))) for _ in range(count)]


def learnt(tokenizer):
    content = tokenizer.learn(samples.sentences(50))
    return tokenizer.open(content), {tokenizer.file_name: content}


def test_a_tokenizer_json_keeps_its_ids_and_needs_its_files_only_once(tmp_path):
    theirs = tiny_tokenizers.published(tmp_path / "model", adds_start=True)
    start, end, stop = map(theirs.token_to_id, ["<s>", "<|im_end|>", "<|stop|>"])
    (tmp_path / "d.jsonl").write_text("".join(f'{{"text": "{x}"}}\n' for x in ["one!", "two"] * 5))
    data = Text(str(tmp_path / "d.jsonl"), 4, tokenizer=PretrainedTokenizer(f"hf:{tmp_path}/model"))
    kept = data.load().kept
    shutil.rmtree(tmp_path / "model")
    ours = data.tokenizer.open(kept["pretrained.json"])
    assert special_tokens_of(ours) == (end, start, (end, stop))
    assert [prompt_tokens(ours, x) for x in texts()] == [theirs.encode(x).ids for x in texts()]
    first = np.asarray(data.load(kept).train.tokens[:12]).tolist()
    assert theirs.decode(first, skip_special_tokens=False).startswith(("<s>one!<", "<s>two<"))
    assert first[first.index(end) + 1] == start


def test_a_sentencepiece_model_keeps_its_ids(tmp_path):
    theirs = tiny_tokenizers.pieces(tmp_path / "any.model")
    ours, _ = learnt(PretrainedTokenizer(str(tmp_path / "any.model")))
    assert special_tokens_of(ours) == (2, 1, (2,))
    assert [prompt_tokens(ours, x) for x in texts()] == theirs.encode(texts(), add_bos=True)
    assert "".join(ours.decode(ours.encode("one 😀</s>"))) == " one 😀</s>"


def test_decoding_never_shows_half_a_character():
    vocabulary, _ = learnt(ByteLevelBPE(300))
    for text in texts():
        tokens = vocabulary.encode(text)
        assert "".join(vocabulary.decode(tokens)) == text
        assert text.startswith("".join(vocabulary.decode(tokens[:-1])))
    assert special_tokens_of(vocabulary) == special_tokens_of(Bytes()) == (0, None, (1,))
    assert learnt(ByteLevelBPE(300))[1] == learnt(ByteLevelBPE(300))[1]


@pytest.mark.parametrize("tokenizer", [*OURS, "bpe", "unigram"], ids=str)
def test_an_exported_tokenizer_gives_the_same_ids(tmp_path, tokenizer):
    samples_of_text = texts()
    if isinstance(tokenizer, str):
        tiny_tokenizers.pieces(tmp_path / "tokenizer.model", tokenizer)
        tokenizer = PretrainedTokenizer(str(tmp_path))
        samples_of_text = [x for x in samples_of_text if "<unk>" not in x]
    ours, kept = learnt(tokenizer)
    files = huggingface_files(tokenizer, kept, with_chat_template=False)
    theirs = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
    for text in samples_of_text:
        assert theirs.encode(text).ids == prompt_tokens(ours, text), text
    assert theirs.decode(ours.encode("one two")) == "one two" and "chat_template.jinja" not in files


def test_what_cannot_work_is_refused_by_name(tmp_path):
    words = SentencePiece(20, "word")
    with pytest.raises(UsageError, match="neither 'bpe' nor 'unigram'"):
        huggingface_files(words, learnt(words)[1], False)
    tiny_tokenizers.published(tmp_path)
    (tmp_path / "a.csv").write_text("en,de\none,un\ntwo,deux")
    with pytest.raises(UsageError, match="must pad with 0"):
        ParallelText(str(tmp_path / "a.csv"), tokenizer=PretrainedTokenizer(str(tmp_path))).load()
    with pytest.raises(UsageError, match=r"Can't read the tokenizer .*a\.csv"):
        PretrainedTokenizer(str(tmp_path / "a.csv")).learn([])
    with pytest.raises(UsageError, match="isn't a folder"):
        PretrainedTokenizer(f"hf:{tmp_path}/none").learn([])


def test_a_name_is_a_folder_or_an_exact_commit_in_the_cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    commit, home = "ab" * 20, tmp_path / "models--some--model"
    (home / "snapshots" / commit).mkdir(parents=True)
    (home / "refs").mkdir()
    (home / "refs/main").write_text(commit)
    for name in ("hf:some/model", "hf:some/model@main", f"hf:some/model@{commit}"):
        assert hub.snapshot(name, ["*"]) == (home / "snapshots" / commit, f"hf:some/model@{commit}")
        assert hub.absolute(name) == name
    assert hub.absolute(f"hf:{home.name}") == hub.snapshot(f"hf:{home}", []).name == f"hf:{home}"
    for name, message in [("hf:some/other", "isn't in the cache"), ("hf:a/b/c", "neither")]:
        with pytest.raises(UsageError, match=f"{name} .*{message}"):
            hub.snapshot(name, ["*"])


@pytest.mark.oracle
@pytest.mark.slow
@pytest.mark.parametrize(
    "tokenizer", [*OURS, "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"], ids=str
)
def test_transformers_gives_the_same_ids(tmp_path, tokenizer):
    auto, oracles = oracle("transformers").AutoTokenizer, []
    if isinstance(tokenizer, str):
        try:
            hub.snapshot(f"hf:{tokenizer}", ["tokenizer.json"])
        except UsageError as error:
            not_fetched(tokenizer, error)
        oracles, tokenizer = (
            [auto.from_pretrained(tokenizer)],
            PretrainedTokenizer(f"hf:{tokenizer}"),
        )
    ours, kept = learnt(tokenizer)
    for name, content in huggingface_files(tokenizer, kept, with_chat_template=True).items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    for theirs in (*oracles, auto.from_pretrained(tmp_path)):
        assert [theirs(x).input_ids for x in texts()] == [prompt_tokens(ours, x) for x in texts()]
        assert theirs.eos_token_id == special_tokens_of(ours).ends[0]
        if theirs.chat_template:
            expected = theirs.apply_chat_template(TURNS, add_generation_prompt=True)["input_ids"]
            assert chat_tokens(ours, TURNS) == expected
    for original in oracles:
        assert theirs.special_tokens_map == original.special_tokens_map
