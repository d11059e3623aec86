"""A run holds every value, so that a default can change under it."""

import json

from drills.processes import losses
from ginrail.config import load_config
from ginrail.optim import Adam
from ginrail.runs import migrations
from ginrail.training import Trainer
from ginrail.training.defaults import library_defaults, parameters_of
from ginrail.training.settings import settings_of
from support.commands import MICRO, command

SHORT = "--gin.Trainer.log_every=1", "--gin.Trainer.checkpoint_every=2"


def test_a_run_resumes_as_it_began_after_a_default_has_changed(tmp_path, monkeypatch, request):
    def train(folder, *flags, steps, status=0):
        flags = *flags, *SHORT, f"--gin.Trainer.steps={steps}", f"--output_dir={tmp_path / folder}"
        return command("train", *flags, "--json", status=status)

    train("whole", *MICRO, steps=4)
    train("run", *MICRO, steps=2)
    record = json.loads((tmp_path / "run/checkpoints/2/record/metadata").read_text())
    assert (record["format_version"], record["settings"]["Adam.b1"]) == (3, "0.9")

    rate, _, *others = Adam.__defaults__
    monkeypatch.setattr(Adam, "__defaults__", (rate, 0.1, *others))
    # As a new release would be in a new process.
    parameters_of.cache_clear()
    request.addfinalizer(parameters_of.cache_clear)
    refusal = train("run", *MICRO, steps=4, status=2).stderr
    config = f"--config={tmp_path / 'run/config.gin'}"
    assert "Adam.b1: 0.9 -> 0.1" in refusal and f"train {config} --output_dir=" in refusal
    train("run", config, steps=4)
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")


def test_a_config_of_a_newer_format_is_refused(tmp_path):
    (tmp_path / "config.gin").write_text("by_default/ginrail.format_version = 99\n")
    assert "version 99" in command("check", f"--config={tmp_path}/config.gin", status=2).stderr


def test_the_defaults_of_a_default_are_settings_too():
    load_config("reformer_tiny.gin")
    assert (
        settings_of(Trainer()).values["LayerNorm.epsilon"]
        == library_defaults("LayerNorm")["epsilon"]
    )


def test_an_old_record_gets_the_old_defaults_of_what_it_used():
    bound = {"Trainer.data": "@Mixture()", "Mixture.sources": "[@Text(), @Text#2()]"}
    record = migrations.migrated({"settings": bound | {"Text#2.seq_len": "8"}}, 2)
    settings = record["settings"]
    assert (settings["Text.seq_len"], settings["Text#2.seq_len"]) == ("1024", "8")
    assert settings["Adam.b1"] == "0.9" and "Images.flip" not in settings


def test_every_old_default_is_of_an_option_that_exists():
    names = [name.split(".") for name in migrations.old_defaults()]
    assert [name for name in names if name[1] not in library_defaults(name[0])] == []


def test_evaluations_that_a_schedule_reads_may_not_change(tmp_path):
    stall = "--gin.Trainer.schedule=@DecayOnStall()", "--gin.DecayOnStall.schedule=@WarmupCosine()"
    stall += ("--gin.WarmupCosine.name=b1", "--gin.DecayOnStall.name=b1")
    flags = "train", *MICRO, *stall, f"--output_dir={tmp_path}", "--json"
    command(*flags, "--gin.Trainer.steps=2")
    refusal = command(*flags, "--gin.Trainer.steps=3", "--gin.Trainer.eval_every=1", status=2)
    assert "reads evaluations, which Trainer.eval_every changes" in refusal.stderr
    command(*flags, "--gin.Trainer.steps=3", "--gin.Trainer.log_every=1")
