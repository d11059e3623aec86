"""What a release offered or stored keeps working. Add to its files, and change none."""

import importlib.metadata
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from drills.processes import Process, losses, rows
from ginrail.config.loading import trainer_in
from ginrail.inference import load
from ginrail.reports.writing import write_report
from support import interface

STORED = Path(__file__).with_name("stored")


def test_the_interface_is_the_pinned_one():
    pinned, offered = set(interface.PINNED.read_text().splitlines()), set(interface.offered())
    assert not pinned - offered, "A program may depend on these. New arguments go last."
    assert not offered - pinned, "These will be permanent. If that is meant, pin them."


def test_the_version_is_shown():
    shown = Process("--version").ends(0).stdout
    assert shown == f"ginrail {importlib.metadata.version('ginrail')}\n"


@pytest.fixture(params=[path.name for path in STORED.iterdir()])
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_a_stored_run_opens_and_resumes(expected):
    run = Path("sweep/trials/000")
    logged = rows(run, "eval")[-1]["loss"]
    assert trainer_in(run, data="text.txt").evaluate()["loss"] == pytest.approx(logged, abs=1e-4)
    trainer_in(run, ["Trainer.steps=6"], "text.txt").train()
    np.testing.assert_allclose(losses(run), expected["losses"], atol=1e-3)


def test_a_stored_export_gives_its_logits(expected):
    model = load("export")
    tokens = np.array([model.vocabulary.encode(expected["text"])], np.int32)
    forward = jax.export.deserialize(bytearray(Path("export/forward.jax").read_bytes()))
    alone = forward.call(safetensors.numpy.load_file("export/weights.safetensors"), tokens)
    for logits in (model.predict(tokens), alone):
        np.testing.assert_allclose(logits[0, -1], expected["logits"], atol=1e-4)


@pytest.mark.slow
def test_a_stored_sweep_is_reported_and_extended(expected):
    assert write_report(["sweep"], "report.html") == 1
    flags = "--config=small.gin", "--sweep=sweep.yaml", "--output_dir=sweep", "--data=text.txt"
    result = json.loads(Process("sweep", *flags, "--json").ends(0).stdout)
    assert result["complete"] == 2
    assert len(json.loads(Path("sweep/trials/000/run.json").read_text())["starts"]) == 1
