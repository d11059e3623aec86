"""The list of configs, the help, and what a mistake at the command line is told."""

import contextlib
import importlib
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import gin
import pytest

from ginrail import UsageError
from ginrail.base.shipped import SHIPPED
from ginrail.cli import arguments, configs
from ginrail.cli.main import COMMANDS
from ginrail.config import load_config
from support.commands import command

CASES = Path(__file__).parents[1] / "cases"
NAMES = sorted(file.name for file in SHIPPED.glob("*.gin"))


def printed(*argv):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        flags, names = arguments.parse(configs.FLAGS, argv, configs.USAGE)
        configs.run(flags, *names)
    return out.getvalue()


def test_each_shipped_config_is_listed_with_a_sentence():
    rows = dict(line.split(None, 1) for line in printed().splitlines())
    assert list(rows) == NAMES and rows == json.loads(printed("--json"))
    assert all(summary.endswith(".") for summary in rows.values())
    assert rows["reformer.gin"].startswith("A byte-level Reformer")


@pytest.mark.parametrize("name", NAMES)
def test_a_printed_config_stands_alone_and_has_each_binding_once(tmp_path, name):
    text = printed(name.removesuffix(".gin"))
    keys = re.findall(r"^([^#\s]+)", text, re.MULTILINE)
    assert len(keys) == len(set(keys)) and "include" not in keys
    (tmp_path / name).write_text(text)
    load_config(tmp_path / name)
    copied = gin.config_str()
    load_config(SHIPPED / name)
    assert copied == gin.config_str()


def test_an_unknown_config_gets_a_suggestion():
    with pytest.raises(UsageError, match=r"Did you mean 'reformer\.gin'"):
        printed("reformr")
    with pytest.raises(UsageError, match="Didn't expect 'more'"):
        printed("reformer", "more")


def test_configs_does_not_import_jax():
    code = "import sys, ginrail.cli.configs, ginrail.cli.main; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_has_the_flags_that_a_command_takes_and_fits_the_terminal(monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "70")
    flags = importlib.import_module(f"ginrail.cli.{name}").FLAGS
    values, text = [flag.name for flag in flags], arguments.help_text(flags)
    assert sorted(re.findall(r"^  --(\w+)", text, re.MULTILINE)) == sorted(values)
    assert max(map(len, text.splitlines())) <= 70 and "repeat this option" not in text
    assert name != "export" or re.search(r"--format=ginrail\|hf +hf is for", text)


@pytest.mark.parametrize(
    ("argv", "hint"),
    [
        (["train", "--steps=10"], "write --gin.Trainer.steps=10"),
        (["train", "--batch-size=4"], "write --gin.Trainer.batch_size=4"),
        (["train", "--SEQ_LEN=8"], "write --gin.SEQ_LEN=8"),
        (["train", "--lr=0.1"], "write --gin.MultifactorSchedule.constant="),
        (["train", "--config_file=a.gin"], "Did you mean '--config'?"),
        (["train", "--config=train.steps=1"], "write --gin.train.steps=1"),
        (["train", "--output=run"], "Did you mean '--output_dir'?"),
        (["sample", "run", "--temprature=1"], "Did you mean '--temperature'?"),
        (["report", "run", "--batch_size=1"], "It takes --"),
    ],
)
def test_a_wrong_flag_gets_our_name_for_it(argv, hint):
    assert hint in command(*argv, status=2).stderr


@pytest.mark.parametrize(
    ("argv", "problem"),
    [
        (["eval"], "Name a run folder"),
        (["report"], "Name a run folder"),
        (["eval", "a", "b"], "Didn't expect 'b'"),
        (["train", "a"], "Didn't expect 'a'"),
        (["export", "run"], "Give --output"),
        (["export", "run", "--format=onnx"], "one of <ginrail|hf>"),
        (["sample", "run", "--top_k=-1"], "-1 is not a non-negative integer"),
    ],
)
def test_a_command_that_departs_from_its_usage_is_shown_it(argv, problem):
    told = command(*argv, status=2).stderr
    assert problem in told and "\nusage: " in told


def test_a_layer_s_refusal_has_its_path_and_no_note_of_jax_s():
    flags = "--config=reformer_tiny.gin", f"--data={CASES / 'prose.txt'}"
    told = command("check", *flags, "--gin.ReformerLM.n_heads=5", status=2).stderr
    assert "among 5 heads" in told and "In layer 'blocks/0/attention'" in told
    assert "JAX" not in told


def test_verbose_adds_the_traceback_and_keeps_the_status(tmp_path, monkeypatch):
    (tmp_path / "dividing.py").write_text("1 / 0")
    (tmp_path / "my.gin").write_text("import dividing")
    argv = "check", f"--config={tmp_path / 'my.gin'}"
    monkeypatch.delenv("GINRAIL_VERBOSE", raising=False)
    assert "Traceback" not in command(*argv, status=2).stderr
    monkeypatch.setenv("GINRAIL_VERBOSE", "1")
    told = command(*argv, status=2).stderr
    assert "Traceback" in told and "Can't import dividing: ZeroDivisionError" in told
