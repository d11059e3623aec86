"""Preferences, in each of their published layouts."""

import csv
import itertools
import json

import numpy as np
import pytest

from ginrail import UsageError
from ginrail.data import Chat, HostShard, Preferences, Prompts
from ginrail.data.loading.sources import Side
from support.chats import written

END = "\x01"


def turns(*texts, first=0):
    roles = "user", "assistant"
    return [{"role": roles[n % 2], "content": x} for n, x in enumerate(texts, first)]


def shown(tmp_path, row, kind=Preferences, ending="jsonl", spelt=json.dumps, **options):
    """Each conversation of the row, with the tokens of 'mask' in [] and of 'rejected' in {}."""
    for split, end in [("train", ""), ("valid", "?")]:
        own = json.loads(json.dumps(row).replace("Hi", f"Hi{end}"))
        with (tmp_path / f"{split}.{ending}").open("w") as file:
            if ending == "jsonl":
                print(json.dumps(own), file=file)
            else:
                cells = [x if isinstance(x, str) else spelt(x) for x in own.values()]
                csv.writer(file).writerows([own, cells])
    features, target = next(
        iter(kind(str(tmp_path), **options).load().train.in_order(HostShard(1), 1))
    )
    tokens, numbers = features["input"][0], features.get("documents", target != 0)[0]
    marks = features["mask"][0] + 2 * features.get("rejected", 0 * target)[0]
    found = []
    for where in (numbers == n for n in range(1, numbers.max() + 1)):
        assert np.array_equal(tokens[where][1:], target[0, where][:-1])
        text = chr(tokens[where][0])
        for token, mark in zip(target[0, where], marks[where], strict=True):
            text += ["%s", "[%s]", "{%s}"][int(mark)] % chr(token)
        if kind is Preferences:  # The last token is an input too.
            assert text[-1] == chr(tokens[where][-1])
            text = text[:-1]
        found.append(text.replace("][", "").replace("}{", ""))
    return found


def expected(prompt):
    return [f"{prompt}Assistant:\n{{No{END}\n}}", f"{prompt}Assistant:\n[Yes{END}\n]"]


EARLIER = "Hi", "Hello", "Well?"
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Well?\n\nAssistant:"
WHOLE = {"chosen": turns(*EARLIER, "Yes"), "rejected": turns(*EARLIER, "No")}
SHORT = {"chosen": "Yes", "rejected": "No"}
LAYOUTS = {
    "TRL's, explicit": {
        "prompt": turns(*EARLIER),
        "chosen": turns("Yes", first=1),
        "rejected": turns("No", first=1),
    },
    "TRL's, implied": WHOLE,
    "UltraFeedback's": {"prompt": "Hi", "messages": WHOLE["chosen"], "prompt_id": "a", **WHOLE},
    "HH's": {"chosen": f"{HH} Yes", "rejected": f"{HH} No"},
    "HH's with a prompt": {"prompt": HH, "chosen": "Yes", "rejected": "No"},
    "HH's with a prompt and a space": {"prompt": HH, "chosen": " Yes", "rejected": " No"},
    "HH's with CRLF": {"prompt": HH.replace("\n", "\r\n"), "chosen": "Yes", "rejected": "No"},
    "Alpaca's": {
        "instruction": "Well?",
        "input": " ",
        "history": [["Hi", "Hello"]],
        "chosen": "Yes",
        "rejected": "No",
    },
    "ShareGPT's": {
        "conversations": [
            {"from": who, "value": x}
            for who, x in zip(["human", "gpt", "human"], EARLIER, strict=True)
        ],
        "chosen": {"from": "gpt", "value": "Yes"},
        "rejected": {"from": "gpt", "value": "No"},
    },
}


@pytest.mark.parametrize(("ending", "spelt"), [("jsonl", None), ("csv", json.dumps), ("csv", repr)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_pair(tmp_path, layout, ending, spelt):
    prompt = f"User:\nHi\nAssistant:\nHello{END}\nUser:\nWell?\n"
    assert shown(tmp_path, LAYOUTS[layout], ending=ending, spelt=spelt) == expected(prompt)


@pytest.mark.parametrize("spelt", [json.dumps, repr])
def test_a_prompt_s_messages_in_a_cell_are_messages_for_chats_and_prompts_too(tmp_path, spelt):
    row = {"System Prompt": "S", "prompt": turns("Hi"), "completion": turns("Yes", first=1)}
    asked = "System:\nS\nUser:\nHi\nAssistant:\n"
    assert shown(tmp_path, row, Chat, "csv", spelt)[0].startswith(f"{asked}[Yes{END}]")
    features, _ = next(Prompts(str(tmp_path)).load().train.in_order(HostShard(1), 1))
    assert bytes(features["prompt"][features["mask"] != 0].tolist()).decode() == asked


@pytest.mark.parametrize("text", ['{"from": "Rome"}', "['a', 'b']", f"{turns('a')} is a chat"])
def test_a_reply_that_only_looks_like_messages_is_a_text(tmp_path, text):
    row = {"prompt": "Hi", "chosen": text, "rejected": "No"}
    assert shown(tmp_path, row)[1] == f"User:\nHi\nAssistant:\n[{text}{END}\n]"


def test_columns_can_be_named_and_a_system_prompt_is_in_both(tmp_path):
    row = {"system": "Be brief", "ask": "Hi", "good": "Yes", "bad": "No"}
    named = {"prompt_column": "ask", "chosen_column": "good", "rejected_column": "bad"}
    assert shown(tmp_path, row, **named) == expected("System:\nBe brief\nUser:\nHi\n")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi is", "chosen": " blue", "rejected": " black"},
        {"chosen": "Hi is blue", "rejected": "Hi is black"},
    ],
)
def test_plain_texts_get_only_an_end_token(tmp_path, row):
    assert shown(tmp_path, row, plain=True) == [f"Hi is{{ black{END}}}", f"Hi is[ blue{END}]"]


def test_so_do_a_plain_prompt_and_completion(tmp_path):
    row = {"prompt": "Hi is", "completion": " blue"}
    assert shown(tmp_path, row, Chat, plain=True) == [f"Hi is[ blue{END}]"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Hi", "completion": "Yes"}, "no preference among: prompt, completion"),
        ({"chosen": "Hi you", "rejected": "Hi me"}, "no prompt.*Preferences.plain = True"),
        (WHOLE | {"rejected": turns("Hi")}, "'rejected' has no reply"),
        (WHOLE | {"prompt": "Hi", "rejected": "No"}, "Only 'chosen' begins with a prompt"),
        (SHORT | {"prompt": str(np.array(turns(*EARLIER)))}, "lack the commas"),
        (SHORT | {"prompt": json.dumps(turns(*EARLIER))[:60]}, "cut short"),
        (WHOLE | {"passage": "Some more words"}, "'passage'.*Preferences.leave_out"),
    ],
)
def test_a_mistake_is_named(tmp_path, row, message):
    with pytest.raises(UsageError, match=f"train.jsonl:1: .*{message}"):
        shown(tmp_path, row)


def test_a_prompt_falls_on_one_side_and_a_pair_that_is_too_long_is_left_out_whole(tmp_path):
    rows = [
        {"prompt": f"Q{n % 50:02}", "chosen": "ab"[n // 50], "rejected": "c" * (1 + 9 * (n == 7))}
        for n in range(100)
    ]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    splits = Preferences(str(tmp_path / "pairs.jsonl"), 48).load()
    trained, held_out = (
        [features for features, _ in x.in_order(HostShard(1), None)]
        for x in (splits.train, splits.eval)
    )
    assert len(trained + held_out) == 99 and "leaving out 1 of over 48" in splits.description
    assert all(x["mask"].sum() == x["rejected"].sum() == 3 for x in trained + held_out)
    prompts = [{x["input"][0, :9].tobytes() for x in side} for side in (trained, held_out)]
    assert prompts[1] and not prompts[0] & prompts[1]


@pytest.mark.parametrize("kind", [Preferences, Prompts])
def test_a_prompt_falls_on_one_side_however_many_records_it_has(tmp_path, kind):
    pairs = list(itertools.combinations("abcdefg", 2))
    rows = [{"prompt": f"Q{n}", "chosen": a, "rejected": b} for n in range(12) for a, b in pairs]
    sides = kind(written(tmp_path / "a.jsonl", rows)).load().inventory.sides.reshape(12, 21)
    assert (sides == sides[:, :1]).all() and set(sides[:, 0]) == {Side.TRAIN, Side.VALIDATION}


@pytest.mark.parametrize(("kind", "column"), [(Preferences, "rejected"), (Prompts, "prompt")])
def test_an_empty_cell_is_warned_of_with_its_place(tmp_path, kind, column):
    row = {"prompt": "Hi"} | SHORT
    path = written(tmp_path / "a.jsonl", [row, row | {column: ""}])
    (note,) = kind(path).load().notes
    assert f"an empty prompt or reply, the first at {path}:2." in note
