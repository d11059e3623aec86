import jax
import numpy as np
import pytest

from drills.processes import losses, rows, saved_arrays, saved_bytes
from ginrail import UsageError
from ginrail.core import transform
from ginrail.data import Bytes, Characters, Text
from ginrail.optim import MultifactorSchedule
from ginrail.training.trainer import rehearse
from ginrail_models import MLP, RecurrentLM
from support.checks import assert_close
from support.toys import points, toy_trainer

STILL = MultifactorSchedule("constant", constant=0)


@pytest.fixture
def base(tmp_path):
    toy_trainer(tmp_path / "base").train()
    return str(tmp_path / "base")


def test_weights_come_by_name_with_a_fresh_optimizer_and_step(tmp_path, base, capsys):
    arguments = {"model": MLP(5, [16], dropout=0.3), "schedule": STILL, "steps": 2}
    with pytest.raises(UsageError, match=r"'head/bias' as \[3\].*init_skip = \['head'\]"):
        toy_trainer(tmp_path / "new", init_from=base, **arguments).train()
    assert not (tmp_path / "new").exists()
    toy_trainer(
        tmp_path / "new", init_from=f"{base}/checkpoints/5", init_skip="head", **arguments
    ).train()
    old, new = saved_arrays(tmp_path / "base", 5), saved_arrays(tmp_path / "new", 2)
    assert np.array_equal(new["params/hidden/0/0/kernel"], old["params/hidden/0/0/kernel"])
    assert new["optimizer/0/count"] == 2 and new["state/hidden/0/2/dropout_rate"] == np.float32(0.3)
    said = " ".join(capsys.readouterr().err.split())
    assert "fresh optimizer" in said
    assert "loaded 2 arrays: hidden skipped 2 arrays: head new 2 arrays: head" in said


@pytest.mark.parametrize("sharded", [False, True])
def test_frozen_parameters_stay_and_have_no_optimizer_state(tmp_path, base, devices, sharded):
    devices(2)
    arguments = {"init_from": base, "frozen": ["hid*"], "sharded": sharded, "ema_decay": 0.5}
    toy_trainer(tmp_path / "whole", microbatches=2, **arguments).train()
    toy_trainer(tmp_path / "parts", microbatches=2, steps=3, **arguments).train()
    old, new = saved_bytes(tmp_path / "base", 10), saved_bytes(tmp_path / "whole", 10)
    (tmp_path / "base").rename(tmp_path / "gone")
    toy_trainer(tmp_path / "parts", microbatches=2, **arguments).train()
    assert saved_bytes(tmp_path / "parts", 10) == new
    same = [name for name in new if name.startswith("params") and new[name] == old[name]]
    assert same == [name for name in new if "hidden/0/0" in name] and len(same) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"frozen": ["haed"]}, "Did you mean 'head'"),
        ({"frozen": "*"}, "every parameter"),
        ({"init_from": "nowhere"}, "has no weights"),
    ],
)
def test_a_mistake_is_explained(tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        toy_trainer(tmp_path, **changes).train()


def test_the_vocabulary_comes_along_and_another_is_refused(tmp_path):
    def trainer(name, text, tokenizer, **changes):
        (tmp_path / f"{name}.txt").write_text(text * 50)
        data = Text(str(tmp_path / f"{name}.txt"), 4, tokenizer=tokenizer)
        return toy_trainer(tmp_path / name, model=RecurrentLM(), data=data, steps=1, **changes)

    trainer("base", "abc ", Characters()).train()
    base = {"init_from": str(tmp_path / "base")}
    assert rehearse(trainer("new", "cd ", Characters(), **base)).splits.kept == {
        "characters.json": (tmp_path / "base/tokenizer/characters.json").read_bytes()
    }
    for other in (Bytes(), Characters(99)):
        with pytest.raises(UsageError, match="another tokenizer"):
            trainer("new", "cd ", other, **base).train()
    skipping = trainer("new", "cd ", Bytes(), init_skip=["tokenizer", "embedding"], **base)
    assert "embedding/table" not in rehearse(skipping).gift[0].params


def test_the_average_is_what_is_evaluated_and_leaves_training_alone(tmp_path, base):
    trainer = toy_trainer(tmp_path / "ema", ema_decay=0.8, checkpoint_every=1, keep_checkpoints=10)
    result = trainer.train()
    assert_close(losses(tmp_path / "ema"), losses(tmp_path / "base"), 1e-6)  # another program
    kernels = [saved_arrays(tmp_path / "ema", n)["params/head/kernel"] for n in range(1, 11)]
    expected = np.average(kernels, 0, 0.8 ** np.arange(9, -1, -1))
    assert_close(trainer.variables.params["head/kernel"], expected)
    x, y = points(37, seed=1)
    log_probs = jax.nn.log_softmax(transform(trainer.model).apply(trainer.variables, None, x)[0])
    assert_close(result["loss"], -log_probs[np.arange(37), y].mean())
    assert_close(toy_trainer(tmp_path / "ema", ema_decay=0.8).evaluate(), result)
    assert_close(
        toy_trainer(tmp_path / "ema").evaluate()["loss"],
        rows(tmp_path / "base", "eval")[-1]["loss"],
    )
