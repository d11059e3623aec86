"""What a release stored keeps working."""

import ast
import dataclasses
import importlib.metadata
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from drills.processes import Process, losses, rows
from ginrail.base.errors import UsageError
from ginrail.config import load_config
from ginrail.config.runs import trainer_in
from ginrail.data.lazy_tensorflow import tensorflow_datasets
from ginrail.decoding import Sampler
from ginrail.inference import load
from ginrail.runs.folder import RunFolder
from ginrail.runs.migrations import old_defaults
from ginrail.runs.record import differ
from ginrail.runs.status import RunStatus
from ginrail.training import Trainer
from ginrail.training.defaults import library_defaults, text_of
from support import forms, storing
from support.checks import slow
from support.commands import command

STORED = Path(__file__).with_name("stored")
RELEASES = sorted(path.name for path in STORED.iterdir())
# From format 3 on, tests/support/storing.py describes what is there.
EARLY, LATER = RELEASES[:2], RELEASES[2:]
# A run knows the weights that it started from by their full path, which a test's copy changes.
MOVED = {
    ("2", "branch"): {"Trainer.branch_from"},
    ("2", "lora"): {"Trainer.init_from", "PretrainedTokenizer.path"},
    ("2", "pretrained"): {"Trainer.init_from", "PretrainedTokenizer.path"},
}


def test_the_version_is_shown():
    shown = Process("--version").ends(0).stdout
    assert shown == f"ginrail {importlib.metadata.version('ginrail')}\n"


@pytest.fixture
def expected(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / release, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_run_opens_and_resumes(expected):
    run = Path("sweep/trials/000")
    logged = rows(run, "eval")[-1]["loss"]
    assert trainer_in(run, data="text.txt").evaluate()["loss"] == pytest.approx(logged, abs=1e-4)
    trainer_in(run, ["Trainer.steps=6"], "text.txt").train()
    np.testing.assert_allclose(losses(run), expected["losses"], atol=1e-3)


def forward_pass(export, tokens):
    forward = jax.export.deserialize(bytearray(Path(export, "forward.jax").read_bytes()))
    return forward.call(safetensors.numpy.load_file(Path(export, "weights.safetensors")), tokens)


@pytest.mark.parametrize("release", [*EARLY, *map(slow, LATER)])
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
@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_sweep_is_reported_and_extended(expected, release):
    assert "Wrote 1 run(s)" in command("report", "sweep").stdout
    flags = "--config=small.gin", "--sweep=sweep.yaml", "--output_dir=sweep", "--data=text.txt"
    arguments = "sweep", *flags
    if release in EARLY:  # Their defaults have changed since.
        refusal = Process(*arguments).ends(2).stderr
        arguments = shlex.split(refusal.rpartition("as it began: ginrail ")[2])
    result = json.loads(Process(*arguments, "--json").ends(0).stdout)
    assert result["complete"] == 2
    assert len(json.loads(Path("sweep/trials/000/run.json").read_text())["starts"]) == 1


def pinned(release, name):
    return json.loads((STORED / release / name).read_text())


@pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param(release, name, marks=[] if name in ("images", "own") else pytest.mark.slow)
        for release in EARLY
        for name in pinned(release, "unfinished/expected.json")
    ],
)
def test_an_early_unfinished_run_opens_and_resumes_from_its_own_config(
    tmp_path, monkeypatch, devices, release, name
):
    old, run = pinned(release, "unfinished/expected.json")[name], Path("runs", name)
    monkeypatch.chdir(shutil.copytree(STORED / release / "unfinished", tmp_path / "copy"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    devices(old["devices"])
    config = run / "config.gin"
    config.write_text(re.sub(r"/data(/unfinished)?\b", str(Path.cwd()), config.read_text()))
    model = load(run, trust_code=name in ("own", "callbacks"))
    use = {
        "translator": lambda: model.translate(["one two"], 2),
        "text classifier": lambda: model.classify(["one", "one two six ten ten"]),
        "image classifier": lambda: model.classify(list(np.load("images.npz")["x"][:4])),
        "language model": lambda: model.generate("one", 5, Sampler(0)),
    }
    assert (model.kind, use[model.kind]()) == (old["kind"], old["output"])
    load_config(config)
    moved = MOVED.get((release, name), set())
    if moved:
        with pytest.raises(UsageError) as refusal:
            Trainer(output_dir=run).train()
        listed = [line for line in str(refusal.value).splitlines() if line.startswith(" ")]
        assert {line.split(":")[0].strip() for line in listed} == moved
    Trainer(output_dir=run).train(accept_changes=bool(moved))
    assert json.loads((run / "run.json").read_text())["starts"][-1]["step"] == 3
    np.testing.assert_allclose(losses(run), old["losses"], atol=1e-4)
    np.testing.assert_allclose(losses(run, "eval"), old["eval_losses"], atol=1e-4)
    assert name != "own" or (run / "steps.txt").read_text().endswith("6 train\n6 eval\n")
    for split, figures in zip(("train", "eval"), old.get("last_rows", []), strict=False):
        last = rows(run, split)[-1]
        assert {key: last[key] for key in figures} == pytest.approx(figures, abs=1e-4)


@pytest.fixture
def unfinished(release, tmp_path, monkeypatch):
    """In a copy of that folder. It gives what the release expects of it."""
    monkeypatch.chdir(shutil.copytree(STORED / release / "unfinished", tmp_path / "copy"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return pinned(release, "unfinished/expected.json")


@pytest.mark.slow
@pytest.mark.xdist_group("stored")  # One worker compiles what they share only once.
@pytest.mark.parametrize(
    ("release", "name"),
    [(x, name) for x in LATER for name in pinned(x, "unfinished/expected.json")["runs"]],
)
def test_an_unfinished_run_resumes_with_no_base_teacher_or_parent(unfinished, devices, name):
    old, run = unfinished["runs"][name], Path("runs", name)
    devices(old["devices"])
    assert RunStatus(RunFolder(run)).state == "stopped"
    model = load(run, trust_code=name == "rewards")
    assert model.kind == old["kind"]
    np.testing.assert_allclose(storing.logits_of(model), old["logits"], atol=1e-4)
    # Only the data is looked for in the copy. All other paths lead nowhere.
    config = run / "config.gin"
    config.write_text(
        config.read_text().replace(f"{unfinished['folder']}/data", f"{Path.cwd()}/data")
    )
    command("train", f"--config={config}", f"--output_dir={run}", "--json")
    assert json.loads((run / "run.json").read_text())["starts"][-1]["step"] == 3
    np.testing.assert_allclose(losses(run), old["losses"], atol=1e-4)
    np.testing.assert_allclose(losses(run, "eval"), old["eval_losses"], atol=1e-4)
    for last, figures in zip(storing.last_rows(run), old["last_rows"], strict=True):
        assert {key: last[key] for key in figures} == pytest.approx(figures, abs=1e-4)


@pytest.mark.slow
@pytest.mark.xdist_group("stored")
@pytest.mark.parametrize("release", LATER)
def test_stored_exports_of_a_tuned_model_give_their_logits(unfinished):
    for export, logits in unfinished["exports"].items():
        np.testing.assert_allclose(storing.logits_of(load(export)), logits, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("release", LATER)
def test_a_stopped_population_ends_as_an_unbroken_one(unfinished):
    Process(*storing.POPULATION, "--output_dir=population").ends(0)
    for trial, old in zip(storing.trials_of("population"), unfinished["population"], strict=True):
        assert trial == old | {"value": pytest.approx(old["value"], abs=1e-4)}


@pytest.mark.slow
@pytest.mark.parametrize("release", LATER)
def test_each_form_of_file_is_split_and_ordered_as_that_release_did(tmp_path, release):
    old, found = pinned(release, "fingerprints.json")["files"], forms.written(tmp_path)
    assert {name: storing.digests_of(found[name]) for name in old} == old


def test_an_old_command_that_now_means_something_else_gives_the_one_that_resumes(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(STORED / "1/unfinished", tmp_path / "copy"))
    refusal = command("train", "--config=images.gin", "--output_dir=runs/images", status=2).stderr
    assert "MultifactorSchedule.steps_per_cycle: 2000 -> None" in refusal
    resume = *shlex.split(refusal.rpartition("as it began: ")[2]), "--data=images.npz"
    # Its batch norm sees one microbatch at a time.
    assert "divided anew" in command(*resume, "--gin.Trainer.microbatches=2", status=2).stderr
    assert "Images.split_by = 'position'" in command(*resume).stderr
    old = pinned("1", "unfinished/expected.json")["images"]
    np.testing.assert_allclose(losses(Path("runs/images")), old["losses"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("export", ["exports/ginrail", "hf:exports/hf"])
def test_a_stored_export_of_a_chat_model_continues_as_its_run_did(monkeypatch, export):
    monkeypatch.chdir(STORED / "2/unfinished")
    old = pinned("2", "unfinished/expected.json")["lora"]
    assert load(export).generate("one", 5, Sampler(0)) == old["output"]


def as_stored(value):
    """With the defaults of formats 1 and 2, where it has today's."""
    if isinstance(value, list):
        return list(map(as_stored, value))
    if not dataclasses.is_dataclass(value):
        return value
    owner, fields = type(value).__name__, {}
    for name, today in library_defaults(owner).items():
        old = old_defaults().get(f"{owner}.{name}", today)
        is_changed = text_of(getattr(value, name)) == today != old
        fields[name] = ast.literal_eval(old) if is_changed else getattr(value, name)
    return dataclasses.replace(
        value, **{k: as_stored(x) for k, x in (vars(value) | fields).items()}
    )


@pytest.mark.parametrize(
    "group", ["files", pytest.param("tensorflow", marks=pytest.mark.xdist_group("tfds"))]
)
def test_each_form_of_file_keeps_its_fingerprint_and_its_batches(tmp_path, group):
    is_plain = group == "files"
    found = (
        forms.written(tmp_path)
        if is_plain
        else forms.of_tensorflow(tmp_path, tensorflow_datasets())
    )
    old = pinned("1", "fingerprints.json")[group]
    if is_plain:  # One is a damaged file, and the other in no code page that can be told.
        for name in ("text with a stray byte", "text with one late byte"):
            del old[name]
            found.pop(name, None)
    now = {name: storing.digests_of(as_stored(data)) for name, data in found.items()}
    if not is_plain:  # That fingerprint covered only 8 examples, and has a new version.
        assert not differ(old["tf.data"].pop(0), now["tf.data"].pop(0))
    assert now == old
