"""Every part of a record reaches the model, or an error names the binding that leaves it out."""

import itertools
import json
import random
import re
from pathlib import Path

import pyarrow.parquet
import pytest

from ginrail import UsageError
from ginrail.base import hub
from ginrail.data import Bytes, Chat, PretrainedTokenizer
from ginrail.data.tokenizers import huggingface_files, prompt_tokens
from support import tiny_tokenizers
from support.chats import sequences, taught, turns, written
from support.sandbox import oracle

CASES = Path(__file__).parents[1] / "cases/chats"
WITH_TOOLS = PretrainedTokenizer(str(CASES / "tool_tokenizer"))
CALL = {"name": "tide", "arguments": {"port": "Leith"}}
ASKED = {"role": "user", "content": "Tide at Leith?"}

# What a template may do with each part. Those under None drop it.
SYSTEM = {"": "true", "only system": "m.role != 'developer'", None: "m.role not in SYSTEMS"}
REASONING = {
    "always": "{{ m.reasoning_content or '' }}",
    "as thinking": "{{ m.thinking or '' }}",
    "in the last turn": "{{ m.reasoning_content or '' if loop.last }}",
    None: "",
}
CALLS = {
    "as JSON": "{{ c.function | tojson }}",
    "joined to text": "{{ c.function.name + c.function.arguments }}",
    "printed": "{{ c.function.name }} {{ c.function.arguments }}",
    "with no text": "{{ c.function | tojson if m.content is none }}",
    "without arguments": "{{ c.function.name }}",
    None: "",
}
TOOLS = {"whole": "{{ t | tojson }}", "its function": "{{ t.function | tojson }}", None: ""}


def template(system="", reasoning="always", calls="as JSON", tools="whole", cuts=False):
    content = "m.content or ''"
    if cuts:
        content = f"({content}) if loop.last else ({content}).split('</think>')[-1]"
    return (
        "{% set SYSTEMS = ['system', 'developer'] %}"
        f"{{% for t in tools or [] %}}{TOOLS[tools]}{{% endfor %}}"
        f"{{% for m in messages if {SYSTEM[system]} %}}<|im_start|>{{{{ m.role }}}}:"
        f"{REASONING[reasoning]}{{{{ {content} }}}}"
        f"{{% for c in m.tool_calls or [] %}}{CALLS[calls]}{{% endfor %}}<|im_end|>{{% endfor %}}"
        "{{ '<|im_start|>assistant:' if add_generation_prompt }}"
    )


@pytest.fixture(scope="module")
def tokenizer_with(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tiny_tokenizers.published(folder)
    numbers = itertools.count()

    def made(text):
        (file := folder / f"{next(numbers)}.jinja").write_text(text)
        return PretrainedTokenizer(str(folder), str(file))

    return made


def read(path, tokenizer=Bytes(), **options):  # noqa: B008
    return taught(Chat(str(path), 4096, tokenizer, **options).load(), tokenizer=tokenizer)


class RandomRecord:
    """Each part is a word that says what it is. `replies` are those that must be scored."""

    def __init__(self, rng):
        self.rng, self.words, self.replies = rng, [], []
        self.record, messages = {"id": "a1", "source": "made up for this test"}, []
        if self.maybe():
            messages.append(self.turn(rng.choice(["system", "developer"]), self.word("system")))
        if self.maybe():
            self.record[rng.choice(["system", "system_prompt"])] = self.word("system")
        if self.maybe():
            self.record["history"] = [[self.word("text"), self.word("text", True)]]
        if self.maybe():
            self.record[rng.choice(["context", "input"])] = self.word("text")
        if self.maybe():
            name = rng.choice(["passage", "remarks"])
            self.record[name] = f"It says {self.word(name)}."
        if self.maybe():
            tool = {"name": self.word("tools"), "description": self.word("tools")}
            self.record[rng.choice(["tools", "functions"])] = rng.choice([list, json.dumps])([tool])
        for _ in range(rng.randint(1, 3)):
            messages.append(self.turn("user", self.word("text")))
            messages += self.call() if self.maybe() else []
            messages.append(self.reply())
        self.record[rng.choice(["messages", "conversations"])] = messages

    def maybe(self):
        return self.rng.random() < 0.3

    def word(self, kind, is_reply=False):
        self.words.append(word := f"{kind}.{len(self.words)}.")
        self.replies += [word] * is_reply
        return word

    def turn(self, role, text):
        return {"from": role, "value": text} if self.maybe() else {"role": role, "content": text}

    def reply(self):
        text = self.word("text", True)
        if not self.maybe():
            return self.turn("assistant", text)
        key = self.rng.choice(["reasoning_content", "reasoning", "thinking", None])
        thought = self.word("reasoning", True)
        if key is None:
            return self.turn("assistant", f"<think>{thought}</think>{text}")
        return self.turn("assistant", text) | {key: thought}

    def call(self):
        arguments = self.rng.choice([dict, json.dumps])({"x": self.word("tool_calls", True)})
        call = {"name": self.word("tool_calls", True), "arguments": arguments}
        forms = [
            {"role": "assistant", "content": None, "tool_calls": [{"function": call}]},
            {"role": "assistant", "tool_calls": json.dumps([call])},
            {"role": "assistant", "function_call": call},
            {"from": "function_call", "value": json.dumps(call)},
        ]
        role = self.rng.choice(["tool", "function", "observation"])
        return [self.rng.choice(forms), self.turn(role, self.word("tool_calls"))]


@pytest.mark.parametrize("seed", range(4))
def test_every_part_reaches_the_model_unless_it_is_left_out_by_name(tmp_path, tokenizer_with, seed):
    rng = random.Random(seed)
    for number in range(25):
        made = RandomRecord(rng)
        path = written(tmp_path / f"{number}.jsonl", [made.record])
        ways = [rng.choice(list(x)) for x in (SYSTEM, REASONING, CALLS, TOOLS)]
        tokenizer = tokenizer_with(template(*ways, cuts=made.maybe()))
        system, reasoning, calls, tools = ways
        can_write = {"text": True, "system": system is not None, "reasoning": reasoning}
        can_write |= {"tools": tools, "tool_calls": calls not in (None, "without arguments")}
        if number % 5 == 0:
            tokenizer, can_write = Bytes(), dict.fromkeys(can_write, True)
        left_out = []
        while True:
            try:
                found = read(path, tokenizer, leave_out=left_out)
                break
            except UsageError as error:
                named = re.search(r"add '(\w+)' to Chat\.leave_out", str(error))
                assert named and named[1] not in left_out and not can_write.get(named[1]), error
                left_out.append(named[1])
        given, scored = map(" ".join, zip(*found, strict=True))
        for word in made.words:
            is_kept = word.partition(".")[0] not in left_out
            assert (word in given) == is_kept, (word, made.record, ways)
            assert scored.count(word) == (is_kept and word in made.replies), (word, found)
        assert "{'x'" not in given and '\\"' not in given


def test_the_default_template_teaches_a_call():
    assert read(CASES / "calls.jsonl")[0][1] == f"<tool_call>{json.dumps(CALL)}</tool_call>\1"


@pytest.mark.parametrize("name", ["calls", "arguments_as_string"])
def test_arguments_are_encoded_once(name):
    assert (
        read(CASES / f"{name}.jsonl", WITH_TOOLS)[0][1] == 'CALL tide {"port": "Leith"}<|im_end|>'
    )


def test_older_forms_of_a_call_are_tool_calls(tmp_path):
    path = CASES / "function_call.jsonl"
    assert read(path)[0][0].startswith('Tools:\n{"name": "tide"}\n')
    assert read(path, WITH_TOOLS) == read(CASES / "calls.jsonl", WITH_TOOLS)
    said = ["Tide at Leith?", json.dumps(CALL), "High", "It is high."]
    roles = "human", "function_call", "observation", "gpt"
    record = {"conversations": [{"from": a, "value": b} for a, b in zip(roles, said, strict=True)]}
    ((given, scored),) = read(written(tmp_path / "a.jsonl", [record]), WITH_TOOLS)
    assert scored == 'CALL tide {"port": "Leith"}<|im_end|>It is high.<|im_end|>'
    assert "<|im_start|>tool\nHigh" in given


def test_parquet_gives_no_arguments_of_other_rows():
    records = pyarrow.parquet.read_table(CASES / "calls.parquet").to_pylist()
    assert None in records[0]["messages"][1]["tool_calls"][0]["function"]["arguments"].values()
    found = read(CASES / "calls.parquet", WITH_TOOLS)
    assert len(found) == len(records) and all("{" in x and "null" not in x for _, x in found)


def test_a_template_without_tools_is_refused_for_calls_and_can_be_replaced(tmp_path):
    tiny_tokenizers.published(tmp_path)
    with pytest.raises(UsageError, match=r"drops the call .*PretrainedTokenizer\.chat_template"):
        read(CASES / "calls.jsonl", PretrainedTokenizer(str(tmp_path)))
    found = read(CASES / "calls.jsonl", PretrainedTokenizer(str(tmp_path), "default"))
    assert found[0][1] == f"<tool_call>{json.dumps(CALL)}</tool_call><|im_end|>"


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_template_named_tool_use_serves_for_tools_and_is_exported(tmp_path, is_listed):
    named = {"default": tiny_tokenizers.CHATML, "tool_use": "\n" + template() + "\n"}
    listed = [{"name": name, "template": text} for name, text in named.items()]
    tiny_tokenizers.published(tmp_path, listed if is_listed else named["default"])
    if not is_listed:
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(named["tool_use"])
    call = {"role": "assistant", "tool_calls": [{"function": CALL}]}
    records = [{"messages": turns("a", "b")}, {"messages": [ASKED, call]}]
    tokenizer = PretrainedTokenizer(str(tmp_path))
    path = written(tmp_path / "a.jsonl", records)
    assert {given for given, _ in read(path, tokenizer)} == {
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>",
        f"\n<|im_start|>user:Tide at Leith?<|im_end|><|im_start|>assistant:{json.dumps(CALL)}"
        "<|im_end|>",
    }
    (out := tmp_path / "out").mkdir()
    kept = {tokenizer.file_name: tokenizer.learn([])}
    for name, content in huggingface_files(tokenizer, kept, True).items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(content)
    assert read(path, PretrainedTokenizer(str(out))) == read(path, tokenizer)


def test_each_turn_is_taught_apart_where_only_the_last_keeps_its_reasoning(
    tmp_path, tokenizer_with
):
    messages = turns("a", "b", "c", "d")
    messages[1]["thinking"], messages[3]["reasoning"] = "1", "2"
    path = written(tmp_path / "a.jsonl", [{"messages": messages}])
    found = read(path, tokenizer_with(template(reasoning="in the last turn")))
    assert [[re.sub(r"<.*?>", "|", x) for x in pair] for pair in found] == [
        ["|user:a||assistant:1b|", "1b|"],
        ["|user:a||assistant:b||user:c||assistant:2d|", "2d|"],
    ]


def test_history_context_and_a_system_prompt_are_read(tmp_path):
    assert read(CASES / "history.jsonl")[0][0] == (
        "User:\nSay hello in German.\nAssistant:\nHallo.\1\n"
        "User:\nAnd in French?\nAssistant:\nBonjour.\1"
    )
    record = {"system_prompt": "S", "question": "Q", "context": "C", "response": "R"}
    found = read(written(tmp_path / "a.jsonl", [record]))
    assert found == [("System:\nS\nUser:\nQ\n\nC\nAssistant:\nR\1", "R\1")]


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_a_column_with_content_is_read_or_left_out_by_name(tmp_path, ending):
    record = {"prompt": "Who?", "completion": "Ann.", "story": "Ann rang the bell."}
    path = tmp_path / f"a.{ending}"
    if ending == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), path)
    else:
        table = f"{','.join(record)}\n{','.join(record.values())}\n"
        path.write_text(table if ending == "csv" else json.dumps(record))
    with pytest.raises(UsageError, match=r"Chat\.context_column = 'story'.*Chat\.leave_out"):
        read(path)
    assert read(path, context_column="story")[0][0].startswith("User:\nWho?\n\nAnn rang the bell.")
    assert read(path, leave_out="story")[0][0] == "User:\nWho?\nAssistant:\nAnn.\1"


@pytest.mark.parametrize(
    "more",
    [
        {"prompt": "What is two and two?", "prompt_id": "f0e1"},
        {"text": "Below is a task.\n### Task:\nWhat is two and two?\n### Response:\nIt is four."},
        {"category": "open question and answer", "score": 4.5, "label": True, "turns": 1},
        {"metadata": {"note": "written on a Tuesday"}, "style": "terse", "images": []},
    ],
)
def test_copies_and_what_only_describes_a_record_need_no_binding(tmp_path, more):
    record = {"messages": turns("What is two and two?", "It is four.")}
    plain, full = (
        written(tmp_path / "a.jsonl", [record]),
        written(tmp_path / "b.jsonl", [record | more]),
    )
    assert read(full) == read(plain)


def test_alpaca_s_own_text_column_is_a_copy(tmp_path):
    record = {"instruction": "Add these up.", "input": "2 and 2", "output": "It is four."}
    text = "A task.\n### Instruction:\n{instruction}\n### Input:\n{input}\n### Response:\n{output}"
    path = written(tmp_path / "a.jsonl", [record | {"text": text.format(**record)}])
    assert read(path)[0][0] == "User:\nAdd these up.\n\n2 and 2\nAssistant:\nIt is four.\1"


def test_replies_that_are_marked_bad_are_never_taught(tmp_path):
    with pytest.raises(UsageError, match=r"rated\.jsonl:1: .*Chat\.verdict_column = 'label'"):
        read(CASES / "rated.jsonl")
    rated = [{"prompt": "Snow?", "completion": x, "label": x == "White"} for x in ("White", "No")]
    found = read(written(tmp_path / "a.jsonl", rated), verdict_column="label")
    assert [scored for _, scored in found] == ["White\1"]
    pair = {"prompt": "Snow?", "chosen": "White", "rejected": "No"}
    whole = {key: turns("Snow?", pair[key]) for key in ("chosen", "rejected")}
    for record, binding in [
        (pair, "completion"),
        (whole | {"messages": whole["chosen"]}, "messages"),
    ]:
        path = written(tmp_path / f"{binding}.jsonl", [record])
        with pytest.raises(UsageError, match=f"'rejected' .* Chat.{binding}_column = 'chosen'"):
            read(path)
        assert read(path, **{f"{binding}_column": "chosen"}) == found


def test_a_lenient_reading_is_the_one_that_stored_runs_had(tmp_path):
    assert read(CASES / "calls.jsonl", reading="lenient")[0][1] == "\1"
    assert read(CASES / "history.jsonl", reading="lenient")[0][1] == "Bonjour.\1"


def test_an_old_llama_tokenizer_ends_a_reply_with_its_end_token(tmp_path):
    path = written(tmp_path / "a.jsonl", [{"messages": turns("Hi", "Ho")}])
    splits = Chat(path, 64, PretrainedTokenizer(str(CASES / "old_llama"))).load()
    ((given, scored),) = sequences(splits)
    assert given[:2] == [1, 57] and scored == [44, 83, 2]  # <s> U, and H o </s>


@pytest.mark.oracle
@pytest.mark.slow
@pytest.mark.parametrize("is_pieces", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}], ids=str
)
def test_a_llama_tokenizer_gives_transformers_ids(tmp_path, settings, is_pieces):
    config = json.loads((CASES / "old_llama/tokenizer_config.json").read_text())
    config |= {"add_bos_token": True} | settings
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    if is_pieces:
        tiny_tokenizers.pieces(tmp_path / "tokenizer.model")
    else:
        (tmp_path / "tokenizer.json").write_bytes((CASES / "old_llama/tokenizer.json").read_bytes())
    tokenizer = PretrainedTokenizer(str(tmp_path))
    ours = tokenizer.open(tokenizer.learn([]))
    theirs = oracle("transformers").AutoTokenizer.from_pretrained(tmp_path)
    for text in ["one two</s>", "<s>[INST] one [/INST] two </s><s>ten", " one\n</s>\nsix  six"]:
        assert prompt_tokens(ours, text) == theirs(text).input_ids


@pytest.mark.oracle
@pytest.mark.slow
def test_smollm2_gives_transformers_ids_for_accents_and_crlf_and_is_refused_for_calls(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        hub.snapshot(f"hf:{name}", ["tokenizer.json"])
    except UsageError as error:
        pytest.skip(str(error))
    tokenizer, messages = (
        PretrainedTokenizer(f"hf:{name}"),
        turns("Cafe\u0301?\r\nOui", "e\u0301\r\nb"),
    )
    path = written(tmp_path / "a.jsonl", [{"messages": messages}])
    ((given, _),) = sequences(Chat(path, 128, tokenizer).load())
    theirs = oracle("transformers").AutoTokenizer.from_pretrained(name)
    assert given == theirs.apply_chat_template(messages)["input_ids"][:-1]  # A last line break.
    with pytest.raises(UsageError, match="drops the call of a tool"):
        read(CASES / "calls.jsonl", tokenizer)


def test_accents_and_line_breaks_reach_a_pretrained_tokenizer_as_written(tmp_path):
    path = written(tmp_path / "a.jsonl", [{"messages": turns("?", "e\u0301\r\nb")}])
    assert read(path, WITH_TOOLS)[0][1] == "e\u0301\r\nb<|im_end|>"
    assert read(path)[0][1] == "é\nb\1"


def test_a_result_is_not_scored_where_a_template_writes_it_by_its_call(tmp_path, tokenizer_with):
    text = template().replace(
        "{{ m.role }}",
        "{{ loop.previtem.tool_calls[0].function.name if m.role == 'tool' else m.role }}",
    )
    call, result = {"role": "assistant", "function_call": CALL}, {"role": "tool", "content": "6"}
    path = written(tmp_path / "a.jsonl", [{"messages": [ASKED, call, result, turns("", "Six")[1]]}])
    assert read(path, tokenizer_with(text))[0][1] == f"{json.dumps(CALL)}<|im_end|>Six<|im_end|>"


def test_a_template_that_fails_on_a_system_turn_names_what_to_leave_out(tmp_path, tokenizer_with):
    check = "{{ raise_exception('No system role') if messages[0].role == 'system' }}"
    path = written(tmp_path / "a.jsonl", [{"system": "S", "messages": turns("a", "b")}])
    with pytest.raises(UsageError, match=r"No system role.* add 'system' to Chat\.leave_out"):
        read(path, tokenizer_with(check + template()))
