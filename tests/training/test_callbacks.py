"""Users' callbacks, early stopping, and named evaluation sets."""

import json

import numpy as np
import pytest
from PIL import Image

from drills.processes import losses, rows, saved_bytes, saved_steps
from ginrail import UsageError
from ginrail.data import Arrays
from ginrail.optim import DecayOnStall, MultifactorSchedule
from ginrail.training import Callback, EarlyStopping
from support.commands import CASES, MICRO, command
from support.toys import points, toy_trainer


def falling_apart(history, step):
    return {"learning_rate": 0.02 if step <= 10 else -0.05}


class Travelled(Callback):
    """How far the last layer's bias has moved, which it can only know by keeping state."""

    def __init__(self):
        self.last, self.distance = np.zeros(3), 0.0

    def after_step(self, run):
        bias = np.asarray(run.variables.params["head/bias"], float)
        self.last, self.distance = bias, self.distance + np.abs(bias - self.last).sum()
        if run.is_due(4):
            run.add_metrics({"travelled": self.distance})

    def on_evaluation(self, run, metrics):
        run.add_metrics({"per_loss": self.distance / metrics["loss"]})

    def state_dict(self):
        return {"last": self.last, "distance": self.distance}

    def load_state_dict(self, state):
        self.last, self.distance = np.array(state["last"]), state["distance"]


def test_a_callback_sees_the_weights_adds_metrics_and_resumes_exactly(tmp_path, devices):
    devices(2)
    options = {"log_every": 100, "best_metric": "per_loss", "sharded": True}
    whole = toy_trainer(tmp_path / "whole", callbacks=[Travelled], steps=15, **options)
    whole.train()
    for steps in (8, 15):
        toy_trainer(tmp_path / "parts", callbacks=[Travelled()], steps=steps, **options).train()
    logged = [[(r["step"], r["travelled"]) for r in rows(tmp_path / n)] for n in ("whole", "parts")]
    assert logged[0] == logged[1] and [step for step, _ in logged[0]] == [4, 8, 12, 15]
    assert logged[0][-1][1] >= np.abs(whole.variables.params["head/bias"]).sum() > 0
    assert rows(tmp_path / "whole", "eval")[-1] == rows(tmp_path / "parts", "eval")[-1]


def test_early_stopping_finishes_at_the_same_step_after_a_resume(tmp_path, capsys):
    options = {"schedule": falling_apart, "callbacks": [EarlyStopping(patience=2)], "steps": 100}
    result = toy_trainer(tmp_path / "whole", **options).train()
    assert result["step"] == 20 and "loss hasn't improved since step 10" in capsys.readouterr().err
    toy_trainer(tmp_path / "parts", **options | {"steps": 17}).train()
    assert toy_trainer(tmp_path / "parts", **options).train() == result
    assert saved_bytes(tmp_path / "parts", 20) == saved_bytes(tmp_path / "whole", 20)
    assert toy_trainer(tmp_path / "whole", **options | {"steps": 200}).train() == result
    assert "already finished, at step 20, since" in capsys.readouterr().err
    options["callbacks"] = [EarlyStopping("accuracy", patience=4)]
    assert toy_trainer(tmp_path / "whole", **options).train()["step"] == 30


@pytest.mark.parametrize(("hook", "last"), [("after_step", 3), ("before_save", 4), ("on_row", 4)])
def test_a_callback_s_last_step_is_evaluated_and_saved(tmp_path, hook, last):
    def ending(self, run, *_):
        if run.step >= 3:
            run.finish()

    callback = type("Ending", (Callback,), {hook: ending})
    assert toy_trainer(tmp_path, callbacks=[callback], checkpoint_every=4).train()["step"] == last
    assert saved_steps(tmp_path) == [last] and losses(tmp_path, "eval")[-1][0] == last


def test_the_row_of_pretrained_weights_is_logged_and_reaches_no_callback(tmp_path, toy_run):
    class Flat(Callback):
        def on_evaluation(self, run, metrics):
            run.add_metrics({"own/error": 1.0})

    callbacks = [Flat(), EarlyStopping("own/error", patience=1)]
    toy_trainer(tmp_path / "run", init_from=str(toy_run), callbacks=callbacks, steps=20).train()
    assert [step for step, _ in losses(tmp_path / "run", "eval")] == [0, 5, 10]


def test_what_a_callback_adds_at_a_skipped_step_stays_out_of_the_evaluation(tmp_path):
    class Counting(Callback):
        def after_step(self, run):
            run.add_metrics({"counted": run.step})

    toy_trainer(tmp_path, callbacks=[Counting()], skip_steps=[5], steps=6).train()
    assert [row["counted"] for row in rows(tmp_path)] == [1, 2, 3, 4, 6]
    assert ["counted" in row for row in rows(tmp_path, "eval")] == [False, False]


def test_samples_reach_files_tensorboard_and_trackers(tmp_path):
    seen, image = [], np.linspace(0, 1, 12).reshape(3, 4)

    class Showing(Callback):
        def on_evaluation(self, run, metrics):
            run.add_sample("../a text", "<b>é</b>")
            run.add_sample("image", image)
            run.save()

    class Tracker:
        def write(self, row):
            pass

        def write_sample(self, *arguments):
            seen.append(arguments[:2])

    toy_trainer(tmp_path, callbacks=[Showing], trackers=[Tracker], steps=2).train()
    assert (tmp_path / "samples/2-___a_text.txt").read_text() == "<b>é</b>"
    assert np.array_equal(Image.open(tmp_path / "samples/2-image.png"), (image * 255).round())
    (events,) = (file.read_bytes() for file in tmp_path.glob("tensorboard/*"))
    assert b"    <b>" in events and b"PNG" in events and seen == [(2, "../a text"), (2, "image")]


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"after_step": lambda _, run: run.add_metrics({"loss": 1})}, "'loss', a name that is"),
        ({"state_dict": lambda _: {"a": object()}}, "what JSON can't hold"),
        ({"after_step": lambda _, run: 1 / 0}, r"(?s)Own.after_step fails.*test_callbacks.py"),
    ],
)
def test_a_callback_s_mistake_is_named(tmp_path, methods, message):
    with pytest.raises(UsageError, match=message):
        toy_trainer(tmp_path, callbacks=[type("Own", (Callback,), methods)]).train()


def test_named_sets_choose_the_best_and_drive_a_schedule(tmp_path, devices):
    devices(2)
    x, y = points(21, seed=2)
    sets = {"wrong": Arrays(points(8), (x, (y + 1) % 3))}
    schedule = DecayOnStall(MultifactorSchedule("constant", 0.02), "wrong/loss", patience=1)
    options = {"eval_sets": sets, "schedule": schedule, "best_metric": "wrong/loss"}
    toy_trainer(tmp_path, steps=10, **options).train()
    trainer = toy_trainer(tmp_path, steps=15, eval_examples=21, **options)
    row = trainer.train(accept_changes=True)  # The schedule reads what eval_examples changes.
    assert row["wrong/loss"] == pytest.approx(trainer.evaluate(sets["wrong"])["loss"])
    assert row["subset"] == 21 and "wrong/subset" not in row and "wrong/accuracy" in row
    assert trainer.evaluate()["wrong/loss"] == pytest.approx(row["wrong/loss"])
    assert rows(tmp_path)[-1]["learning_rate"] == pytest.approx(0.01)
    trainer.restore("best")
    assert trainer.step == 5
    with pytest.raises(UsageError, match=r"is 'wrng/loss'\. Choose from .*wrong/loss"):
        toy_trainer(tmp_path, **options | {"best_metric": "wrng/loss"}).train()
    with pytest.raises(UsageError, match=r"'wrong/los' doesn't say .* Did you mean 'loss'"):
        toy_trainer(tmp_path, **options | {"best_metric": "wrong/los"})


def test_a_named_set_is_read_with_the_run_s_tokenizer(tmp_path):
    other = tmp_path / "other.txt"
    other.write_text((CASES / "prose.txt").read_text()[::-1][:900].replace("e", "3"))
    flags = ["--gin.Trainer.data=@own/Text()", "--gin.own/Text.tokenizer=@Characters()"]
    flags += ["--gin.Trainer.eval_sets={'other': @other/Text()}", f"--gin.other/Text.path={other}"]
    ended = command("train", *MICRO, *flags, f"--output_dir={tmp_path / 'run'}", "--json")
    assert "(other: subset of 8 examples)" in ended.stderr
    named = json.loads(command("eval", tmp_path / "run", "--json").stdout)["other/loss"]
    alone = command("eval", tmp_path / "run", f"--data={other}", "--json").stdout
    assert named == pytest.approx(json.loads(alone)["loss"])
