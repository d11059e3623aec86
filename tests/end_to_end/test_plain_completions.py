"""Prompts and completions with no template, from `check` to an export."""

import json
from pathlib import Path

import pytest

from drills.processes import trainer
from ginrail.inference import load
from support import samples
from support.commands import command
from support.pretrained import write_llama

BYTES = ["--config=decoder_tiny.gin", "--gin.Trainer.data=@Chat()", "--gin.Chat.seq_len=32"]
BYTES += ["--gin.DecoderLM.n_layers=1", "--gin.DecoderLM.dropout=None"]
PRETRAINED = ["--config=finetune_chat.gin", "--gin.BASE=hf:base", *trainer(lora=None)]
PRETRAINED += ["--gin.MultifactorSchedule.constant=0.05"]


@pytest.fixture(params=[BYTES, PRETRAINED], ids=["bytes", "pretrained"])
def flags(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_llama(Path("base"))
    asked = sorted({" ".join(x.split()[:2]) for x in samples.sentences(90)})
    rows = [{"prompt": f"{text}=", "completion": "yes"} for text in asked]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return [*request.param, "--data=rows.jsonl", "--gin.Chat.plain=True", "--gin.STEPS=60"]


@pytest.mark.slow
def test_check_brackets_the_completion(flags):
    end = "\\x01" if BYTES[0] in flags else "<|endoftext|>"
    assert f"=[[yes{end}]]" in command("check", *flags).stdout


@pytest.mark.slow
@pytest.mark.release
def test_a_prompt_is_continued_up_to_the_end_token(flags):
    command("train", *flags, "--output_dir=run")
    said = command("sample", "run", "--prompt=one two=", "--temperature=0", "--max_tokens=9")
    assert said.stdout == "one two=yes\n"
    load("run").export("out", "hf")
    assert not list(Path("out").rglob("*.jinja"))
    assert "chat_template" not in Path("out/tokenizer_config.json").read_text()
    assert json.loads(Path("out/generation_config.json").read_text())["eos_token_id"] == [1]
