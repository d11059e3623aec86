"""Benchmarks' files, tokens and figures, with no model."""

import csv
import json
import math

import numpy as np
import pytest

from ginrail.base.direction import is_higher_better
from ginrail.base.errors import UsageError
from ginrail.data import ByteLevelBPE, Characters, Continuation, MultipleChoice, Needle
from ginrail.runs.basis import Basis, Difference
from support import samples


def written(path, *records):
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, records[0])
            writer.writeheader()
            writer.writerows(records)
    else:
        path.write_text("".join(json.dumps(x) + "\n" for x in records))
    return str(path)


def texts(data, kept=None):
    """For each question, its answers as (what is given, what is scored), and the right one."""
    vocabulary = data.tokenizer.open(next(iter((kept or {"": b""}).values())))
    return [
        (
            [
                tuple("".join(vocabulary.decode(x.tolist())) for x in np.split(tokens, [-count]))
                for tokens, count in item.answers
            ],
            item.gold,
        )
        for item in data.load(kept).train.items
    ]


@pytest.mark.parametrize(
    ("name", "record", "bindings"),
    [
        ("a.jsonl", {"query": "Q: hi", "choices": ["x", "yy"], "gold": 1}, {}),
        ("a.jsonl", {"Query": "Q: hi", "choices": ["x", "yy"], "gold": "b"}, {}),
        ("a.jsonl", {"query": "Q: hi", "choices": ["x", "yy"], "gold": "yy"}, {}),
        ("a.csv", {"query": "Q: hi", "choices": ["x", "yy"], "gold": 1.0}, {}),
        (
            "a.jsonl",
            {"query": "hi", "choices": {"text": ["x", "yy"]}, "gold": "2"},
            {"choices_column": "choices.text", "labels": [1, 2], "template": "Q: {}"},
        ),
        (
            "a.csv",
            {"goal": "Q: hi", "a": "x", "b": "yy", "c": "", "label": 1},
            {"query_column": "goal", "choices_column": ["a", "b", "c"], "gold_column": "label"},
        ),
    ],
)
def test_a_question_is_read_in_each_of_its_forms(tmp_path, name, record, bindings):
    data = MultipleChoice(written(tmp_path / name, record), seq_len=16, **bindings)
    assert texts(data) == [([("Q: hi", " x"), ("Q: hi", " yy")], 1)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gold": 2}, "a.jsonl:1: 'gold' is 2, which isn't an index from 0"),
        ({"gold": -1}, "isn't an index"),
        ({"gold": True}, "isn't an index"),
        ({"gold": None}, "'gold' is null"),
        ({"gold": "1", "choices": ["1", "2"]}, "may be an index from 0 or an answer"),
        ({"choices": "['x' 'y']"}, "not a list of two answers"),
        ({"choices": ["x", None]}, "'choices' is null"),
        ({"query": "x" * 20}, "has 21 tokens and the model reads 16"),
    ],
)
def test_a_question_that_would_be_misread_is_refused(tmp_path, changes, message):
    record = {"query": "q", "choices": ["x", "y"], "gold": 0} | changes
    with pytest.raises(UsageError, match=message):
        MultipleChoice(written(tmp_path / "a.jsonl", record), seq_len=16).load()


def test_a_folder_is_scored_only_if_it_has_one_split(tmp_path):
    record = {"context": "a", "continuation": "b"}
    written(tmp_path / "valid.jsonl", record)
    (tmp_path / "README.md").write_text("About it.")
    assert len(texts(Continuation(str(tmp_path), seq_len=8))) == 1
    written(tmp_path / "train.jsonl", record)
    with pytest.raises(UsageError, match="several splits"):
        Continuation(str(tmp_path), seq_len=8).load()


def test_long_questions_are_cut_or_left_out_only_when_asked_and_are_counted(tmp_path):
    records = [{"context": x, "continuation": "z"} for x in ("ab", "abcdefgh")]
    path = written(tmp_path / "a.jsonl", *records)
    cut, fewer = (Continuation(path, seq_len=4, too_long=x) for x in ("cut", "leave_out"))
    assert texts(cut) == [([("ab", " z")], 0), ([("fgh", " z")], 0)]
    assert texts(fewer) == [([("ab", " z")], 0)]
    assert "1 cut to their last 4 tokens" in cut.load().notes[0]
    assert "leaving out 1 with over 4 tokens" in fewer.load().notes[0]
    with pytest.raises(UsageError, match="An answer alone is longer"):
        Continuation(path, seq_len=1, too_long="cut").load()


def test_a_continuation_follows_one_space_or_is_the_last_word(tmp_path):
    pairs = ("a b", "c"), ("a b ", "c"), ("a b", " c")
    records = [{"context": x, "continuation": y, "text": "a b c"} for x, y in pairs]
    path, expected = written(tmp_path / "a.jsonl", *records), [([("a b", " c")], 0)] * 3
    assert texts(Continuation(path, seq_len=8)) == expected
    assert texts(Continuation(path, "text", None, seq_len=8)) == expected


def test_the_figures_are_those_worked_out_by_hand(tmp_path):
    record = {"query": "q", "choices": ["é", "long"], "gold": 1}
    path = written(tmp_path / "a.jsonl", record, record)
    questions = MultipleChoice(path, seq_len=8).load().train
    # Per character, -2 loses to -7/4. Per byte, or with the space counted, it would win.
    figures = questions.figures(np.array([-2.0, -7, -3, -1]), np.zeros(4))
    assert figures == {"loss": 8 / 10, "accuracy": 0.5, "accuracy_norm": 1}
    assert math.isnan(questions.figures(np.full(4, np.nan), np.zeros(4))["accuracy"])
    questions = Continuation(path, "query", "query", seq_len=8).load().train
    figures = questions.figures(np.log([1 / 2, 1 / 8]), np.array([True, False]))
    assert figures == pytest.approx({"loss": math.log(16) / 4, "accuracy": 0.5, "perplexity": 4})


def test_answers_that_the_tokenizer_cannot_spell_give_no_figure(tmp_path):
    path = written(tmp_path / "a.jsonl", {"context": "ab", "continuation": "xy"})
    kept = {Characters.file_name: Characters().learn(["ab "])}
    with pytest.raises(UsageError, match=r"doesn't know 66\.7%"):
        Continuation(path, seq_len=8, tokenizer=Characters()).load(kept)


@pytest.mark.parametrize(
    ("tokenizer", "symbol"), [(Characters(), str.isalpha), (ByteLevelBPE(300), str.isdigit)]
)
def test_a_needle_has_its_length_and_depth_in_any_tokenizer(tmp_path, tokenizer, symbol):
    prose = " ".join(x for x in samples.sentences(50))
    prose = "".join(x for x in prose if not x.isdigit())
    (tmp_path / "hay.txt").write_text(prose)
    kept = {tokenizer.file_name: tokenizer.learn([prose, "The key is."])}
    data = Needle(str(tmp_path / "hay.txt"), [200, 300], [0, 0.5, 1], 2, "The key is {}.")
    data = data.for_model(tokenizer, 64, False)
    items = data.load(kept).train.items
    assert [len(x.answers[0].tokens) - 1 for x in items] == [200] * 6 + [300] * 6
    for ([(given, key)], _), depth in zip(
        texts(data, kept), [0, 0, 0.5, 0.5, 1, 1] * 2, strict=True
    ):
        before, after = given.removesuffix(" The key is").split(f" The key is{key}.")
        assert len(before) / len(before + after) == pytest.approx(depth, abs=0.1)
        assert len(key) == 7 and symbol(key[1:])
    assert items[-1].about == "recall_at_length_300_depth_100"


def test_runs_with_other_tokenizers_are_ranked_by_accuracy_but_not_by_loss():
    def basis(metric, size):
        bindings = {"Trainer.data": "@Text()", "Text.tokenizer": "@ByteLevelBPE()"}
        bindings |= {"ByteLevelBPE.vocab_size": str(size), "Trainer.metrics": "{'accuracy': @f}"}
        bindings |= {"Trainer.eval_sets": "{'piqa': @MultipleChoice()}"}
        return Basis.of(metric, bindings, f"tokens of {size}", None, {"file": str(size)})

    assert basis("piqa/accuracy", 300).difference(basis("piqa/accuracy", 400)) is None
    for metric in ("piqa/loss", "loss_at_position_8"):
        assert basis(metric, 300).difference(basis(metric, 400)) == Difference.TOKENIZER
    names = "a/accuracy_norm", "a/recall_at_length_8_depth_50", "loss_at_position_8"
    assert list(map(is_higher_better, names)) == [True, True, False]


@pytest.mark.parametrize("change", [{"SEQ_LEN": "128"}, {"Text.tokenizer": "@Characters()"}])
def test_runs_that_leave_out_other_questions_are_not_ranked(change):
    def difference(too_long, change):
        bindings = {"Trainer.data": "@Text()", "Text.seq_len": "%SEQ_LEN", "SEQ_LEN": "64"}
        bindings |= {"Trainer.eval_sets": "{'piqa': @MultipleChoice()}"}
        bindings |= {"MultipleChoice.too_long": repr(too_long)}
        one, other = (Basis.of("piqa/accuracy", bindings | x, "", None, {}) for x in ({}, change))
        return one.difference(other)

    assert difference("leave_out", change) == Difference.SUBSET
    assert difference("cut", change) is None
    assert difference("leave_out", {"Text.path": "'other.txt'"}) is None
