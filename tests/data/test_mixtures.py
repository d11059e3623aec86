"""A Mixture's sources: their names, their figures, and preparing them all at once."""

import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from ginrail import UsageError
from ginrail.base.direction import subset_in
from ginrail.data import (
    Arrays,
    Characters,
    HostShard,
    LabelledText,
    Mixture,
    PretrainedTokenizer,
    Text,
)
from ginrail.data.datasets.source_names import names_of
from ginrail.data.loading.batches import evaluation_batches
from ginrail.data.preparation import prepared
from ginrail.inference import load
from ginrail.runs.basis import function_of
from ginrail.training.held_out import HeldOut
from support import forms, samples, tiny_tokenizers
from support.commands import MICRO, command

PROSE, CODE = (Text(x, 8, tokenizer=Characters(), pack=True) for x in ("prose.jsonl", "code.txt"))
MIXED = Mixture([PROSE, CODE], [3, 1])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GINRAIL_CACHE", str(tmp_path / "cache"))
    Path("prose.jsonl").write_text(forms.json_lines(["text"], zip(samples.sentences(80))))
    Path("code.txt").write_text("".join(f"x[{n}] = {{{n * n}}};\n" for n in range(90)))


def contents(data):
    splits, shard = data.load(), HostShard(4)
    batches = [*itertools.islice(splits.train.shuffled(shard, 0, 0, 0), 9)]
    batches += splits.eval.in_order(shard, None)
    arrays = [x.tolist() for x in jax.tree.leaves(batches)]
    return splits.fingerprint, splits.kept, [x.name for x in splits.parts], arrays


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("/x/prose.txt gs://b/code/*.jsonl.gz tfds:c4/en:train[:5%]", "prose code c4_en"),
        ("/x/web/train.jsonl /x/maths/train-*.parquet /x/books-[0-9].txt", "web maths books"),
        ("/x/a/data/** /x/b/data /x/wiki.en /x/wiki.de", "a b wiki.en wiki.de"),
        ("a.txt a.txt a_2.txt", "a_1 a_2_2 a_2_3"),
    ],
)
def test_sources_are_named_after_what_tells_their_paths_apart(paths, expected):
    assert names_of(list(map(Text, paths.split())), None) == expected.split()


@pytest.mark.parametrize("names", [["a"], ["a", "a"], ["a", "../b"], ["a", ""]])
def test_given_names_must_be_plain_and_one_for_each(names):
    with pytest.raises(UsageError, match="a name of its own"):
        names_of([Text(), Text()], names)


def test_one_folder_has_all_sources_and_one_vocabulary():
    said = prepared.prepare(MIXED, "out")
    assert not Path("cache").exists()
    expected, turned = contents(MIXED), Mixture([CODE, PROSE], path="out")
    assert said["fingerprint"] == expected[0] and b"{" in expected[1]["characters.json"]
    turned_raw = replace(turned, path=None).load(expected[1]).fingerprint
    for name in ("prose.jsonl", "code.txt"):
        Path(name).unlink()
    shutil.rmtree("cache")
    assert contents(replace(MIXED, path="out")) == expected
    assert turned.load().fingerprint == turned_raw
    assert replace(CODE, path="out/code").load().kept == expected[1]
    for data, message in [
        (replace(turned, names=["code", "web"]), "no source 'web', but prose, code"),
        (replace(turned, path="."), "didn't make"),
        (replace(CODE, path="out"), "was prepared for Mixture"),
    ]:
        with pytest.raises(UsageError, match=message):
            data.load()


def test_prepared_sources_share_their_classes():
    for seed, labels in enumerate(["abc", "bc"]):
        rows = zip(samples.sentences(40, seed), itertools.cycle(labels))
        Path(f"{labels}.jsonl").write_text(forms.json_lines(["text", "label"], rows))
    data = Mixture([LabelledText(f"{x}.jsonl", tokenizer=Characters()) for x in ("abc", "bc")])
    prepared.prepare(data, "out")
    assert contents(replace(data, path="out")) == contents(data)


@pytest.mark.parametrize(("limit", "is_spread"), [(None, True), (9, True), (9, False)])
def test_the_sources_share_out_the_examples_of_the_whole(limit, is_spread):
    def rows(batches):
        return sorted(tuple(row) for x in batches for row in x.target[x.mask.any(1)])

    splits, shard = MIXED.load(), HostShard(4)
    whole = HeldOut("", splits.eval, splits, limit, is_spread)
    each = {name: rows(x.batches(shard)) for name, x in whole.by_source.items()}
    assert sorted(itertools.chain(*each.values())) == rows(whole.batches(shard))
    for part in splits.parts:
        own = rows(evaluation_batches(part.eval, splits.input_name, shard, None))
        assert set(each[f"source/{part.name}/"]) <= set(own)


def test_the_summary_names_each_source_and_gives_its_share_only_if_that_is_fixed():
    splits = MIXED.load()
    assert "prose: 75% from" in splits.description and splits.details["code: train"] == "code.txt"
    assert "%" not in replace(MIXED, weights={1: [1, 0], 9: [1, 3]}).load().description


def test_a_source_s_figure_is_of_the_same_function_and_subset():
    row = {"loss": 1, "source/a/loss": 1, "subset": 8, "w/loss": 1, "w/source/a/loss": 1}
    assert (subset_in(row, "source/a/loss"), subset_in(row, "w/source/a/loss")) == (8, None)
    assert function_of("test/source/a/loss", {}) == "cross_entropy()"


def test_shorter_texts_to_classify_are_padded_with_their_tokenizer_s_own_token():
    theirs, sources, texts = tiny_tokenizers.published(Path("model")), [], set()
    for name, words in [("short", 1), ("long", 9)]:
        rows = [(f"{'word ' * words}{n}", n % 2) for n in range(20)]
        Path(f"{name}.csv").write_text(forms.table(["text", "label"], rows))
        sources.append(LabelledText(f"{name}.csv", tokenizer=PretrainedTokenizer("model")))
        texts |= {text for text, _ in rows}
    splits, shard = Mixture(sources).load(), HostShard(4)
    batches = next(splits.train.shuffled(shard, 0, 0, 0)), next(splits.eval.in_order(shard, None))
    # Decoding leaves out the padding, and spells token 0 as '!'.
    assert {theirs.decode(row) for x, _ in batches for row in x["input"].tolist()} <= texts


def test_fractions_stay_where_the_first_source_has_whole_numbers():
    sources = [Arrays((np.full((2, 1), x), np.zeros(2, int))) for x in (1, 0.5)]
    features, _ = next(Mixture(sources).load().train.shuffled(HostShard(2), 0, 0, 0))
    assert sorted(features["input"][:, 0]) == [0.5, 1]


@pytest.mark.slow
def test_a_run_on_a_prepared_mixture_gives_each_source_s_loss():
    Path("mixed.gin").write_text(
        "Trainer.data = @Mixture()\nMixture.sources = [@a/Text(), @b/Text()]\n"
        "a/Text.path = 'prose.jsonl'\nb/Text.path = 'code.txt'\nTrainer.eval_examples = None\n"
        "Trainer.best_metric = 'source/code/loss'\n"
    )
    flags = MICRO[0], "--config=mixed.gin"
    command("prepare", *flags, "--output=out")
    command("train", *flags, "--data=out", "--output_dir=run")
    rows = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    row = [x for x in rows if x["split"] == "eval"][-1]
    assert json.loads(command("eval", "run", "--json").stdout)["loss"] == pytest.approx(row["loss"])

    trained = load("run").predict
    totals = []
    for name, path in [("prose", "prose.jsonl"), ("code", "code.txt")]:
        totals.append(np.zeros(2))
        for batch in evaluation_batches(Text(path, 8).load().eval, "input", HostShard(4), None):
            log_probs = jax.nn.log_softmax(trained(batch.inputs[0]))
            losses = -np.take_along_axis(log_probs, batch.target[..., None], -1)[..., 0]
            totals[-1] += (losses * batch.mask).sum(), batch.mask.sum()
        assert row[f"source/{name}/loss"] == pytest.approx(np.divide(*totals[-1]), 1e-5)
    assert row["loss"] == pytest.approx(np.divide(*sum(totals)), 1e-5)
