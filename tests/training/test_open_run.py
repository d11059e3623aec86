"""Runs that Python code advances, several in a process."""

import os
import signal

import gin
import jax
import numpy as np
import pytest

from drills.processes import losses, saved_bytes, saved_steps
from ginrail import Interrupted, UsageError
from ginrail.config import load_config
from ginrail.core import child
from ginrail.data import Duplication, Text
from ginrail.decoding import Sampler
from ginrail.inference import TrainedModel
from ginrail.layers import Dense, Dropout, Flatten, Serial
from ginrail.optim import AdamW, MultifactorSchedule
from ginrail.runs.folder import RunFolder
from ginrail.training import Callback, PretrainedLM, Trainer, sharing
from ginrail.training.nontrainable import Nontrainable
from ginrail.training.step.rates import Marked
from ginrail_models import MLP, DecoderLM
from support.checks import assert_close
from support.commands import CASES
from support.toys import toy_trainer


def at_rate(rate):
    return {"schedule": MultifactorSchedule("constant", constant=rate)}


def test_runs_that_take_turns_on_their_own_devices_end_as_each_would_alone(tmp_path, devices):
    settings = [{"seed": 1, **at_rate(0.1)}, {"seed": 2, **at_rate(0.01)}, {"seed": 3}]
    alone = [toy_trainer(tmp_path / f"alone{n}", **x).train() for n, x in enumerate(settings)]
    devices(4)
    first, *others = jax.devices()
    a, b, c = (toy_trainer(tmp_path / str(n), **x) for n, x in enumerate(settings))
    with a.open([first]) as a_run, b.open([first]) as b_run, c.open(others[1:]) as c_run:
        assert a_run.loop.steps is b_run.loop.steps is not c_run.loop.steps
        while not a_run.is_finished:
            results = [run.advance(3) for run in (a_run, b_run, c_run)]
        assert c_run.variables.params["head/bias"].devices() == set(others[1:])
    assert results[:2] == alone[:2] and results[2] == pytest.approx(alone[2], abs=1e-5)
    for n in (0, 1):
        assert losses(tmp_path / str(n)) == losses(tmp_path / f"alone{n}")
        assert saved_bytes(tmp_path / str(n), 10) == saved_bytes(tmp_path / f"alone{n}", 10)


def test_closing_saves_and_evaluating_leaves_no_trace(tmp_path):
    expected = toy_trainer(tmp_path / "unbroken").train()
    with toy_trainer(tmp_path / "run").open() as run:
        assert run.advance(3) == {"step": 3} and run.evaluate()["loss"] > expected["loss"]
    assert saved_steps(tmp_path / "run") == [3]
    with pytest.raises(UsageError, match="is closed"):
        run.advance(1)
    assert toy_trainer(tmp_path / "run").train() == expected
    assert losses(tmp_path / "run", "eval") == losses(tmp_path / "unbroken", "eval")


def test_a_run_on_warm_steps_announces_no_compiling(tmp_path, capsys):
    toy_trainer(tmp_path / "first", steps=1).train()
    capsys.readouterr()
    toy_trainer(tmp_path / "second", steps=1).train()
    assert "Compiling" not in capsys.readouterr().err


def test_a_signal_saves_every_open_run(tmp_path):
    a, b = toy_trainer(tmp_path / "a"), toy_trainer(tmp_path / "b")
    with pytest.raises(Interrupted), a.open() as first, b.open() as second:
        first.advance(2)
        os.kill(os.getpid(), signal.SIGTERM)
        second.advance(4)
    assert (saved_steps(tmp_path / "a"), saved_steps(tmp_path / "b")) == ([2], [1])


def test_steps_are_shared_only_where_nothing_that_shapes_them_differs(tmp_path):
    def steps(*bindings, **options):
        load_config(CASES / "micro.gin", bindings, str(CASES / "prose.txt"))
        return Trainer(output_dir=tmp_path, **options).preflight().steps

    first = steps()
    assert steps("Trainer.seed=1", "Trainer.steps=7", "Trainer.log_every=3") is first
    assert steps("Trainer.clip_norm=0.123") is not first
    adam = "Trainer.optimizer=@Adam"
    assert steps("Adam.b1=0.5", "Adam.learning_rate=1", adam) is steps(adam)
    lion = "Trainer.optimizer=@optax.lion", "optax.lion.learning_rate=0.1"
    assert steps(*lion, "optax.lion.weight_decay=0") is steps(*lion)
    for compiled_in in ("Trainer.step_version=1", "Trainer.optimizer=@mine/Adam"):
        assert steps("Adam.b1=0.5", adam, compiled_in) is not steps(adam, compiled_in)

    gin.clear_config()
    model = MLP(n_classes=3, widths=[5])
    before = toy_trainer(tmp_path, model=model).preflight().steps
    model.widths[0] = 6
    assert toy_trainer(tmp_path, model=model).preflight().steps is not before


@pytest.mark.slow
def test_other_rates_and_arguments_compile_nothing_and_log_the_same_bits(
    tmp_path, monkeypatch, devices, capsys
):
    def train(name, rates, decay, steps=4):
        gin.bind_parameter("ginrail.AdamW.weight_decay", decay)
        layers = [Flatten(), Dropout(rates[0]), Dense(4), Dropout(rates[1]), Dense(3)]
        options = {"optimizer": AdamW, "schedule": None, "steps": steps, "sharded": True}
        toy_trainer(tmp_path / name, model=Serial(layers), **options).train()
        return capsys.readouterr().err

    devices(2)
    train("first", (0.1, 0.2), 0.0)
    said = train("shared", (0.5, 0), 3.0, steps=2) + train("shared", (0.5, 0), 3.0)
    assert "Compiling the training" not in said
    monkeypatch.setattr(sharing, "_recent", [])
    assert "Compiling the training" in train("alone", (0.5, 0), 3.0)
    first, shared, alone = (tmp_path / name for name in ("first", "shared", "alone"))
    assert saved_bytes(shared, 4) == saved_bytes(alone, 4) != saved_bytes(first, 4)
    assert RunFolder(shared).latest_record().constants == RunFolder(alone).latest_record().constants


def test_layers_that_differ_only_in_their_rates_are_not_taken_for_equal():
    def marked(*rates):
        return Marked(Serial([Dropout(rate) for rate in rates])).model

    assert marked(0.1, 0.1) == marked(0.3, 0.3) != marked(0.1, 0.3) != marked(0.1, None)


def test_the_optimizer_s_inputs_are_its_bindings_and_keep_the_type_of_its_state(tmp_path):
    load_config(CASES / "micro.gin", ["Adam.b1=0.5"], str(CASES / "prose.txt"))
    nontrainable = Nontrainable(Trainer(output_dir=tmp_path))
    inputs = nontrainable.first_inputs().hyperparameters
    assert inputs == {"learning_rate": 0.01, "b1": 0.5, "b2": 0.999, "eps": 1e-8}
    params = {"w": jax.ShapeDtypeStruct((2,), "bfloat16")}
    _, state = jax.eval_shape(nontrainable.optimizer.first_update, inputs, params)
    assert state[0].nu["w"].dtype == "bfloat16"


def test_a_user_s_code_is_traced_again_once_no_run_has_it_open(tmp_path):
    def model(x):
        return child("head", Dense(3))(x)

    with toy_trainer(tmp_path / "a", model=model).open() as run:
        assert toy_trainer(tmp_path / "b", model=model).preflight().steps is run.loop.steps
    assert toy_trainer(tmp_path / "b", model=model).preflight().steps is not run.loop.steps


def test_building_a_trainer_reads_nothing(tmp_path):
    trainer = Trainer(PretrainedLM(f"hf:{tmp_path}/absent"), Text("absent.txt"), tmp_path / "run")
    assert not list(tmp_path.iterdir())
    with pytest.raises(UsageError, match="absent isn't a folder"):
        trainer.train()


@pytest.mark.slow
def test_a_callback_sees_the_batch_and_scores_and_generates_with_the_current_weights(tmp_path):
    seen = []

    class Looking(Callback):
        def after_step(self, run):
            scores = jax.nn.log_softmax(run.model.predict(*run.batch.inputs))
            nats = -np.take_along_axis(scores, run.batch.target[..., None], -1).mean()
            assert run.score(run.batch)["loss"] == pytest.approx(float(nats), abs=1e-5)
            seen.append((run.model.generate("a", 8, Sampler(0.5)), run.model.log_probs(["an a"])))

    model = DecoderLM(256, 8, 8, n_layers=2, n_heads=2)
    options = {"callbacks": [Looking()], "batch_size": 2, "steps": 2, "eval_examples": 2}
    trainer = Trainer(model, Text(str(CASES / "prose.txt"), 16), tmp_path, **options, **at_rate(1))
    trainer.train()
    trained = TrainedModel(trainer)
    assert seen[1][0] == trained.generate("a", 8, Sampler(0.5)) != seen[0][0]
    assert_close(seen[1][1], trained.log_probs(["an a"]))


@pytest.mark.usefixtures("optimised")
def test_evaluation_holds_no_copy_of_the_weights(tmp_path):
    model = DecoderLM(128, 128, 512, n_layers=16, n_heads=2)
    preflight = Trainer(model, Duplication(4), tmp_path, batch_size=1).preflight()
    step, arguments = preflight.steps.evaluation_shapes(preflight.batch)
    needs = step.lower(*arguments).compile().memory_analysis()
    assert needs.temp_size_in_bytes < 0.15 * needs.argument_size_in_bytes
