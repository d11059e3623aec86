"""Objectives, their companions and their turn before the step, in whole runs."""

import shutil
from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest

from drills.processes import losses, rows, saved_arrays, saved_bytes
from ginrail import UsageError
from ginrail.core import child, transform
from ginrail.data import Arrays, Batch, DataSpec, PretrainedTokenizer, Splits, Text
from ginrail.inference import TrainedModel, load
from ginrail.layers import Dense
from ginrail.optim import SGD
from ginrail.training import (
    Companion,
    LoRA,
    Objective,
    PretrainedLM,
    Trainer,
    cross_entropy,
    squared_error,
)
from ginrail_models import MLP, DecoderLM
from support import samples
from support.checks import assert_close
from support.objectives import Distill, Prefer, mean_of
from support.pretrained import write_llama
from support.toys import Stack, first_params, points, toy_trainer

LINEAR = MLP(n_classes=3, widths=[])
SMALL = DecoderLM(16, 8, 8, n_layers=1, n_heads=2, init_stddev=0.3)


class Pairs:
    """One batch, with features besides its input."""

    spec = DataSpec(length=8)
    tokens = np.random.default_rng(0).integers(16, size=(3, 4, 6), dtype=np.int32)

    def load(self, kept=None):
        return Splits(self, self, "input", "1", "pairs")

    def shuffled(self, shard, seed, epoch, skip):
        return [] if skip else self.in_order(shard, None)

    def in_order(self, shard, limit):
        x, chosen, rejected = self.tokens[:, shard.rows]
        words = np.array(list("abcd"))[shard.rows]
        return [({"input": x, "rejected": rejected, "word": words}, chosen)]


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


class Plain(Objective):
    def __call__(self, models, batch):
        return {"loss": cross_entropy(models.trained(*batch.inputs), batch.target, batch.mask)}


def test_the_default_objective_written_out_gives_the_same_run(tmp_path):
    expected = toy_trainer(tmp_path / "default").train()
    assert toy_trainer(tmp_path / "own", objective=Plain()).train() == pytest.approx(expected)
    assert saved_bytes(tmp_path / "own", 10) == saved_bytes(tmp_path / "default", 10)


def test_a_student_takes_numpy_s_step_towards_a_teacher_that_is_stored_once(tmp_path):
    teacher = toy_trainer(tmp_path / "teacher", ema_decay=0.5)
    teacher.train()
    x, y = points(8)
    targets = softmax(np.asarray(transform(teacher.model).apply(teacher.variables, None, x)[0]))
    objective = Distill(Companion(teacher.model, str(tmp_path / "teacher")))

    def student(name, steps):
        options = {"optimizer": SGD(1.0, 0.0), "schedule": None, "checkpoint_every": 1}
        options |= {"model": LINEAR, "data": Arrays((x, y), points(5, 2)), "objective": objective}
        return toy_trainer(tmp_path / name, steps=steps, **options)

    before = first_params(student("student", 1))
    (trainer := student("student", 1)).train()
    ours = softmax(x @ before["head/kernel"] + before["head/bias"])
    expected = before["head/kernel"] - x.T @ (ours - targets) / 8
    assert_close(
        trainer.variables.params,
        before
        | {"head/kernel": expected, "head/bias": before["head/bias"] - (ours - targets).mean(0)},
    )
    assert rows(tmp_path / "student")[0]["kl"] == pytest.approx(
        (targets * np.log(targets / ours)).sum(1).mean(), abs=1e-5
    )

    expected = student("unbroken", 3).train()
    shutil.rmtree(tmp_path / "teacher")
    assert student("student", 3).train() == expected and "accuracy" in expected
    assert student("student", 3).evaluate() == pytest.approx(expected)
    assert len(list(tmp_path.glob("student/checkpoints/frozen-*"))) == 1
    TrainedModel(student("student", 3)).export(tmp_path / "export")
    assert b"teacher" not in (tmp_path / "export/weights.safetensors").read_bytes()
    with pytest.raises(UsageError, match="lacks the objective's companions"):
        student("export", 3).evaluate()


@pytest.mark.parametrize("lora", [None, LoRA(rank=2)])
def test_the_reference_is_the_model_as_it_began(tmp_path, lora):
    options = {"objective": Prefer(), "lora": lora, "batch_size": 4, "steps": 3, "log_every": 1}
    trainer = Trainer(Stack(dropout=None), Pairs(), tmp_path, SGD(0.3, 0.0), **options)
    with trainer.open() as run:
        x, chosen, rejected = Pairs.tokens

        def lead():
            scores = np.log(softmax(run.model.predict(x)))
            picked = [np.take_along_axis(scores, y[..., None], -1) for y in (chosen, rejected)]
            return (picked[0] - picked[1]).sum((1, 2))

        first = lead()
        run.advance(2)
        margin = lead() - first
        run.advance()
    start, _, last = rows(tmp_path)
    assert start["loss"] == pytest.approx(np.log(2), abs=1e-5) and margin.mean() > 0.1
    assert last["loss"] == pytest.approx(np.log1p(np.exp(-margin)).mean(), abs=1e-4)
    assert any("reference" in name for name in saved_arrays(tmp_path, 3)) == (lora is None)


class Rollouts(Objective):
    """Learns from its own samples."""

    features = ("word",)

    def __init__(self):
        self.seen = []

    def prepare(self, batch, model):
        assert batch.features["word"].tolist() == list("abcd")
        prompts = np.repeat(batch.inputs[0][:, :2], 2, 0)
        drawn = np.reshape([x.tokens for x in model.sample(prompts, 6)], (4, 2, 6))
        self.seen.append(drawn)
        likeliest = model.predict(*batch.inputs).argmax(-1)
        return batch._replace(target=drawn[:, 0], features={"likeliest": likeliest})

    def __call__(self, models, batch):
        is_likeliest = models.trained(*batch.inputs).argmax(-1) == batch.features["likeliest"]
        return {
            "loss": mean_of(-models.trained.log_probs(batch.inputs, batch.target), batch.mask),
            "agreement": mean_of(is_likeliest, batch.mask),
        }


@pytest.mark.slow
def test_prepare_has_the_weights_of_its_step_and_noise_that_a_resume_repeats(tmp_path):
    def trained(name, steps):
        options = {"objective": Rollouts(), "batch_size": 4, "steps": steps, "log_every": 1}
        Trainer(SMALL, Pairs(), tmp_path / name, SGD(1.0, 0.0), **options).train()
        return options["objective"].seen

    *_, first, second, _ = trained("unbroken", 2)
    assert (first != second).any() and (first[:, 0] != first[:, 1]).any()
    assert [row["agreement"] for row in rows(tmp_path / "unbroken")] == [1, 1]
    trained("resumed", 1)
    assert np.array_equal(trained("resumed", 2)[-2], second)


@dataclass(frozen=True)
class Classifier:
    body: PretrainedLM

    def __call__(self, tokens):
        return child("head", Dense(2))(child("body", self.body).hidden_states(tokens)[:, -1])


@pytest.mark.slow
def test_a_pretrained_model_is_a_body_and_a_teacher_with_its_own_weights(tmp_path):
    name = write_llama(tmp_path / "llama")
    base, tokens = load(name), np.arange(32, dtype=np.int32).reshape(8, 4)
    data = Arrays((tokens, tokens[:, 0] % 2))

    def tuning(steps):
        model = Classifier(PretrainedLM(name))
        return Trainer(model, data, tmp_path / "run", batch_size=8, steps=steps, frozen="body")

    (trainer := tuning(1)).train()
    params, table = trainer.variables.params, base.variables.params["embedding/table"]
    hidden = np.linalg.lstsq(table, base.predict(tokens)[:, -1].T)[0].T  # The head is tied.
    expected = hidden @ params["head/kernel"] + params["head/bias"]
    assert_close(TrainedModel(trainer).predict(tokens), expected, 1e-4)

    (tmp_path / "text").write_text("\n".join(samples.sentences(50)))
    text = Text(str(tmp_path / "text"), 8, tokenizer=PretrainedTokenizer(name))
    options = {"objective": Distill(PretrainedLM(name)), "batch_size": 4}
    student = replace(SMALL, vocab_size=300)
    with Trainer(student, text, tmp_path / "student", **options).open() as run:
        batch = Batch((tokens[:4],), tokens[:4], np.ones((4, 4), np.float32))
        nats = -(softmax(base.predict(tokens[:4])) * np.log(softmax(run.model.predict(tokens[:4]))))
        assert run.score(batch)["loss"] == pytest.approx(nats.sum(-1).mean(), abs=1e-4)
    with pytest.raises(UsageError, match="was trained with another tokenizer"):
        Trainer(student, Text(str(tmp_path / "text"), 8), tmp_path / "bytes", **options).train()

    shutil.rmtree(tmp_path / "llama")
    tuning(2).train()
    assert [step for step, _ in losses(tmp_path / "run")] == [1, 2]


@pytest.mark.slow
def test_a_student_s_tokenizer_is_never_replaced_by_its_teacher_s(tmp_path):
    name, model = write_llama(tmp_path / "llama"), replace(SMALL, vocab_size=310)
    (tmp_path / "text").write_text("\n".join(samples.sentences(50)))
    teaching = Distill(Companion(init_from=str(tmp_path / "teacher")))

    def train(folder, tokenizer, **options):
        text = Text(str(tmp_path / "text"), 8, tokenizer=tokenizer)
        Trainer(model, text, tmp_path / folder, batch_size=4, steps=1, **options).train()

    train("teacher", PretrainedTokenizer(name))
    with pytest.raises(UsageError, match=r"with PretrainedTokenizer\.chat_template = None"):
        train("other", PretrainedTokenizer(name, "chatml"), objective=teaching)
    copy = shutil.copytree(tmp_path / "llama", tmp_path / "copy")
    train("same", PretrainedTokenizer(str(copy)), objective=teaching)
    assert len(losses(tmp_path / "same")) == 1


class Returning(Objective):
    def __init__(self, totals=None, batch=None):
        self.totals, self.batch = totals, batch

    def prepare(self, batch, model):
        return self.batch(batch) if self.batch else batch

    def __call__(self, models, batch):
        return self.totals(models, batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": Distill(Companion(LINEAR))}, "'teacher' has no weights for 'head/bias'"),
        ({"objective": Distill(Companion(None, "nowhere"))}, "init_from is nowhere, which has no"),
        ({"objective": Prefer()}, "reads the feature 'rejected', but the data has input"),
        ({"objective": Plain(), "loss": squared_error}, "Trainer.loss has no effect"),
        ({"objective": cross_entropy}, "must subclass"),
        ({"objective": Objective()}, "has no __call__"),
        ({"objective": Returning(lambda *_: 1.0)}, "must return a dict"),
        ({"objective": Returning(lambda *_: {"loss": 1.0})}, "must return two scalars"),
        ({"objective": Returning(lambda models, _: models["x"])}, "no companion 'x'"),
        ({"objective": Returning(batch=lambda _: None)}, "must return a Batch"),
        (
            {"objective": Returning(batch=lambda x: jax.tree.map(lambda y: y[:2], x))},
            "was given 8 rows",
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        toy_trainer(tmp_path, **options).preflight()


def test_a_teacher_must_be_the_model_that_its_run_trained(tmp_path, toy_run):
    def preflight(**changes):
        teacher = Companion(replace(toy_trainer(toy_run).model, **changes), str(toy_run))
        return toy_trainer(tmp_path / "student", objective=Distill(teacher)).preflight()

    assert f"{toy_run} at step 10" in preflight(dropout=0.3).origins[0]
    with pytest.raises(UsageError, match="activation: 'relu' -> 'silu'"):
        preflight(activation="silu")
