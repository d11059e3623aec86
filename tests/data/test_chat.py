"""Conversations: which tokens they become, and which of those are scored."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from ginrail import UsageError
from ginrail.data import Characters, Chat, HostShard, PretrainedTokenizer, SentencePiece
from ginrail.data.loading.batches import Position, evaluation_batches, training_batches
from ginrail.data.tokenizers import chat_tokens, special_tokens_of
from support import forms, samples, tiny_tokenizers
from support.commands import command

CASES = Path(__file__).parents[1] / "cases"
LOOP, END = "{% for m in messages %}", "{% endfor %}"
# Each with the text that is to be scored, where the replies are "two" and "four".
TEMPLATES = {
    "no generation tags": (tiny_tokenizers.CHATML, ["two<|im_end|>", "four<|im_end|>"]),
    "generation tags": (
        LOOP + "{{ m.role }}:\n{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}" + END,
        ["two<|im_end|>", "four<|im_end|>"],
    ),
    "its own start, and an unlisted end": (
        "{{ bos_token }}" + LOOP + "[{{ m.role }}] {{ m.content | trim }}<|eot|>\n" + END,
        [" two<|eot|>", " four<|eot|>"],
    ),
    "earlier turns rewritten": (
        LOOP + "{{ m.role }}:{{ '<think/>' if loop.last and m.role == 'assistant' }}"
        "{{ m.content }}<|im_end|>" + END + "{{ 'assistant:' if add_generation_prompt }}",
        ["two<|im_end|>", "<think/>four<|im_end|>"],
    ),
    "the default": (None, ["two<|im_end|>", "four<|im_end|>"]),
}


def turns(*texts):
    return [{"role": ["user", "assistant"][n % 2], "content": x} for n, x in enumerate(texts)]


def written(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(file)


def rows(splits):
    return list(evaluation_batches(splits.whole, splits.input_name, HostShard(1), None))


def scored(batch):
    marked = zip(batch.target[0].tolist(), batch.mask[0], strict=True)
    return [[t for t, _ in run] for on, run in itertools.groupby(marked, lambda x: x[1]) if on]


@pytest.mark.parametrize("name", TEMPLATES)
def test_replies_and_their_end_tokens_are_scored_in_any_template(tmp_path, name):
    template, expected = TEMPLATES[name]
    theirs = tiny_tokenizers.published(tmp_path / "model", template, adds_start=True)
    path = written(tmp_path / "a.jsonl", [{"messages": turns("two", "two", "three", "four")}])
    tokenizer = PretrainedTokenizer(str(tmp_path / "model"))
    splits = Chat(path, 200, tokenizer).load()
    (batch,), vocabulary = rows(splits), tokenizer.open(splits.kept["pretrained.json"])
    assert [theirs.decode(x, skip_special_tokens=False) for x in scored(batch)] == expected
    assert {reply[-1] for reply in scored(batch)} <= set(special_tokens_of(vocabulary).ends)
    tokens, starts = batch.inputs[0][0].tolist(), template is None or "bos_token" in template
    assert tokens.count(theirs.token_to_id("<s>")) == starts
    prompt = chat_tokens(vocabulary, turns("two"))
    assert tokens[: len(prompt)] == prompt


@pytest.mark.parametrize("tokenizer", [Characters(), SentencePiece(60)])
def test_the_default_template_ends_a_reply_with_the_end_token(tokenizer):
    splits = Chat(str(CASES / "chat.jsonl"), 64, tokenizer).load()
    vocabulary, batch = tokenizer.open(splits.kept[tokenizer.file_name]), rows(splits)[0]
    ((*reply, end),) = scored(batch)
    assert ("".join(vocabulary.decode(reply)), end) == ("The kettle is sturdy.", 1)
    prompt = chat_tokens(vocabulary, turns("How is the kettle?"))
    assert batch.inputs[0][0, : len(prompt) + len(reply)].tolist() == prompt + reply


def test_every_layout_gives_the_same_conversations(tmp_path):
    pairs = [(f"Add.\n\n{n}, 1", f"It is {n + 1}.") for n in range(10)]
    layouts = [
        lambda a, b: {"messages": turns(a, b)},
        lambda a, b: {
            "conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]
        },
        lambda a, b: {"prompt": a, "completion": b},
        lambda a, b: {"prompt": turns(a), "completion": turns(a, b)[1:]},
        lambda a, b: {"instruction": "Add.", "input": a[6:], "output": b},
    ]
    found = [
        Chat(written(tmp_path / f"{n}.jsonl", itertools.starmap(layout, pairs)))
        for n, layout in enumerate(layouts)
    ]
    (tmp_path / "a.csv").write_text(forms.table(["Q", "A"], pairs))
    found.append(Chat(str(tmp_path / "a.csv"), prompt_column="q", completion_column="a"))
    assert len({data.load().fingerprint for data in found}) == 1
    assert bytes(scored(rows(found[0].load())[3])[0]) == b"It is 4.\1"


@pytest.mark.parametrize("pack", [False, True])
def test_an_epoch_has_each_reply_once_and_resumes_on_any_hosts(tmp_path, pack):
    lines = samples.sentences(100)
    path = written(tmp_path / "a.jsonl", [{"prompt": "?", "completion": x} for x in lines])
    splits = Chat(path, 128, pack=pack, length_buckets=[32, 48]).load()

    def read(shard, start=Position()):  # noqa: B008
        batches = training_batches(splits, shard, 0, start)
        return list(itertools.takewhile(lambda item: item[1].epoch == 0, batches))

    batches = read(HostShard(1))
    replies = [bytes(reply[:-1]).decode() for batch, _ in batches for reply in scored(batch)]
    assert sorted(replies) == sorted(lines[:90])
    assert len({batch.target.shape for batch, _ in batches}) == (1 if pack else 3)
    whole = read(HostShard(4))
    part = read(HostShard(4, chosen=(3, 0)), whole[1][1])
    for (a, _), (b, _) in zip(whole[2:], part, strict=True):
        np.testing.assert_array_equal(a.target[[3, 0]], b.target)
    if pack:
        numbers = np.concatenate([batch.inputs[1] for batch, _ in batches])
        assert numbers.max(1).sum() == 90 and (numbers > 0).mean() > 0.85


def test_what_is_cut_short_is_counted_and_nothing_to_learn_is_refused(tmp_path):
    records = [{"prompt": "Why?", "completion": "No" * n} for n in (1, 2, 30, 40)]
    path = written(tmp_path / "a.jsonl", records)
    assert any(x.startswith("2 ") and "cut short" in x for x in Chat(path, 40).load().notes)
    with pytest.raises(UsageError, match=r"raise Chat\.seq_len"):
        Chat(path, 8).load()
    with pytest.raises(UsageError, match="No conversation has a token of the assistant's"):
        Chat(written(tmp_path / "b.jsonl", [{"messages": turns("Hello")}])).load()
    with pytest.raises(UsageError, match=r"c\.jsonl:1: There is no conversation among: text"):
        Chat(written(tmp_path / "c.jsonl", [{"text": "Hello"}])).load()


def test_check_marks_the_scored_part():
    flags = "--config=reformer_tiny.gin", "--gin.Trainer.data=@Chat()", "--gin.Chat.seq_len=64"
    shown = command("check", *flags, f"--data={CASES / 'alpaca.json'}").stdout
    assert "Assistant:\\n[[The " in shown and "is sturdy.\\x01]]" in shown


@pytest.mark.parametrize("texts", [("", "two"), ("one", " \n"), ("one", "two", "three", "")])
def test_an_empty_prompt_or_reply_is_warned_of_with_its_place(tmp_path, texts):
    records = [{"messages": turns(*x)} for x in [("one", "two"), texts, texts, ("one", "two")]]
    path = written(tmp_path / "a.jsonl", records)
    assert Chat(path, 200).load().notes == [
        f"2 conversations have an empty prompt or reply, the first at {path}:2. "
        "Fill them in, or drop them."
    ]


def test_system_turns_and_the_use_of_tools_may_have_no_text(tmp_path):
    question, answer = turns("one", "two")
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    system, result = ({"role": role, "content": ""} for role in ("system", "tool"))
    records = [{"messages": [system, question, call, result, answer]}] * 2
    assert not Chat(written(tmp_path / "a.jsonl", records), 200).load().notes
