"""A population's decisions, configs and figure, with no trial run."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from ginrail import UsageError
from ginrail.base.paths import as_path
from ginrail.config.loading import load
from ginrail.reports.figures.lineage import Lineage
from ginrail.reports.report import Report, View
from ginrail.sweeps.definition import Definition
from ginrail.sweeps.experiment import Experiment
from ginrail.sweeps.population.evolution import next_member
from ginrail.sweeps.population.histories import Histories
from ginrail.sweeps.results import Result, Summary, write_results
from ginrail.sweeps.search.reading import read_space
from ginrail.sweeps.storage import Storage
from ginrail.sweeps.study import Study
from ginrail.sweeps.survey import surveyed
from ginrail.training.nontrainable import Nontrainable
from support.commands import CASES

RATE = "Adam.learning_rate: [0.1, 0.2]"
DECODER = ["decoder_tiny.gin"], ["DecoderLM.n_layers=1", "SEQ_LEN=8"]
MICRO = [str(CASES / "micro.gin")], ["Trainer.eval_every=5"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def space_of(text, size=4):
    Path("s.yaml").write_text(f"{text}\npopulation: {size}")
    return read_space("s.yaml")


def histories(text, config, *flags):
    experiment = Experiment(
        space_of(text), config[0], [*config[1], *flags], str(CASES / "prose.txt")
    )
    return Histories(surveyed(experiment, False) if config is MICRO else experiment)


def test_the_worst_and_the_failed_take_after_the_best_with_values_a_step_away():
    space = space_of("a: {log_uniform: [1e-10, 1]}\nb: {integer: [0, 4]}\nc: [1, 2, 3]", 8)
    names = [axis.name for axis in space.axes]
    params = [dict(zip(names, [10.0**-n, 2, 1], strict=True)) for n in range(1, 9)]
    first = [Result(n, "paused", n, n, None, {}, 5, "") for n in range(8)]
    first[3] = replace(first[3], state="failed", value=None)

    def children(space):
        return [next_member(space, first + first[:n], params) for n in range(8)]

    for direction, best, replaced in [("minimize", {0, 1}, [3, 7]), ("maximize", {6, 7}, [0, 3])]:
        for place, (own, parent) in enumerate(children(replace(space, direction=direction))):
            if place not in replaced:
                assert (own, parent) == (params[place], first[place])
                continue
            a, b, c = own.values()
            assert parent.trial in best and b in (1, 3) and c in (0, 2)
            assert abs(math.log10(a) + parent.trial + 1) == pytest.approx(1)
    assert children(space) != children(replace(space, population_seed=1))
    assert not next_member(space, [*first[:7], replace(first[7], state="running")], params)
    assert not next_member(space, [replace(x, state="complete") for x in first], params)


def test_the_figure_follows_the_winner_through_its_ancestors():
    trials = [
        Result(0, "paused", 1.0, 0, None, {"a": "0.1"}, 5, ""),
        Result(1, "failed", None, 1, None, {"a": "0.9"}, 3, "diverged"),
        Result(2, "complete", 0.8, 2, None, {"a": "0.1"}, 10, "", parent=0, after=5),
        Result(3, "complete", 0.7, 3, None, {"a": "0.2"}, 10, "", parent=0, after=5),
    ]
    Path("out").mkdir()
    write_results(as_path("out"), Summary(trials, "loss", "minimize", True, population=2))
    report = Report(["out"], View())
    assert [group.trials[0].trial for group in report.groups] == [3, 2]
    Lineage(report.sweeps[0]).draw(figure := Figure())
    descent, values = (
        [line.get_xydata().tolist() for line in axes.lines if line.get_color() == "tab:red"]
        for axes in figure.axes
    )
    assert descent == [[[0, 0], [5, 0]], [[5, 0], [10, 1]]]
    assert values == [[[0, 0.1], [5, 0.1], [5, 0.2], [10, 0.2]]]


@pytest.mark.slow
def test_a_history_becomes_schedules_through_macros_and_formulas():
    text = "LR: [0.1, 0.2]\nDROP: [0.0, 0.3]\nderived:\n  AdamW.weight_decay: LR / 2"
    flags = "MultifactorSchedule.constant=%LR", "DecoderLM.dropout=%DROP"
    history = {1: {"LR": "0.1", "DROP": "0.3"}, 6: {"LR": "0.2", "DROP": "0.3"}}
    history[51] = {"LR": "0.1", "DROP": "0.0"}
    Path("best.gin").write_text(histories(text, DECODER, *flags).config_text(history, 7))
    trainer = load("best.gin").trainer()
    nontrainable = Nontrainable(trainer)
    for step, rate, dropout in [(5, 0.1, 0.3), (6, 0.2, 0.3), (50, 0.2, 0.3), (51, 0.1, 0)]:
        fall = 0.05 + 0.95 * (1 + math.cos(math.pi * (step - 10) / 90)) / 2
        expected = {"learning_rate": rate * (step / 10 if step < 10 else fall)}
        expected |= {"weight_decay": rate / 2, "DecoderLM.dropout": dropout}
        assert nontrainable.entries([], step) == pytest.approx(expected)
    # Attention has a rate of its own, which isn't swept.
    assert trainer.nontrainable_param_map == {"dropout_rate": "DecoderLM.dropout"}
    assert trainer.seed == 7


@pytest.mark.slow
def test_state_is_told_apart_by_path_and_lora_s_is_found():
    layers = "[@Embedding(), @a/Dropout(), @Dense(), @Dropout()]"
    flags = "Trainer.model=@Serial()", f"Serial.layers={layers}", "Embedding.vocab_size=256"
    flags += (
        "Embedding.features=4",
        "Dense.features=256",
        "Trainer.lora=@LoRA()",
    )
    own = histories("a/Dropout.rate: [0.2, 0.3]\nLoRA.dropout: [0, 0.1]", MICRO, *flags)
    setting = {"a/Dropout.rate": "0.3", "LoRA.dropout": "0.1"}
    Path("best.gin").write_text(own.config_text({1: setting}, None))
    trainer = load("best.gin").trainer()
    state = trainer.preflight().steps.shapes.control_defaults()
    assert sorted(map(Nontrainable(trainer).entry_for, state)) == [*sorted(setting), "dropout_rate"]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (f"{RATE}\nsampler: tpe", [], ":2: Give `sampler: pbt` and `population: N` together"),
        (f"{RATE}\nseeds: [1, 2]", [], "share one seed"),
        (f"{RATE}\nearly_stopping: median", [], "Drop `early_stopping`"),
        ("Trainer.ema_decay: [null, 0.9]", [], ":1: A population varies only numbers"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("GRU.features: [4, 8]", [], ":1: GRU.features can't change"),
                ("Trainer.clip_norm: [1, 2]", [], "Trainer.clip_norm can't change"),
                (f"{RATE}\nderived:\n  SEQ_LEN: 40 * learning_rate", [], ":3: Text.seq_len can't"),
                (RATE, ["Trainer.schedule=@WarmupCosine()"], "a schedule sets 'learning_rate'"),
                (RATE, ["Trainer.eval_every=20"], "Lower Trainer.eval_every"),
                (RATE, ["Trainer.callbacks=[@EarlyStopping()]"], "Drop EarlyStopping"),
            ]
        ),
    ],
)
def test_what_a_population_can_t_do_is_refused(text, flags, message):
    with pytest.raises(UsageError, match=message):
        histories(text, MICRO, *flags)


@pytest.mark.slow
def test_a_rate_that_also_shapes_the_step_is_refused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("scaled_net.py").write_text(
        "import gin\nfrom ginrail.layers import Dropout, Embedding\n@gin.configurable\n"
        "def scaled_net(x, rate=0.0):\n    return rate * Dropout(rate)(Embedding(256, 256)(x))\n"
    )
    Path("my.gin").write_text("import scaled_net\nTrainer.model = @scaled_net")
    with pytest.raises(UsageError, match="rate can't change"):
        histories("scaled_net.rate: [0.2, 0.3]", ([*MICRO[0], "my.gin"], []))


@pytest.mark.slow
def test_decisions_don_t_depend_on_the_order_of_ends_or_on_restarts(tmp_path):
    space = space_of("a: {uniform: [0, 1]}")

    def evolved(folder, workers):
        (folder := as_path(tmp_path / folder)).mkdir()
        while True:
            study, taken = Study(Storage(folder, None, "s"), space, None), []
            while len(taken) < workers and (trial := study.take([x.number for x in taken])):
                taken.append(trial)
            if not taken:
                return study.results()
            # With several workers the last ends first, and then the sweep is killed.
            trial, value = taken[-1], float(taken[-1].setting["a"])
            study.should_stop(trial.number, step := trial.after + 5, value)
            study.end(trial.number, "paused" if step < 15 else "complete", step, value, "")

    found = evolved("one", 1)
    assert found == evolved("three", 3) and len({x.value for x in found}) > 4


@pytest.mark.slow
def test_a_population_accepts_no_change(tmp_path):
    space = space_of(RATE)
    study = Study(Storage(as_path(tmp_path), None, "s"), space, None)
    study.agree_on(Definition({"Trainer.steps": "9"}, space.described(), {}), False, [])
    study.take([])
    with pytest.raises(UsageError, match="Use another --output_dir"):
        study.agree_on(Definition({"Trainer.steps": "10"}, space.described(), {}), True, [])
