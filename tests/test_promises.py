"""What a release offered or stored keeps working. Add to its files, and change none."""

import hashlib
import importlib.metadata
import itertools
import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from drills.processes import Process, losses, rows
from ginrail.config import load_config
from ginrail.config.runs import trainer_in
from ginrail.data import HostShard
from ginrail.data.lazy_tensorflow import tensorflow_datasets
from ginrail.data.loading.batches import Position, training_batches
from ginrail.decoding import Sampler
from ginrail.errors import UsageError
from ginrail.inference import load
from ginrail.reports.writing import write_report
from ginrail.training import Trainer
from ginrail.training.settings import settings_of
from support import forms, interface
from support.commands import command

STORED = Path(__file__).with_name("stored")
RELEASES = sorted(path.name for path in STORED.iterdir())
# A run knows the weights that it started from by their full path, which a test's copy changes.
MOVED = {
    ("2", "branch"): {"Trainer.branch_from"},
    ("2", "lora"): {"Trainer.init_from", "PretrainedTokenizer.path"},
    ("2", "pretrained"): {"Trainer.init_from", "PretrainedTokenizer.path"},
}


def test_all_that_was_released_is_still_offered():
    offered = interface.offered()
    # The one corrected default: False made the lowest accuracy the best. Passing it still works.
    released = [
        line.replace("_is_better=False", "_is_better=None")
        for line in interface.lines_of(*interface.RELEASED)
    ]
    lost = [x for x in released if not interface.is_kept(x, offered)]
    assert not lost, "A program may depend on these. New arguments go last, with a default."


def test_all_that_is_new_is_pinned():
    assert interface.additions() == interface.lines_of(interface.ADDED), (
        "These will be permanent. If that is meant, pin them."
    )


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("f(a, b=1)", "f(a, b=1, c=(2, 3))", True),
        ("f()", "f(a=1)", True),
        ("gin F: a", "gin F: a b", True),
        ("f(a, b=1)", "f(a, b=10)", False),
        ("f(a)", "f(a, b)", False),
        ("f(a, b=1)", "f(a, c=2, b=1)", False),
        ("gin F: a", "gin F: ab", False),
    ],
)
def test_only_an_optional_last_argument_keeps_a_signature(old, new, is_kept):
    assert interface.is_kept(old, [new]) == is_kept


@pytest.mark.parametrize(
    ("default", "is_kept"),
    [("C(x=1, y=False)", True), ("C(x=1, y=True)", False), ("C(x=2, y=False)", False)],
)
def test_a_default_object_may_gain_only_its_class_s_own_defaults(default, is_kept):
    offered = ["m.C(x=1, y=False)", f"m.f(a=({default},))"]
    assert interface.is_kept("m.f(a=(C(x=1),))", offered) == is_kept


def test_the_version_is_shown():
    shown = Process("--version").ends(0).stdout
    assert shown == f"ginrail {importlib.metadata.version('ginrail')}\n"


@pytest.fixture(params=RELEASES)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_a_stored_run_opens_and_resumes(expected):
    run = Path("sweep/trials/000")
    logged = rows(run, "eval")[-1]["loss"]
    assert trainer_in(run, data="text.txt").evaluate()["loss"] == pytest.approx(logged, abs=1e-4)
    trainer_in(run, ["Trainer.steps=6"], "text.txt").train()
    np.testing.assert_allclose(losses(run), expected["losses"], atol=1e-3)


def forward_pass(export, tokens):
    forward = jax.export.deserialize(bytearray(Path(export, "forward.jax").read_bytes()))
    return forward.call(safetensors.numpy.load_file(Path(export, "weights.safetensors")), tokens)


def test_a_stored_export_gives_its_logits(expected):
    model = load("export")
    tokens = np.array([model.vocabulary.encode(expected["text"])], np.int32)
    for logits in (model.predict(tokens), forward_pass("export", tokens)):
        np.testing.assert_allclose(logits[0, -1], expected["logits"], atol=1e-4)


def test_an_export_of_a_newer_jax_runs_once_exported_again(tmp_path):
    stored = STORED / "2/unfinished/exports/ginrail"  # By JAX 0.12.1, which 0.10.2 can't read.
    command("export", stored, f"--output={tmp_path}")
    tokens = np.arange(48, dtype=np.int32)[None]
    expected = load(stored).predict(tokens)
    np.testing.assert_allclose(forward_pass(tmp_path, tokens), expected, atol=1e-4)


@pytest.mark.slow
def test_a_stored_sweep_is_reported_and_extended(expected):
    assert write_report(["sweep"], "report.html") == 1
    flags = "--config=small.gin", "--sweep=sweep.yaml", "--output_dir=sweep", "--data=text.txt"
    result = json.loads(Process("sweep", *flags, "--json").ends(0).stdout)
    assert result["complete"] == 2
    assert len(json.loads(Path("sweep/trials/000/run.json").read_text())["starts"]) == 1


def pinned(release, name):
    return json.loads((STORED / release / name).read_text())


@pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param(release, name, marks=[] if name in ("images", "own") else pytest.mark.slow)
        for release in RELEASES
        for name in pinned(release, "unfinished/expected.json")
    ],
)
def test_an_unfinished_run_opens_and_resumes_with_its_old_command(
    tmp_path, monkeypatch, devices, release, name
):
    old, run = pinned(release, "unfinished/expected.json")[name], Path("runs", name)
    monkeypatch.chdir(shutil.copytree(STORED / release / "unfinished", tmp_path / "copy"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    devices(old["devices"])
    model = load(run)
    use = {
        "translator": lambda: model.translate(["one two"], 2),
        "text classifier": lambda: model.classify(["one", "one two six ten ten"]),
        "image classifier": lambda: model.classify(list(np.load("images.npz")["x"][:4])),
        "language model": lambda: model.generate("one", 5, Sampler(0)),
    }
    assert (model.kind, use[model.kind]()) == (old["kind"], old["output"])
    load_config(f"{name}.gin")
    moved = MOVED.get((release, name), set())
    if moved:
        with pytest.raises(UsageError) as refusal:
            Trainer(output_dir=run).train()
        listed = str(refusal.value).splitlines()[1:-1]
        assert {line.split(":")[0].strip() for line in listed} == moved
    Trainer(output_dir=run).train(accept_changes=bool(moved))
    assert json.loads((run / "run.json").read_text())["starts"][-1]["step"] == 3
    np.testing.assert_allclose(losses(run), old["losses"], atol=1e-4)
    np.testing.assert_allclose(losses(run, "eval"), old["eval_losses"], atol=1e-4)
    assert name != "own" or (run / "steps.txt").read_text().endswith("6 train\n6 eval\n")
    for split, figures in zip(("train", "eval"), old.get("last_rows", []), strict=False):
        last = rows(run, split)[-1]
        assert {key: last[key] for key in figures} == pytest.approx(figures, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("export", ["exports/ginrail", "hf:exports/hf"])
def test_a_stored_export_of_a_chat_model_continues_as_its_run_did(monkeypatch, export):
    monkeypatch.chdir(STORED / "2/unfinished")
    old = pinned("2", "unfinished/expected.json")["lora"]
    assert load(export).generate("one", 5, Sampler(0)) == old["output"]


@pytest.mark.parametrize(
    "group", ["files", pytest.param("tensorflow", marks=pytest.mark.xdist_group("tfds"))]
)
def test_each_form_of_file_keeps_its_fingerprint_and_its_batches(tmp_path, group):
    def digests(data):
        splits, digest = data.load(), hashlib.sha256()
        for batch, _ in itertools.islice(training_batches(splits, HostShard(2), 0, Position()), 3):
            digest.update(b"".join(x.tobytes() for x in (*batch.inputs, batch.target, batch.mask)))
        return [splits.fingerprint, digest.hexdigest()[:16]]

    is_plain = group == "files"
    found = (
        forms.written(tmp_path)
        if is_plain
        else forms.of_tensorflow(tmp_path, tensorflow_datasets())
    )
    old = pinned("1", "fingerprints.json")[group]
    assert {name: digests(data) for name, data in found.items()} == old


@pytest.mark.parametrize(
    ("release", "name"), [(x, name) for x in RELEASES for name in pinned(x, "settings.json")]
)
def test_a_shipped_config_keeps_its_settings(monkeypatch, release, name):
    monkeypatch.chdir("/")  # Relative paths become absolute.
    load_config(name)
    assert settings_of(Trainer()).values == pinned(release, "settings.json")[name]
