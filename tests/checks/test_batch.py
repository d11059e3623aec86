"""`ginrail batch`, against the batches that a run was given and the model's own logits."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from jax.nn import log_softmax

from ginrail.checks.examples import ExampleView
from ginrail.config import load_config
from ginrail.data import Chat, HostShard
from ginrail.data.loading.batches import Position, training_batches
from ginrail.inference import load
from ginrail.training import Trainer
from support.commands import CASES, command

CONFIG = """
include '{micro}'
Trainer.data = @Mixture()
Mixture.sources = [@a/Text(), @b/Text()]
a/Text.path = 'words.txt'
b/Text.path = 'digits.txt'
Mixture.weights = {{1: [1, 1], 3: [1, 3]}}
Trainer.batch_size = {{1: 4, 3: 8}}
Trainer.microbatches = 2
Trainer.steps = 4
Trainer.keep_every = 2
Trainer.skip_steps = [2]
"""


def shown(*flags):
    return json.loads(command("batch", *flags, "--json").stdout)


@pytest.mark.slow
def test_a_step_s_examples_come_with_their_sources_and_losses(tmp_path, monkeypatch, devices):
    monkeypatch.chdir(tmp_path)
    devices(2)
    rng = np.random.default_rng(0)
    for name, letters in [("words", "abcdefg "), ("digits", "0123456789")]:
        Path(f"{name}.txt").write_text("".join(rng.choice(list(letters), 2000)))
    Path("my.gin").write_text(CONFIG.format(micro=CASES / "micro.gin"))
    load_config("my.gin")
    with Trainer(output_dir="run").open() as run:
        given = {step: run.advance(1) and run.batch for step in range(1, 5)}

    for step, checkpoint in [(1, 4), (4, 2)]:
        found = shown("run", f"--step={step}", f"--checkpoint={checkpoint}")
        (tokens,), target, *_ = given[step]
        texts = [bytes([a[0], *b]).decode() for a, b in zip(tokens, target, strict=True)]
        assert [x["parts"] for x in found["examples"]] == [{"text": text} for text in texts]
        sources = ["digits" if text.isdecimal() else "words" for text in texts]
        assert [x["source"] for x in found["examples"]] == sources and len(set(sources)) == 2
        log_probs = log_softmax(load("run", checkpoint).predict(tokens), -1)
        losses = -np.take_along_axis(log_probs, target[..., None], -1).mean((1, 2))
        np.testing.assert_allclose([x["loss"] for x in found["examples"]], losses, rtol=1e-4)
        assert (found["checkpoint"], found["skipped"]) == (checkpoint, False)

    printed = command("batch", "run", "--step=4", "--checkpoint=2").stdout
    assert f"row 7  loss {losses[7]:.4f}"[:-1] in printed and f"{texts[7]!r}" in printed
    assert "skip_steps leaves out" in command("batch", "run", "--step=2").stdout
    assert "ends at step 4" in command("batch", "run", "--step=5", status=2).stderr
    Path("words.txt").write_text("other words " * 200)
    assert "data has changed" in command("batch", "run", "--step=1", status=2).stderr


@pytest.mark.slow
def test_a_released_run_s_batch_has_the_loss_that_its_step_logged(tmp_path, monkeypatch):
    stored = CASES.with_name("stored") / "2/unfinished"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    found = shown("runs/decoder", "--step=4", "--checkpoint=3", "--data=words.zip")
    rows = map(json.loads, Path("runs/decoder/metrics.jsonl").read_text().splitlines())
    logged = next(row["loss"] for row in rows if row["step"] == 4)
    assert np.mean([x["loss"] for x in found["examples"]]) == pytest.approx(logged, abs=1e-4)


def test_what_is_no_run_or_no_step_is_refused():
    export = CASES.with_name("stored") / "2/export"
    assert "has no batches" in command("batch", export, "--step=1", status=2).stderr
    assert "Give --step" in command("batch", "run", status=2).stderr
    assert "not a positive" in command("batch", "run", "--step=0", status=2).stderr


def test_each_conversation_of_a_packed_row_is_shown_and_long_turns_are_cut(tmp_path):
    turns = [("Hi", "x" * 400), ("Who?", "Me")]
    lines = [json.dumps({"prompt": prompt, "completion": reply}) for prompt, reply in turns]
    (tmp_path / "train.jsonl").write_text("\n".join(lines))
    (tmp_path / "validation.jsonl").write_text(lines[1].replace("Who", "Why"))
    splits = (data := Chat(str(tmp_path), 512, pack=True)).load()
    batch, _ = next(training_batches(splits, HostShard(1), 0, Position()))
    parts = ExampleView(batch, data.spec, splits, is_whole=True, quoted=str).without_repeats(0)
    assert list(parts) == ["chat", "chat 2"]
    assert set(parts.values()) == {f"User:\n{a}\nAssistant:\n[[{b}\1]]" for a, b in turns}
    assert "x...x" in "".join(ExampleView(batch, data.spec, splits).parts(0).values())
