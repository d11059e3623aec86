"""Sweep files, their checks, and the study, with no trial run."""

import csv
import math

import pytest

from ginrail import Diverged, UsageError
from ginrail.base.paths import as_path
from ginrail.base.shipped import SHIPPED
from ginrail.sweeps.definition import Definition
from ginrail.sweeps.experiment import Experiment
from ginrail.sweeps.local import shares_for
from ginrail.sweeps.results import Summary, ranking, write_results
from ginrail.sweeps.search.reading import read_space
from ginrail.sweeps.storage import Storage
from ginrail.sweeps.study import Study
from ginrail.sweeps.survey import surveyed
from ginrail.sweeps.workers.messages import End


def space_of(tmp_path, text):
    (tmp_path / "s.yaml").write_text(text, newline="")
    return read_space(str(tmp_path / "s.yaml"))


def finish(tmp_path, space, limit, score, most=99):
    """Opens the study anew for each trial, as after a kill."""
    for _ in range(most):
        study = Study(Storage(tmp_path, None, "s"), space, limit)
        if not (trial := study.take([])):
            break
        assert study.take([]) == trial
        study.end(trial.number, "complete", 1, score(trial), "")
    return study.results()


def test_values_are_read_as_gin_would_write_them(tmp_path):
    text = "\ufeffA.b: [1e-3, '@SM3', true, null, [1, x], constant * x, '1e-3', 007]\r\nC: 5\r\n"
    values = [setting["A.b"] for setting in space_of(tmp_path, text).landmarks()]
    assert values == ["0.001", "@SM3", "True", "None", "[1, 'x']", "'constant * x'", "'007'"]


@pytest.mark.parametrize("path", sorted((SHIPPED / "sweeps").iterdir()), ids=lambda path: path.name)
@pytest.mark.slow
def test_a_shipped_sweep_passes_its_checks(path):
    configs = {"shakespeare": "gru_lm.gin", "attention": "reformer_8k.gin"}
    configs |= {"scaling": "decoder_scaling.gin", "population": "decoder_tiny.gin"}
    config = configs.get(path.stem.partition("_")[0], "reformer.gin")
    experiment = surveyed(Experiment(read_space(path.name), [config], [], None), False)
    assert experiment.definition().space["direction"] == "minimize"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ReformerLM.n_layer: [1]", ":2: .*Did you mean 'n_layers'"),
        ("ReformerLM.n_layers: [1, 2, 0]", ":2: .*is 0"),
        ("ReformerLM.n_layers: {uniform: [1, 4]}", ":2: .*valid integer"),
        ("ReformerLM.n_layers: []", ":2: .*at least one"),
        ("SM3.momentum: [0.5]", ":2: .*never uses @SM3"),
        ("AdamW.b1: [0.5]\nTrainer.optimizer: ['@AdamW', '@SM3']", ":2: AdamW.b1 has no effect"),
        ("Trainer.optimizer: [@SM3]", ":2: .*put quotes"),
        ("AdamW.b1: {loguniform: [0.1, 0.5]}", ":2: .*Did you mean 'log_uniform'"),
        ("AdamW.b1: {log_uniform: [0, 0.5]}", ":2: .*greater than"),
        ("AdamW.b1: {uniform: [0, 0.5]}\nsampler: grid", ":2: A grid has no ranges"),
        ("together: {AdamW.b1: [0.1], AdamW.b2: [0.1, 0.2]}", ":2: AdamW.b2 has 2 values"),
        ("STEPS: [3]", ":2: STEPS appears twice"),
        ("samplr: tpe", ":2: .*Did you mean 'sampler'"),
        ("early_stopping: mediun", ":2: .*Did you mean 'median'"),
        ("early_stopping: {after_step: 2}", ":2: .*Did you mean 'after_steps'"),
        ("early_stopping: {reduction_factor: 1}", ":2: .*greater than or equal to 2"),
        ("together: {STEPS: [3]}", ":2: STEPS appears twice"),
        ("Trainer.seed: [0]\nseeds: [1]", ":2: `seeds` sets this too"),
        ("metric: acuracy", "Did you mean 'accuracy'"),
        ("SEQ_LEN: [8]", "--gin.SEQ_LEN sets what the sweep varies"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        space = space_of(tmp_path, f"STEPS: [1, 2]\n{text}")
        surveyed(Experiment(space, ["reformer_tiny.gin"], ["SEQ_LEN=8"], None), False).definition()


def test_a_grid_has_each_point_once_for_each_seed_and_is_ranked(tmp_path):
    space = space_of(
        tmp_path,
        "A: {integer: [1, 2]}\ntogether: {B: ['@X', -1], C: [3, 4]}\nseeds: [0, 2]\nsampler: grid",
    )

    def score(trial):
        return int(trial.setting["A"]) * int(trial.setting["C"]) + trial.seed

    assert len(finish(tmp_path, space, 1, score)) == 2
    results = finish(tmp_path, space, None, score)
    ranks = ranking(results, "minimize", 2)
    assert len(results) == 8 and [rank.mean for rank in ranks] == [4, 5, 7, 9]
    assert (
        ranks[0].spread == pytest.approx(math.sqrt(2))
        and ranking(results, "maximize", 2) == ranks[::-1]
    )
    write_results(as_path(tmp_path), Summary(results, "loss", "minimize"))
    with (tmp_path / "results.csv").open() as file:
        assert {row["B"] for row in csv.DictReader(file)} == {"'@X", "-1"}


@pytest.mark.slow
def test_a_search_extends_repeats_no_draw_and_closes_in(tmp_path):
    space = space_of(tmp_path, "A: {log_uniform: [1e-6, 1]}")

    def score(trial):
        return abs(math.log10(float(trial.setting["A"])) + 5)

    first = finish(tmp_path, space, 10, score)
    results = finish(tmp_path, space, 24, score)
    assert results[:10] == first and len({result.value for result in results}) == 24
    assert sum(x.value for x in results[14:]) < 0.6 * sum(x.value for x in first)


def test_a_changed_space_is_shown_and_can_be_accepted(tmp_path):
    before, after = (space_of(tmp_path, f"A: {values}") for values in ([1, 2], [0, 2, 1]))
    Study(Storage(tmp_path, None, "s"), before, None).agree_on(
        Definition({}, before.described(), {}), False, []
    )
    finish(tmp_path, before, None, lambda _: 0)
    study = Study(Storage(tmp_path, None, "s"), after, None)
    with pytest.raises(UsageError, match=r"A: 1 \| 2 -> 0 \| 2 \| 1\n.*--accept_changes"):
        study.agree_on(Definition({}, after.described(), {}), False, [])
    study.agree_on(Definition({}, after.described(), {}), True, [])
    assert [x.setting["A"] for x in finish(tmp_path, after, None, lambda _: 0)] == ["1", "2", "0"]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (UsageError("MemoryError is no layer.\nMore."), "MemoryError is no layer."),
        (MemoryError(), "out of memory"),
        (Diverged("Training diverged: at step 3."), "diverged: at step 3."),
        (ValueError("negative count"), "ValueError: negative count"),
    ],
)
def test_a_trial_tells_its_cause_by_the_error_s_type(error, cause):
    assert End.of_error(1, error).cause == cause


def test_workers_get_devices_of_their_own(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {2, 3, 4, 5, 6})
    shares = shares_for(2, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    assert shares == [
        ([2, 3], {"CUDA_VISIBLE_DEVICES": "4,5"}),
        ([4, 5], {"CUDA_VISIBLE_DEVICES": "6,7"}),
    ]
    with pytest.raises(UsageError, match="there are 1 devices"):
        shares_for(2, {"CUDA_VISIBLE_DEVICES": "0"})
