import logging
import re

import gin
import jax
import numpy as np
import pytest

import ginrail.config  # noqa: F401
from drills.processes import losses, rows
from ginrail import UsageError
from ginrail.core import child, param
from ginrail.data import Arrays
from ginrail.layers import Constant, Dropout
from ginrail.optim import SGD, DecayOnStall, MultifactorSchedule, PiecewiseSchedule
from ginrail.training import Trainer
from ginrail.training.callbacks.console import course_of
from support.checks import assert_close
from support.toys import toy_trainer

ONES = np.ones((8, 4000), np.float32), np.zeros(8, np.float32)


def share_dropped(x):
    """Its output is the rate in use."""
    return (child("a", Dropout(0.0))(x) == 0).mean(1) + 0 * param("w", (), Constant())


def mean_output(output, target, mask):
    return (output * mask).sum(), mask.sum()


def probe(folder, model=share_dropped, kind=Trainer, **changes):
    arguments = {"batch_size": 8, "steps": 6, "log_every": 1, "loss": mean_output}
    return kind(model, Arrays(ONES), folder, **arguments | changes)


@pytest.mark.parametrize(("count", "sharded"), [(1, False), (2, False), (2, True)])
def test_a_dropout_rate_follows_its_schedule_without_recompiling(
    tmp_path, devices, caplog, count, sharded
):
    devices(count)
    schedule = PiecewiseSchedule("dropout_rate", {2: 0.1, 5: 0.7})
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        probe(tmp_path, schedule=schedule, sharded=sharded).train()
    logged = [row["dropout_rate"] for row in rows(tmp_path)]
    assert_close(logged, [0.1, 0.1, 0.3, 0.5, 0.7, 0.7])
    assert_close([row["loss"] for row in rows(tmp_path)], logged, 0.01)
    compiled = [m for m in caplog.messages if m.startswith("Finished XLA compilation of")]
    assert len([m for m in compiled if not re.search("initialize|_summary", m)]) == 1, compiled


def test_the_map_gives_one_layer_its_own_entry(tmp_path):
    def model(x):
        return share_dropped(x) + 0 * child("b", Dropout(0.0))(x).sum(1)

    trainer = probe(
        tmp_path,
        model,
        schedule=lambda history, step: {"dropout_rate": 0.25, "special": step / 8},
        nontrainable_param_map={"a/dropout_rate": "special"},
    )
    trainer.train()
    assert trainer.nontrainable_params == {"dropout_rate": 0.25, "special": 0.75}
    for opened in (trainer, probe(tmp_path, model)):
        assert opened.variables.state == {"a/dropout_rate": 0.75, "b/dropout_rate": 0.25}
    probe(tmp_path, model, steps=7).train(accept_changes=True)
    assert losses(tmp_path)[-2:] == [(6, pytest.approx(0.75, abs=0.01)), (7, 0)]


def test_a_subclass_can_extend_update_model_state(tmp_path):
    class Halving(Trainer):
        def update_model_state(self, key, value):
            return super().update_model_state(key, value) / 2

    probe(tmp_path, kind=Halving, schedule=lambda history, step: {"dropout_rate": 0.5}).train()
    assert_close([loss for _, loss in losses(tmp_path)], [0.25] * 6, 0.01)


def test_update_number_s_uses_the_hyperparameters_of_step_s(tmp_path):
    def schedule(history, step):
        return {"learning_rate": 10.0**step, "momentum": 0.0}

    def model(x):
        return x[:, 0] * param("w", (), Constant())

    trainer = probe(tmp_path, model, optimizer=SGD, schedule=schedule, steps=3)
    trainer.train()
    assert trainer.variables.params["w"] == -1110


def test_a_stall_lowers_the_rate_alike_in_an_extended_run(tmp_path):
    stalling = DecayOnStall(MultifactorSchedule("constant", 0.02), patience=1, margin=0.9)
    for folder, steps in [("whole", 16), ("extended", 12), ("extended", 16)]:
        toy_trainer(tmp_path / folder, schedule=stalling, steps=steps).train()
    rates = [row["learning_rate"] for row in rows(tmp_path / "extended")]
    assert rates == [0.02] * 10 + [0.01] * 5 + [0.005]
    assert losses(tmp_path / "extended") == losses(tmp_path / "whole")


def test_the_header_says_from_which_step_a_resumed_run_s_rates_are(tmp_path):
    trainer = toy_trainer(tmp_path, schedule=MultifactorSchedule("constant", 0.02), steps=8)
    reader = trainer.preflight().reader
    assert course_of(trainer, reader)["Rate"] == "a learning rate of 0.02"
    later = [reader.ahead(reader.turned(None), 5)]
    assert course_of(trainer, reader, later)["Rate"] == "from step 5 on, a learning rate of 0.02"


def test_the_header_asks_a_user_s_schedule_only_for_step_1(tmp_path):
    asked = set()

    def schedule(history, step):
        asked.add(step)
        return {"learning_rate": 0.5}

    trainer = toy_trainer(tmp_path, schedule=schedule, steps=1000)
    rate = course_of(trainer, trainer.preflight().reader)["Rate"]
    assert asked == {1} and rate.startswith("a learning rate of 0.5 at step 1")


def test_a_shipped_schedule_s_later_mistake_shows_before_the_first_step(tmp_path):
    schedules = [MultifactorSchedule(), PiecewiseSchedule("dropout_rate", {1: 0.1, 10: 1.0})]
    with pytest.raises(UsageError, match=r"sets dropout_rate to 1\.0 at step 10"):
        toy_trainer(tmp_path, schedule=schedules).train()
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize("read", [bool, lambda history: next(reversed(history), None)])
def test_evaluations_can_t_change_under_a_schedule_that_reads_them_later(toy_run, read):
    def schedule(history, step):
        return {"learning_rate": 0.01 if step > 15 and read(history) else 0.02}

    with pytest.raises(UsageError, match="the schedule reads evaluations"):
        toy_trainer(toy_run, schedule=schedule, steps=20, eval_every=2).train()


@pytest.mark.parametrize(
    ("entries", "renames", "message"),
    [
        ({"learning_rat": 0.1}, None, "has no effect.*Did you mean 'learning_rate'"),
        ({"x": 0.1}, {"dropuot_rate": "x"}, "no such state. Did you mean 'dropout_rate'"),
        ({}, {"dropout_rate": "x"}, "which no schedule sets"),
        ({"dropout_rate": 1.0}, None, "sets dropout_rate to 1.0"),
        ({"b1": 0.5}, None, "Adam.b1 is bound, but the schedule overrides it"),
    ],
)
def test_what_would_be_ignored_is_refused(tmp_path, entries, renames, message):
    gin.bind_parameter("Adam.b1", 0.8)
    with pytest.raises(UsageError, match=message):
        probe(tmp_path, schedule=lambda *_: entries, nontrainable_param_map=renames).train()
