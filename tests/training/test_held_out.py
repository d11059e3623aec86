"""What a run is scored on, during training and after it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from ginrail import UsageError
from ginrail.data import Arrays, Bytes, Characters, Chat, LabelledText, Mixture, Text
from ginrail.data.loading.sources import Side
from ginrail.layers import Embedding
from ginrail.runs.folder import TRAINED_ON, RunFolder
from ginrail.runs.metrics_log import rows_in
from ginrail.runs.record import Record
from ginrail.training import scoring
from ginrail.training.held_out import sets_of
from ginrail.training.trained_on import TrainedOn, require_apart
from support import samples
from support.commands import CASES, MICRO, command
from support.toys import points, toy_trainer

FLIPS = f"--config={CASES / 'coin_flips/c.gin'}"
HEADER, *ROWS = (CASES / "coin_flips/reviews.csv").read_text().splitlines(True)


def scored(*arguments):
    return json.loads(command("eval", *arguments, "--json").stdout)


def table(file, rows):
    file.write_text(HEADER + "".join(rows))
    return str(file)


@pytest.mark.slow
def test_eval_never_scores_what_was_trained_on_unless_told_to(tmp_path):
    data, run = table(tmp_path / "a.csv", ROWS), tmp_path / "run"
    command("train", FLIPS, f"--data={data}", f"--output_dir={run}", "--json")
    own = scored(run)
    held_out = own["scored"]["examples"]["eval"]
    assert own["accuracy"] < 0.7 and own["scored"]["part"] == "the run's own held-out examples"
    table(tmp_path / "a.csv", [*ROWS, "a new row,1\n"])
    assert "data has changed" in command("eval", run, status=2).stderr
    grown, whole = (scored(run, f"--data={data}", *x) for x in ([], ["--include_trained"]))
    assert grown["accuracy"] < 0.7 and grown["scored"]["examples"] == {"eval": held_out + 1}
    assert grown["scored"]["left_out"] == len(ROWS) - held_out
    assert whole["accuracy"] > 0.85 and whole["scored"]["trained_on"] == "included"
    (run / TRAINED_ON).unlink()
    assert "--include_trained" in command("eval", run, f"--data={data}", status=2).stderr
    # Without its list, the run's own data tells what it was trained on.
    other = shutil.move(data, tmp_path / "b.csv")
    table(tmp_path / "a.csv", ROWS)
    assert scored(run, f"--data={other}")["scored"]["left_out"] == len(ROWS) - held_out


@pytest.mark.slow
def test_other_data_with_only_train_and_test_is_scored_on_its_test_split(tmp_path):
    (folder := tmp_path / "other").mkdir()
    table(folder / "train.csv", ROWS[100:150])
    table(folder / "test.csv", ROWS[150:])
    flags = f"--data={table(tmp_path / 'a.csv', ROWS[:100])}", "--gin.Trainer.steps=1", "--json"
    command("train", FLIPS, *flags, f"--output_dir={tmp_path / 'run'}")
    both, alone = (scored(tmp_path / "run", f"--data={x}") for x in (folder, folder / "test.csv"))
    assert both["loss"] == both["test/loss"] == pytest.approx(alone["loss"])
    assert both["scored"]["examples"] == {"test": len(ROWS) - 150}


@pytest.mark.slow
def test_the_test_split_is_reported_at_the_end_and_chooses_nothing(tmp_path):
    (folder := tmp_path / "data").mkdir()
    table(folder / "train.csv", ROWS[:150])
    table(folder / "test.csv", ROWS[150:])
    run, every = tmp_path / "run", "--gin.Trainer.eval_every=25"
    flags = "train", FLIPS, f"--data={folder}", f"--output_dir={run}", every, "--json"
    said = command(*flags, "--gin.Trainer.best_metric='test/loss'", status=2).stderr
    assert "LabelledText.eval_split = 'test'" in said
    result = json.loads(command(*flags).stdout)
    *earlier, last = rows_in((run / "metrics.jsonl").read_bytes())
    assert last["split"] == "test" and last["test/loss"] == result["test/loss"]
    assert "test/" not in repr([earlier, RunFolder(run).latest_record()]).replace(str(folder), "")
    assert json.loads(command(*flags).stdout) == pytest.approx(result)
    alone = scored(run, f"--data={folder / 'test.csv'}")
    assert scored(run)["test/loss"] == pytest.approx(alone["loss"]) == result["test/loss"]


def test_a_limit_on_sorted_data_scores_every_class(tmp_path):
    x, y = points(300, seed=1)
    data = Arrays(points(100), (x[np.argsort(y)], np.sort(y)))
    metrics = {"mean_class": lambda _, target, mask: ((target * mask).sum(), mask.sum())}
    options = {"data": data, "metrics": metrics, "eval_examples": 30, "steps": 1}
    spread = toy_trainer(tmp_path / "a", best_metric="loss", **options).train()
    assert spread["subset"] == 30 and spread["mean_class"] == pytest.approx(y.mean(), abs=0.05)
    assert toy_trainer(tmp_path / "b", eval_version=1, **options).train()["mean_class"] == 0


def test_eval_sets_leave_out_what_the_run_trains_on(tmp_path):
    def labelled(name, rows):
        return LabelledText(table(tmp_path / f"{name}.csv", rows), tokenizer=Characters())

    data = labelled("own", ROWS[:100])
    splits = data.load()

    def counts(**sets):
        options = toy_trainer(tmp_path / "run", data=data, eval_sets=sets)
        found = sets_of(options, splits, TrainedOn.of(splits))
        return {x.prefix: x.source.count(training=False) for x in found}

    held_out = splits.eval.count(training=False)
    assert counts(more=labelled("more", ROWS[:130])) == {"": held_out, "more/": held_out + 30}
    seen = labelled("seen", np.array(ROWS[:100])[np.asarray(splits.inventory.sides) == 0])
    with pytest.raises(UsageError, match="'seen', which isn't held out"):
        counts(seen=seen)
    assert counts(train_seen=seen)["train_seen/"] == 100 - held_out


def test_what_was_trained_on_before_the_data_changed_is_never_held_out(tmp_path):
    (folder := tmp_path / "data").mkdir()
    data, trained = LabelledText(str(folder), tokenizer=Characters()), None
    for cut in (150, 120):
        table(folder / "train.csv", ROWS[:cut])
        table(folder / "dev.csv", ROWS[cut:])
        trained = TrainedOn.of(splits := data.load(), trained)
    (found,) = sets_of(toy_trainer(tmp_path / "run", data=data), splits, trained)
    assert found.source.count(training=False) == len(ROWS) - 150


@pytest.mark.parametrize("changes", [{"seq_len": 200}, {"pack": True}])
def test_a_chat_run_keeps_its_held_out_conversations_at_any_length_or_packing(tmp_path, changes):
    rows = ({"prompt": f"Number {n}?", "completion": "ab"[n % 2]} for n in range(100))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    own, data = (Chat(str(tmp_path / "a.jsonl"), **{"seq_len": 128} | x) for x in ({}, changes))
    before, now = own.load(), data.load()
    options = toy_trainer(tmp_path / "run", data=data)
    record = Record(fingerprint=before.fingerprint)
    (found,) = scoring.own_scope(options, now, record, TrainedOn.of(before)).sets
    assert found.source is now.eval
    assert np.array_equal(now.inventory.sides, before.inventory.sides)


def test_files_are_refused_where_nothing_tells_what_was_trained_on(tmp_path):
    options = toy_trainer(tmp_path / "run")
    own = replace(options.data.load(), inventory=None)

    def scope(splits):
        record = Record(fingerprint=own.fingerprint)
        return scoring.other_scope(options, splits, record, None, lambda: own, False)

    with pytest.raises(UsageError, match="--include_trained"):
        scope(LabelledText(table(tmp_path / "a.csv", ROWS), tokenizer=Characters()).load())
    assert scope(replace(own, fingerprint="2:other")).report["trained_on"] == "not checked"


def test_running_text_that_was_trained_on_is_refused_wherever_it_stands(tmp_path):
    def text(name, lines):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\n".join(lines))
        return Text(str(tmp_path / name), 16)

    book, other = samples.sentences(2000), samples.sentences(2000, 1)
    trained = TrainedOn.of(text("book.txt", book).load())
    assert trained.unseen(text("other.txt", other).load(), None)[0]
    with pytest.raises(UsageError, match=r"trained on about [45]\d% of this text"):
        trained.unseen(text("both.txt", [*other[:500], *book[700:1200]]).load(), None)
    text("named/train.txt", book)
    text("named/valid.txt", other[:200])
    require_apart(Text(str(tmp_path / "named"), 16).load())
    text("named/valid.txt", book[-200:])
    mixed = Mixture([text("half.txt", book[:1000]), text("book.txt", book)])
    for data in (Text(str(tmp_path / "named"), 16), mixed):
        with pytest.raises(UsageError, match="also stands in the training text"):
            require_apart(data.load())


def test_a_held_out_text_may_not_overlap_the_training_text_in_part(tmp_path):
    book = samples.sentences(2000)
    (tmp_path / "train.txt").write_text("\n".join(book[:1500]))
    (tmp_path / "valid.txt").write_text("\n".join(book[1400:]))
    with pytest.raises(UsageError, match=r"About 1\d% of the held-out text also stands"):
        require_apart(Text(str(tmp_path), 16).load())


def test_records_that_differ_may_share_much_of_their_text(tmp_path):
    lines = samples.sentences(2000)
    for name, first in [("train", 0), ("valid", 1000)]:
        texts = (lines[n : n + 10] + lines[first + n :][:20] for n in range(0, 500, 20))
        records = (json.dumps({"text": " ".join(x)}) for x in texts)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(records))
    splits = Text(str(tmp_path), 16).load()
    with pytest.raises(UsageError, match=r"trained on about [1-4]\d% of this text"):
        TrainedOn.of(splits).unseen(splits, Side.VALIDATION)
    require_apart(splits)


@pytest.mark.slow
def test_runs_that_train_on_different_parts_of_a_named_set_are_not_ranked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = [json.dumps({"text": f"{n} {x}"}) for n, x in enumerate(samples.sentences(200))]
    for name, own in {"a": texts[:100], "b": texts[100:], "wiki": texts[90:110]}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(own))
    sets = "Trainer.eval_sets = {'wiki': @wiki/Text()}\nwiki/Text.path = 'wiki.jsonl'"
    (tmp_path / "sets.gin").write_text(f"{sets}\nTrainer.steps = 1\nText.path = 'a.jsonl'")
    configs = MICRO[0], "--config=sets.gin"
    (tmp_path / "s.yaml").write_text("Text.path: [a.jsonl, b.jsonl]\nmetric: wiki/loss")
    assert "different subsets" in command("sweep", *configs, "--sweep=s.yaml", status=2).stderr

    for name in "ab":
        command("train", *configs, f"--data={name}.jsonl", f"--output_dir={name}", "--json")
    report = command("report", "a", "b", "--output=r.md", "--metrics=wiki/loss", "--json")
    assert "different subsets" in json.loads(report.stdout)["unranked"]["wiki/loss"]

    def omission(tokenizer):
        own, wiki = (Text(f"{x}.jsonl", 8, tokenizer=tokenizer).load() for x in ("a", "wiki"))
        return TrainedOn.of(own).overlap(wiki)

    assert omission(Bytes()) == omission(Characters())


def test_a_branch_can_t_hold_out_text_that_its_parent_trained_on(tmp_path):
    def trainer(name, lines, **options):
        (tmp_path / f"{name}.txt").write_text("\n".join(lines))
        data = Text(str(tmp_path / f"{name}.txt"), 8)
        return toy_trainer(tmp_path / name, model=Embedding(256, 256), data=data, **options)

    book, branch = samples.sentences(2000), {"branch_from": str(tmp_path / "book")}
    trainer("book", book, steps=1, eval_examples=8).train()
    assert trainer("longer", [*book, *samples.sentences(100, 1)], **branch).preflight().held_out
    with pytest.raises(UsageError, match=r"trained on about \d+% of this text"):
        trainer("chapter", book[500:1000], **branch).preflight()


def test_other_text_is_evaluated_with_the_run_s_tokenizer(tmp_path):
    (other := tmp_path / "other.txt").write_text((CASES / "prose.txt").read_text()[::-1][:300])
    data = Text(str(CASES / "prose.txt"), 8, tokenizer=Characters())
    trainer = toy_trainer(tmp_path / "run", model=Embedding(256, 256), data=data, steps=1)
    trainer.train()
    expected = trainer.evaluate(replace(data, path=str(other)))
    assert trainer.evaluate(Text(str(other), 8)) == expected


class WithTest(Arrays):
    def load(self, kept=None):
        splits = super().load(kept)
        return replace(splits, test=splits.eval)


def test_a_run_that_was_killed_in_its_test_logs_that_once_when_it_is_run_again(tmp_path):
    data = WithTest(points(100), points(37, seed=1))
    toy_trainer(tmp_path, data=data, steps=1).train()
    whole = (log := tmp_path / "metrics.jsonl").read_text()
    *earlier, last = whole.splitlines(True)
    assert json.loads(last)["split"] == "test"
    log.write_text("".join(earlier))
    for _ in range(2):
        toy_trainer(tmp_path, data=data, steps=1).train()
        assert log.read_text() == whole


def test_accepting_a_change_doesn_t_accept_data_that_is_all_trained_on(tmp_path):
    toy_trainer(tmp_path, steps=1).train()
    with pytest.raises(UsageError, match="is also trained on"):
        toy_trainer(tmp_path, data=Arrays(points(100), points(100))).train(accept_changes=True)
