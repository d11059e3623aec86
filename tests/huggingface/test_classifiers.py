"""Classifiers and reward models on a pretrained decoder."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from drills.processes import losses, rows, saved_bytes, trainer
from ginrail import UsageError
from ginrail.data import HostShard, LabelledText, PretrainedTokenizer
from ginrail.inference import load
from ginrail.training import Trainer
from ginrail_models import RecurrentClassifier
from support import samples, tiny_tokenizers
from support.checks import assert_close
from support.commands import command
from support.pretrained import write_llama, write_pairs
from support.sandbox import oracle

# In the tokenizer, '!' is 0.
TEXTS = ["one! two three four five six", "two!", "three one"]


@pytest.fixture(autouse=True)
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_llama(Path("base"))
    Path("base/chat_template.jinja").unlink()
    texts = [" ".join(x.split()[: 2 + n % 4]) for n, x in enumerate(samples.sentences(60))]
    with Path("texts.csv").open("w") as file:
        labelled = [(f"{x} {'.!'[n % 2]}", ["calm", "loud"][n % 2]) for n, x in enumerate(texts)]
        csv.writer(file).writerows([("text", "label"), *labelled])
    return tiny_tokenizers.published(Path("base"), adds_start=True)


@pytest.mark.parametrize("special_tokens", [True, False])
def test_texts_are_encoded_and_padded_as_their_tokenizer_would(tokenizer, special_tokens):
    own = PretrainedTokenizer("base")
    data = LabelledText("texts.csv", tokenizer=own, special_tokens=special_tokens)
    features, _ = next(iter(data.load().whole.in_order(HostShard(1), 1)))
    text = Path("texts.csv").read_text().splitlines()[1].split(",")[0]
    tokens, row = (
        tokenizer.encode(text, add_special_tokens=special_tokens).ids,
        features["input"][0],
    )
    assert row[: len(tokens)].tolist() == tokens == data.tokens_of(text, own.open(own.learn([])))
    assert set(row[len(tokens) :]) == {tokenizer.token_to_id("<|im_end|>")}


def test_a_model_that_takes_0_for_padding_is_refused():
    data = LabelledText("texts.csv", tokenizer=PretrainedTokenizer("base"))
    with pytest.raises(UsageError, match=r"pads with 2.*padding_token"):
        Trainer(RecurrentClassifier(), data, "run").preflight()


def exported():
    transformers = oracle("transformers")
    command("export", "run", "--format=hf", "--output=out")
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        "out", output_loading_info=True
    )
    assert not any(report.values())
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained("out")


def write_gpt2():
    """Its head isn't tied, and its tokenizer has no padding token."""
    transformers = oracle("transformers")
    sizes = {"vocab_size": 300, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}
    config = transformers.GPT2Config(**sizes, tie_word_embeddings=False, eos_token_id=None)
    transformers.GPT2LMHeadModel(config).save_pretrained("base")
    Path("base/tokenizer_config.json").write_text('{"eos_token": "<|stop|>"}')


@pytest.mark.slow
@pytest.mark.oracle
@pytest.mark.parametrize("case", ["llama", pytest.param("gpt2", marks=pytest.mark.release)])
def test_a_classifier_gives_the_same_logits_in_transformers(case):
    flags = ["--config=finetune_classifier.gin", "--data=texts.csv", "--gin.BASE=hf:base"]
    flags += ["--gin.STEPS=30", "--gin.MultifactorSchedule.constant=0.03", "--gin.SEQ_LEN=None"]
    if case == "gpt2":
        write_gpt2()
        flags += trainer(lora=None)
    command("train", *flags, "--output_dir=run")
    ours, (theirs, tokenizer) = load("run"), exported()
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    logits = theirs(**batch).logits.numpy()
    assert_close(ours.predict(np.int32(batch.input_ids)), logits, 1e-4)
    assert ours.classify(TEXTS) == [theirs.config.id2label[n] for n in logits.argmax(1)]
    assert ours.classify(["one two .", "six one two !"]) == ["calm", "loud"]
    if case == "llama":
        alone = "export", "run", "--format=hf", "--adapter_only", "--output=more"
        assert "whole model" in command(*alone, status=2).stderr


@pytest.mark.slow
@pytest.mark.oracle
@pytest.mark.parametrize("is_plain", [False, pytest.param(True, marks=pytest.mark.release)])
def test_a_reward_model_has_the_loss_that_its_export_gives(is_plain):
    Path("data").mkdir()
    write_pairs(Path("data/train.jsonl"))
    pairs = [{"prompt": "a " * n, "chosen": "one", "rejected": "no idea!"} for n in (1, 2, 3)]
    Path("data/valid.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    flags = ["--config=reward_model.gin", "--data=data", "--gin.BASE=hf:base", "--gin.STEPS=10"]
    flags += ["--gin.MultifactorSchedule.constant=0.1", f"--gin.Preferences.plain={is_plain}"]
    flags += [*trainer(log_every=1, checkpoint_every=5, sharded=is_plain), "--output_dir=run"]
    flags += ["--gin.Preferences.length_buckets=[]", "--gin.SEQ_LEN=128"]
    result = json.loads(command("train", *flags, "--json").stdout)
    theirs, tokenizer = exported()

    def rewards(side):
        texts = [f"{x['prompt']}{x[side]}<|im_end|>" for x in pairs]
        if not is_plain:
            turns = ({"user": x["prompt"], "assistant": x[side]}.items() for x in pairs)
            chats = [[{"role": k, "content": text} for k, text in x] for x in turns]
            texts = tokenizer.apply_chat_template(chats, tokenize=False)
        batch = tokenizer(texts, padding=True, add_special_tokens=is_plain, return_tensors="pt")
        return theirs(**batch).logits.numpy()[:, 0]

    margins = rewards("chosen") - rewards("rejected")
    expected = {"loss": np.logaddexp(0, -margins).mean(), "margin": margins.mean()}
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    first, *_, last = rows(run := Path("run").resolve())
    assert last["loss"] < first["loss"] - 0.1
    if is_plain:
        before = losses(run), saved_bytes(run, 10)
        shutil.rmtree("run/checkpoints/10")
        command("train", *flags)
        assert (losses(run), saved_bytes(run, 10)) == before
        assert "No mistake" in command("check", "--deep", *flags[:-3], *flags[-2:]).stdout
