"""Derived bindings, and swept budgets."""

import csv
import json
from pathlib import Path

import pytest

from ginrail import UsageError
from ginrail.sweeps.experiment import Experiment
from ginrail.sweeps.search.formulas import Formula
from ginrail.sweeps.search.reading import read_space
from support.commands import CASES, MICRO, command


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def experiment_of(text, *flags):
    Path("s.yaml").write_text(text)
    return Experiment(read_space("s.yaml"), ["decoder_tiny.gin"], flags, str(CASES / "prose.txt"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8 / 3 * x", "256"),
        ("-x + 2 ** 3 ** 2 - 1_000 // 7", "274"),
        ("16 * ceil(x / 5 / 16) + floor(2.9) + round(log2(x))", "41"),
        ("ceil(1.1 * 100)", "110"),
        ("0.29 * 100 // 1 + 0.3 // 0.1", "32"),
        ("max(1, min(3e-3, 1 / %x), 0.5) / sqrt(x + 4)", "0.1"),
        ("6e20 * x", "5.76e+22"),
    ],
)
def test_arithmetic(text, expected):
    assert Formula("y", text, "here").value({"x": 96.0}) == expected


def test_a_formula_reads_the_sweep_other_formulas_the_config_and_flags():
    text = """
        DecoderLM.d_model: [32, 48]
        RATIO: [2.5]
        SEQ_LEN: [8]
        derived:
          STEPS: d_ff * Text.seq_len // batch_size
          DecoderLM.d_ff: RATIO * d_model
          MultifactorSchedule.warmup_steps: Trainer.steps / DecoderLM.n_layers
    """
    experiment = experiment_of(text, "ginrail.Trainer.batch_size=4")
    trainers = [experiment.built(setting)[1] for setting in experiment.space.landmarks()]
    found = [(x.model.d_ff, x.steps, x.schedule[0].warmup_steps) for x in trainers]
    assert found == [(80, 160, 80), (120, 240, 120)]
    assert "DecoderLM.d_ff" not in experiment.shared_bindings()
    # A resumed sweep must have the same formulas, however they are spaced.
    same, other = (experiment_of(text.replace("RATIO * ", x)) for x in ("RATIO*", "RATIO * 2 * "))
    assert same.space.described() == experiment.space.described() != other.space.described()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("d_ff + 1", "cycle: DecoderLM.d_ff -> DecoderLM.d_ff"),
        ("A\n  A: 2 * d_ff", "cycle: DecoderLM.d_ff -> A -> DecoderLM.d_ff"),
        ("4 * d_modle", "neither the sweep nor the config binds. Did you mean 'd_model'"),
        ("init_stddev", "neither the sweep nor the config binds"),
        ("dropout", "may be DecoderLM.dropout or DotProductAttention.dropout"),
        ("Trainer.model", "needs a number, but Trainer.model is @DecoderLM"),
        ("d_model * 8 / 3", r"d_ff is 85\.3+, but it should be a valid integer"),
        ("9 ** 9 ** 9 ** 9", "too large"),
        ("1e308 * d_model", "too large for d_model=32"),
        ("1 / (d_model - 32)", "undefined for d_model=32"),
        ("(-d_model) ** 0.5", "undefined"),
        ("d_model ^ 2", r"has `d_model \^ 2`. Use only"),
        ("open('made', 'w').close", "Use only"),
        ("round(d_model, 2)", "Use only"),
        ("4 d_model", "can't be read"),
        ("", "can't be read"),
        ("1" + " + 1" * 50, "over 200 characters"),
        ("[1, 2]", "one formula"),
    ],
)
def test_a_mistake_is_named_with_its_line(formula, message):
    with pytest.raises(UsageError, match=f"s.yaml:3: .*{message}"):
        experiment_of(f"DecoderLM.d_model: [32]\nderived:\n  DecoderLM.d_ff: {formula}").built()


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("Trainer.tokens: [1e4]", ["STEPS=5"], "tokens has no effect, since STEPS decides"),
        ("STEPS: [5]", ["Trainer.flops=1e9"], "STEPS has no effect, since Trainer.flops decides"),
        (
            "Trainer.flops: [1e9]\nderived: {MultifactorSchedule.warmup_steps: steps // 10}",
            [],
            "uses STEPS, which Trainer.flops overrules",
        ),
        ("STEPS: [5]\nderived: {UNUSED: STEPS}", [], "UNUSED"),
        ("STEPS: [5]\nderived: {STEPS: 6}", [], "STEPS appears twice"),
    ],
)
def test_nothing_rests_on_a_binding_that_does_not_count(text, flags, message):
    with pytest.raises(UsageError, match=message):
        experiment_of(text, *flags).built()


@pytest.mark.slow
def test_schedules_follow_swept_budgets_and_the_results_count_them():
    # An embedding, a GRU's three gates and a head. A step has 4 examples of 8 tokens.
    products = 3 * (8 + 8) * 8 + 8 * 256
    step = 6 * products * 32
    Path("s.yaml").write_text(
        f"together:\n  Trainer.tokens: [320, null]\n  Trainer.flops: [null, {24.5 * step}]\n"
        "derived: {WarmupCosine.warmup_steps: batch_size / 2}"
    )
    flags = "--gin.Trainer.schedule=@WarmupCosine()", "--gin.Trainer.log_every=1"
    Path("my.gin").write_text((CASES / "micro.gin").read_text().replace("Adam.", "# Adam."))
    command("sweep", "--config=my.gin", MICRO[1], "--sweep=s.yaml", "--output_dir=out", *flags)
    checked = json.loads(command("check", *MICRO, "--json").stdout)
    with Path("out/results.csv").open() as file:
        results = list(csv.DictReader(file))
    for result, steps in zip(results, [10, 25], strict=True):
        counts = [int(result[name]) for name in ("steps", "parameters", "tokens", "flops")]
        assert counts == [steps, checked["parameters"], 32 * steps, step * steps]
        log = Path("out", result["folder"], "metrics.jsonl").read_text().splitlines()
        rates = [row["learning_rate"] for row in map(json.loads, log) if row["split"] == "train"]
        assert rates[:2] == [5e-4, 1e-3] and rates[-2] > rates[-1] == 0
