"""`generate` and `sample --input` on many prompts."""

import json
from dataclasses import replace

import pytest

from ginrail import UsageError
from ginrail.base.paths import as_path
from ginrail.data.formats.text_files import TextReader
from ginrail.data.preparation.chats.prompts import Request, requests_in
from ginrail.data.tokenizers import Bytes, PretrainedTokenizer
from ginrail.decoding import Sampler
from ginrail.inference import load
from support.commands import command
from support.pretrained import write_llama

TOOL = {"type": "function", "function": {"name": "tide", "description": "At a port."}}
ASKED = {"role": "user", "content": "Tea?"}
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "Tea?\r\n\r\n", None),
        ("a.csv", "id;Prompt\n1;Tea?\n", None),
        ("a", '{"text": "Tea?", "answer": "Yes"}', None),
        ("a.json", '[{"question": "Tea?", "system": "Be brief."}]', {"messages": [SYSTEM, ASKED]}),
        (
            "a.jsonl",
            json.dumps({"prompt": "Tea?", "tools": [TOOL]}),
            {"messages": [ASKED], "tools": [TOOL]},
        ),
        (
            "a.jsonl",
            '{"conversations": [{"from": "human", "value": "Tea?"}, {"from": "gpt", "value": ""}]}',
            {"messages": [ASKED]},
        ),
    ],
)
def test_a_file_gives_texts_and_chats(tmp_path, name, text, expected):
    (tmp_path / name).write_bytes(text.encode())
    (request,) = requests_in(as_path(tmp_path / name), TextReader(""))
    assert request.conversation == (expected or {"messages": [ASKED]})
    assert request.is_chat == bool(expected)


def test_tools_reach_the_model_or_are_refused(tmp_path):
    request, vocabulary = Request.of([ASKED], "It", [TOOL]), Bytes().open(b"")
    assert "At a port." in "".join(vocabulary.decode(request.tokens(vocabulary)))
    name = write_llama(tmp_path / "base")
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    (tmp_path / "base/chat_template.jinja").write_text(template)
    tokenizer = PretrainedTokenizer(name)
    with pytest.raises(UsageError, match="It: The chat template drops the tools"):
        request.tokens(tokenizer.open(tokenizer.learn([])))


@pytest.mark.slow
def test_replies_are_in_order_and_as_if_alone_with_the_base_s_settings(tmp_path):
    name, file = write_llama(tmp_path / "base"), tmp_path / "prompts.jsonl"
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    ends = {"eos_token_id": list(range(1, 60))}
    (tmp_path / "base/generation_config.json").write_text(json.dumps(settings | ends))
    records = [{"id": n, "prompt": "one two six "[: 12 - 2 * n]} for n in range(5)]
    records.insert(2, {"messages": [ASKED]})
    file.write_text("".join(json.dumps(x) + "\n" for x in records))
    flags = "sample", name, f"--input={file}", "--max_tokens=5", "--temperature=2", "--batch_size=4"
    rows = list(map(json.loads, command(*flags).stdout.splitlines()))
    model, sampler = load(name), Sampler(2, 20, repetition_penalty=1.1)
    assert model.sampler == replace(sampler, temperature=0.6)
    for seed, (row, record) in enumerate(zip(rows, records, strict=True)):
        alone = model.stream(record.get("prompt", [ASKED]), 5, replace(sampler, seed=seed))
        assert row.items() >= record.items() and row["continuation"] == "".join(alone)
        assert row["finish_reason"] == ("length" if row["new_tokens"] == 5 else "stop")
    assert {row["finish_reason"] for row in rows} == {"length", "stop"}
    texts = model.generate(records, 5, sampler, batch_size=1, output=tmp_path / "out.jsonl")
    assert texts == [row["continuation"] for row in rows]
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == rows
    assert "Name a new file" in command(*flags, f"--output={file}", status=2).stderr
    file.write_text('{"prompt": "one"}\n' + json.dumps({"prompt": "@" * 99}))
    assert "prompts.jsonl:2 has 99 tokens" in command(*flags, status=2).stderr
