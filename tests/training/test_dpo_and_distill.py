"""The shipped objectives that have a frozen model."""

import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from drills.processes import losses, rows, saved_bytes, trainer
from ginrail import UsageError
from ginrail.config import load_config
from ginrail.core import transform
from ginrail.core.shards import moved
from ginrail.data import Batch
from ginrail.optim import SGD
from ginrail.runs.state import companion_prefix
from ginrail.training import DPO, Companion, Distill, LoRA, Trainer
from ginrail_models import DecoderLM, ReformerLM
from support import pretrained, samples
from support.checks import assert_close, random_like
from support.commands import command
from support.sandbox import oracle
from support.steps import random_state, stepped, steps_of

SMALL = DecoderLM(16, 16, 8, n_layers=1, n_heads=4)
TOKENS, TARGET = np.random.default_rng(0).integers(16, size=(2, 8, 8), dtype=np.int32)
DOCUMENTS = np.int32(1 + (np.arange(8) > 2 + np.arange(8)[:, None] % 2))
IS_REPLY = (np.arange(8) % 4 != 0) & (np.arange(8)[:, None] < 7)
MASK = np.float32(IS_REPLY & (DOCUMENTS == 2))
BATCH = Batch((TOKENS, DOCUMENTS), TARGET, MASK, {"rejected": IS_REPLY & (DOCUMENTS == 1)})


def test_distillation_is_numpy_s():
    teacher = replace(SMALL, d_model=8, vocab_size=20)
    steps = steps_of(SMALL, BATCH, objective=Distill("run", 2.0, 0.25, teacher), loss_chunk_size=24)
    variables = replace(x := steps.shapes.variables, params=random_like(x.params))

    def logits(model, prefix):
        own = replace(variables, params=moved(variables.params, prefix, ""))
        return np.asarray(jax.jit(transform(model).apply)(own, None, *BATCH.inputs)[0], float)

    ours, theirs = logits(SMALL, ""), logits(teacher, companion_prefix("teacher"))
    p, q = log_softmax(theirs[..., :16] / 2, -1), log_softmax(ours / 2, -1)
    kl = np.average((np.exp(p) * (p - q)).sum(-1), weights=MASK)
    picked = np.take_along_axis(log_softmax(ours, -1), TARGET[..., None], -1)[..., 0]
    nats = -np.average(picked, weights=MASK)
    expected = {"kl": kl, "cross_entropy": nats, "loss": 0.75 * 4 * kl + 0.25 * nats}
    assert kl > 0.01 and steps.evaluate(variables, 0, [BATCH]) == pytest.approx(expected, abs=1e-5)


OBJECTIVES = {
    "dpo": {"objective": DPO(1.0), "lora": LoRA("*/up", rank=2)},
    "distill": {"objective": Distill("run", model=replace(SMALL, d_model=8))},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_mesh_gives_the_steps_of_one_device(devices, name):
    def run(count, **layout):
        devices(count)
        steps = steps_of(SMALL, BATCH, optimizer=SGD(0.5), **OBJECTIVES[name], **layout)
        outputs, state = stepped(steps, BATCH, state=random_state(steps, BATCH))
        assert not steps.traced.poolings and outputs[1].loss < outputs[0].loss - 1e-3
        return [(x.loss, x.gradient_norm) for x in outputs], jax.device_get(state.variables.params)

    mesh = {"sharded": True, "sequence_parallel": 2, "tensor_parallel": 2, "microbatches": 2}
    assert_close(run(4, loss_chunk_size=4, **mesh), run(1), 1e-4)


@pytest.mark.slow
def test_a_reformer_learns_from_a_run_of_any_model_and_resumes_without_it(tmp_path, monkeypatch):
    monkeypatch.chdir(samples.write_all(tmp_path))
    usual = ["--data=text.txt", *trainer(eval_examples=8, log_every=1, checkpoint_every=10)]
    local = ["--gin.DecoderLM.attention=@LocalAttention()", "--gin.LocalAttention.window=5"]
    command(
        "train", "--config=decoder_tiny.gin", *local, *usual, "--gin.STEPS=20", "--output_dir=t"
    )
    load_config("t/config.gin")
    teacher = Trainer().model

    # The student's own LocalAttention has another window, and dropout.
    flags = ["--gin.Trainer.objective=@Distill()", "--gin.Distill.teacher=t", "--gin.STEPS=20"]
    command("train", "--config=reformer_tiny.gin", *usual, *flags, "--output_dir=run")
    first, *_, last = rows(tmp_path / "run")
    assert last["kl"] < first["kl"] / 3
    expected = losses(tmp_path / "run"), saved_bytes(tmp_path / "run", 20)
    shutil.rmtree("run/checkpoints/20")
    shutil.rmtree("t")
    command("train", "--config=run/config.gin", "--output_dir=run")
    assert (losses(tmp_path / "run"), saved_bytes(tmp_path / "run", 20)) == expected
    assert Trainer().objective.model == teacher and isinstance(Trainer().model, ReformerLM)
    with pytest.raises(UsageError, match="which has no weights"):
        load_config("reformer_tiny.gin", [x.removeprefix("--gin.") for x in flags])


@pytest.mark.slow
@pytest.mark.oracle
@pytest.mark.parametrize("is_plain", [False, True])
def test_ten_steps_of_dpo_give_trl_s_losses(tmp_path, is_plain):
    trl, datasets = oracle("trl"), oracle("datasets")
    base = pretrained.write_llama(tmp_path / "base", architectures=["LlamaForCausalLM"])
    (data := tmp_path / "data").mkdir()
    pairs = pretrained.write_pairs(data / "train.jsonl", 4)
    (data / "valid.jsonl").write_text('{"prompt": "a", "chosen": " b", "rejected": " c"}')
    flags = [f"--gin.BASE={base}", f"--data={data}", f"--gin.Preferences.plain={is_plain}"]
    flags += ["--gin.AdamW.learning_rate=0.01", "--gin.STEPS=10"]
    flags += trainer(batch_size=4, log_every=1, lora=None, schedule=None)
    command("train", "--config=dpo.gin", *flags, f"--output_dir={tmp_path}/run")

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    chats = [{k: [{"role": roles[k], "content": x}] for k, x in row.items()} for row in pairs]
    options = {"max_steps": 10, "per_device_train_batch_size": 4, "logging_steps": 1}
    options |= {"learning_rate": 0.01, "lr_scheduler_type": "constant", "save_strategy": "no"}
    config = trl.DPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to=[], **options)
    given = datasets.Dataset.from_list(pairs if is_plain else chats)
    (theirs := trl.DPOTrainer(str(tmp_path / "base"), args=config, train_dataset=given)).train()

    names = {"loss": "loss", "margin": "rewards/margins", "pair_accuracy": "rewards/accuracies"}
    ours = [[row[k] for k in names] for row in rows(tmp_path / "run")][:10]
    expected = [[row[k] for k in names.values()] for row in theirs.state.log_history[:10]]
    print(f"The losses differ by {np.abs(np.subtract(ours, expected))[:, 0].max():.1e}.")
    # The first margins are 0, but for rounding.
    assert ours[-1][0] < 0.4 and np.allclose(ours[1:], expected[1:], 0, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["dpo.gin", "reward_model.gin"])
def test_pairs_are_counted_as_examples_and_not_as_tokens(tmp_path, config):
    pretrained.write_pairs(data := tmp_path / "pairs.jsonl", 20)
    flags = [f"--gin.BASE={pretrained.write_llama(tmp_path / 'base')}", f"--data={data}"]
    flags += ["--gin.STEPS=2", *trainer(batch_size=4, log_every=1)]
    command("train", f"--config={config}", *flags, f"--output_dir={tmp_path}/run")
    found = [(x["examples_seen"], x.get("tokens_seen")) for x in rows(tmp_path / "run")]
    assert found == [(4, None), (8, None)]


@pytest.mark.slow
def test_frozen_bfloat16_keeps_a_tuning_that_is_finer_than_its_steps(tmp_path):
    pretrained.write_pairs(data := tmp_path / "pairs.jsonl", 20)
    tuned = {k: np.full_like(x, 1 + 2**-9) for k, x in pretrained.tensors().items()}
    flags = [f"--gin.BASE={pretrained.write_llama(tmp_path / 'base', tuned)}", f"--data={data}"]
    run = str(tmp_path / "run")
    command("train", "--config=dpo.gin", *flags, "--gin.STEPS=1", f"--output_dir={run}")

    bindings = [f"Trainer.init_from='{run}'", "Trainer.frozen_precision='bfloat16'"]
    load_config(f"{run}/config.gin", [*bindings, "Trainer.sharded=True"])
    objective = DPO(reference=Companion(init_from=run))
    given = Trainer(output_dir=tmp_path / "next", objective=objective).preflight().given.params
    for prefix in ("", companion_prefix("reference")):
        table = np.asarray(given[f"{prefix}embedding/table"], float)
        assert set(table.flat) == {1, 1 + 2**-7}
        assert table.mean() - 1 == pytest.approx(2**-9, rel=0.15)
