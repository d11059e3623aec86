"""GRPO, its rewards and its prompts."""

import importlib
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.numpy

from drills.processes import (
    REWARDED,
    rows,
    saved_bytes,
    saved_steps,
    train_on_hosts,
    trainer,
    write_prompts,
)
from ginrail import UsageError
from ginrail.config import load_config
from ginrail.core import transform
from ginrail.data import Batch, Bytes, HostShard, Prompts
from ginrail.data.loading.batches import evaluation_batches
from ginrail.data.tokenizers import END
from ginrail.decoding import Completion
from ginrail.inference import TrainedModel
from ginrail.layers import DotProductAttention, Experts, LearntPositions, LocalAttention
from ginrail.optim import SGD
from ginrail.training import GRPO, CurrentModel, LoRA, Trainer, exact_match, final_number
from ginrail.training.rewards import RewardFailure, rewarded
from ginrail.training.step.stacked import unstacked
from ginrail_models import DecoderLM
from support import pretrained
from support.checks import assert_close
from support.commands import command
from support.sandbox import oracle
from support.steps import random_state, stepped, steps_of

SMALL = DecoderLM(128, 16, 8, n_layers=2, n_heads=4, n_kv_heads=2)
DATA = Prompts("unread", 12)
PROMPTS = [b"1+1=", b"a", b"a long one", b"filler"]
# Those with a full stop end there. The third prompt leaves room for two tokens.
REPLIES = [b"2.", b".", b"222", b"bc.", b"b.", b"bcd", b"e.", b"efg", b"ef.", b"x.", b"y.", b"z."]


def length(reply, row):
    return len(reply)


class Scripted(CurrentModel):
    has_weights = True

    def sample(self, prompts, max_tokens, sampler):
        assert prompts == [list(x) for x in PROMPTS[:3] for _ in range(3)] + [[ord("f")]] * 3
        return [Completion(list(x.rstrip(b".")), END if b"." in x else None) for x in REPLIES]


def objective_and_batch(parts=1, **options):
    objective = GRPO([exact_match, length], 3, 3, [2.0, 0.5], **options)
    tokens = np.int32([list(x.ljust(11, b"\0")) for x in PROMPTS])
    records = np.array([json.dumps({"answer": x}) for x in (2, "b", "e")] + ["{}"])
    batch = Batch((tokens,), tokens, (tokens != 0) * [[1], [1], [1], [0]], {"row": records})
    batch = objective.prepare(batch, Scripted(transform(SMALL), DATA.spec, {}, parts))
    del batch.features["sample"]
    return objective, batch


def test_replies_are_rewarded_and_cut_where_the_context_ends():
    _, batch = objective_and_batch()
    assert batch.target[0, :6].tolist() == [*b"2", END, END, *b"222"]
    assert batch.target[2, :6].tolist() == [*b"e", END, *b"efef"]
    assert batch.mask.sum(1).tolist() == [6, 8, 6, 0]
    rewards = np.array([2.5, 0, 1.5])
    advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
    assert_close(batch.features["advantage"][0, :6], advantages.repeat([2, 1, 3]))
    expected = {"reward": [4, 5, 4.5], "reward/length": [4, 6, 5], "cut_short": [1, 1, 2]}
    for name, sums in expected.items():
        assert_close(3 * batch.features[name][:3], np.array(sums))


@pytest.mark.parametrize(
    ("reply", "answer", "is_right"),
    [
        ("She has $1,250.00.", "5 * 250 = <<5*250=1250>>1250\n#### 1,250", True),
        ("18, or rather 19", "#### 18", False),
        ("It is -3", -3, True),
        ("It is -3", 3, False),
        ("10-3", 3, True),
        ("1,2,3", "3", True),
        ("about .00001", 1e-5, True),
        ("no idea", 0, False),
    ],
)
def test_the_final_number_is_matched_by_its_value(reply, answer, is_right):
    assert final_number(reply, {"answer": answer}) == is_right


def test_an_exact_match_is_with_any_right_answer():
    found = [exact_match(x, {"gold": ["ab", 7]}, "gold") for x in (" ab\n", "7", "Ab", "a")]
    assert found == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda reply, row: 1 / 0, "ZeroDivisionError"),
        (lambda reply, row: float("nan"), "gives nan"),
        (lambda reply, row: None, "gives None"),
        (lambda reply, row: "1", "gives '1'"),
        (lambda reply, row: sys.exit(), "exits"),
        (lambda reply, row: re.match("(a+)+b", reply * 64), "takes over 0.05 s"),
        (exact_match, "exact_match fails .* no 'answer' in a record with: prompt"),
    ],
)
def test_whatever_goes_wrong_in_a_reward_is_told(reward, message):
    with pytest.raises(RewardFailure, match=message):
        rewarded(reward, "a", {"prompt": ""}, 0.05 if "takes" in message else 60)


def test_a_reward_is_given_up_on_any_thread():
    with ThreadPoolExecutor() as pool, pytest.raises(RewardFailure, match="takes over"):
        pool.submit(rewarded, lambda *_: time.sleep(5), "", {}, 0.01).result()


def test_prompts_of_any_layout_come_with_their_records(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    records = [{"question": "Hi", "answer": [1, "é"]}, {"messages": turns}, {"prompt": "x" * 99}]
    (tmp_path / "valid.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "train.jsonl").write_text('{"prompt": "HI", "answer": 0}\n{"prompt": "Other"}')

    def held_out(**options):
        splits = Prompts(str(tmp_path), 64, **options).load()
        (batch,) = evaluation_batches(splits.eval, "prompt", HostShard(2), None, ["row"])
        assert list(map(json.loads, batch.features["row"])) == records[:2]
        assert splits.train.count(True) == 1 and "valid.jsonl:3" in splits.notes[-1]
        pairs = zip(batch.inputs[0], batch.mask, strict=True)
        return ["".join(Bytes().open(b"").decode(x[mask != 0].tolist())) for x, mask in pairs]

    text, chat = held_out()
    assert text == chat == "User:\nHi\nAssistant:\n"
    assert held_out(plain=True) == ["Hi", chat]
    with pytest.raises(UsageError, match="leave no room for a reply within 4 tokens"):
        Prompts(str(tmp_path), 4).load()


WINDOWS = replace(SMALL, attention=[LocalAttention(3), DotProductAttention()], rotary=[True, False])
LEARNT = replace(SMALL, n_layers=1, positions=LearntPositions(12), rotary=False)


@pytest.mark.slow
@pytest.mark.parametrize("model", [pytest.param(WINDOWS, marks=pytest.mark.release), LEARNT])
def test_the_gradient_is_that_of_each_reply_alone_after_its_prompt(model):
    objective, batch = objective_and_batch(temperature=0.7)
    steps = steps_of(model, batch, DATA, objective=objective, optimizer=SGD(1.0, 0.0))
    state = random_state(steps, batch)
    first = jax.tree.map(np.array, unstacked(state.variables))
    _, state = stepped(steps, batch, 1, state)

    tokens, weights = np.zeros((9, 12), np.int32), np.zeros((9, 11))
    for n, reply in enumerate(REPLIES[:9]):
        own = list(PROMPTS[n // 3] + reply.replace(b".", bytes([END])))[:12]
        start = int((weights[n // 3 * 3 : n] != 0).sum())
        tokens[n, : len(own)] = own
        advantage = batch.features["advantage"][n // 3, start]
        weights[n, len(PROMPTS[n // 3]) - 1 : len(own) - 1] = advantage

    def loss(params):
        logits, _ = transform(model).apply(replace(first, params=params), None, tokens[:, :-1])
        picked = jax.nn.log_softmax(logits / 0.7) * jax.nn.one_hot(tokens[:, 1:], 128)
        return -(picked.sum(-1) * weights).sum() / 20

    moved = jax.tree.map(np.subtract, first.params, unstacked(state.variables).params)
    assert_close(moved, jax.jit(jax.grad(loss))(first.params))


NOISY = {"dropout": 0.1, "attention": DotProductAttention(dropout=0.2), "n_layers": 1}


@pytest.mark.slow
def test_chunks_change_nothing_without_a_reference():
    objective, batch = objective_and_batch(2, beta=0.0)

    def weights(**chunks):
        steps = steps_of(SMALL, batch, DATA, objective=objective, optimizer=SGD(0.1), **chunks)
        return stepped(steps, batch, 1, random_state(steps, batch))[1].variables.params

    assert_close(weights(loss_chunk_size=8), weights(), 1e-4)


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize(
    "model",
    [replace(SMALL, **NOISY), replace(LEARNT, **NOISY), replace(SMALL, feed_forward=Experts(4, 8))],
)
def test_a_mesh_gives_the_steps_of_one_device(devices, model):
    objective, batch = objective_and_batch(2, beta=0.5)
    options = {"objective": objective, "optimizer": SGD(0.1), "lora": LoRA("*/up", rank=2)}

    def run(count, **layout):
        devices(count)
        steps = steps_of(model, batch, DATA, **options, **layout)
        outputs, state = stepped(steps, batch, state=random_state(steps, batch))
        assert all(x.spans_devices for x in steps.traced.poolings)
        figures = [{k: x / weight for k, (x, weight) in own.totals.items()} for own in outputs]
        assert figures[1]["kl"] > 0 and figures[0]["reward"] == pytest.approx(1.5)
        return figures, [x.gradient_norm for x in outputs], jax.device_get(state.variables.params)

    mesh = {"sequence_parallel": 2, "microbatches": 1 if model.feed_forward else 2}
    divided = run(4, sharded=True, tensor_parallel=2, loss_chunk_size=8, **mesh)
    assert_close(divided, run(1), 1e-4)


REWARDS = """
import gin

calls = []


@gin.configurable
def vowels(reply, row):
    calls.append(reply)
    return float("inf") if len(calls) == calls[0] else sum(map(reply.count, "aeiou"))
"""


@pytest.mark.slow
def test_a_failing_reward_ends_the_run_saved_and_its_edit_is_a_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_rewards.py").write_text(REWARDS)
    (tmp_path / "my.gin").write_text("import my_rewards\nGRPO.reward = @vowels")
    flags = [REWARDED, "--config=my.gin", f"--data={write_prompts(tmp_path)}"]
    flags += trainer(steps=8, callbacks=[], checkpoint_every=100, eval_every=4, eval_examples=3)
    monkeypatch.syspath_prepend(tmp_path)
    calls = importlib.import_module("my_rewards").calls

    def train(folder, failing=0, status=0):
        calls[:] = [failing]
        return command("train", *flags, "--json", f"--output_dir={folder}", status=status).stderr

    train("unbroken")
    # In the third step, and then in the evaluation after the fourth.
    for step, call in [(2, 2 * 16 + 5), (4, 2 * 16 + 5)]:
        said = train("run", call, status=2)
        assert re.search(f"vowels fails .* gives inf.*Step {step} is saved", said, re.S)
        assert saved_steps(tmp_path / "run")[-1] == step
    (tmp_path / "my_rewards.py").write_text(REWARDS.replace("aeiou", "aeiouy"))
    assert "my_rewards.py changes the reward" in train("run", status=2)
    (tmp_path / "my_rewards.py").write_text(REWARDS)
    train("run")
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    assert saved_bytes(run, 8) == saved_bytes(unbroken, 8)
    assert rows(run, "eval") == rows(unbroken, "eval")
    assert [x["tokens_seen"] for x in rows(run)] == [x["tokens_seen"] for x in rows(unbroken)]
    last = rows(run, "eval")[-1]
    assert last["loss"] == -last["reward"] < 0
    assert "Reward: " in (run / "samples/8-rollout_2.txt").read_text()
    assert not (run / "samples/8-rollout_3.txt").exists()
    scored = json.loads(command("eval", "run", "--json").stdout)
    assert scored["reward"] == pytest.approx(last["reward"])
    assert '"answer"' in command("batch", "run", "--step=2").stdout


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize("sharded", [False, True])
def test_two_hosts_draw_one_device_s_replies_and_stop_together(tmp_path, sharded):
    flags = [REWARDED, f"--data={write_prompts(tmp_path)}", *trainer(steps=4, eval_every=2)]
    run, alone, envs = tmp_path / "run", tmp_path / "alone", [{}, {"FAULT": "reward@3"}]
    for host in train_on_hosts(run, *flags, *trainer(sharded=sharded), envs=envs):
        assert "The reward letters fails" in host.ends(2).stderr
    assert saved_steps(run)[-1] == 3
    for folder in (run, alone):
        command("train", *flags, "--json", f"--output_dir={folder}")
    for split, name in [("train", "reward"), ("train", "gradient_norm"), ("eval", "reward")]:
        assert_close(*([x[name] for x in rows(folder, split)] for folder in (run, alone)), 1e-4)


@pytest.mark.slow
@pytest.mark.oracle
def test_two_steps_on_the_same_rollouts_move_the_weights_as_trl_s_do(tmp_path):
    trl, datasets, torch = oracle("trl"), oracle("datasets"), oracle("torch")
    first = pretrained.tensors()
    first["model.embed_tokens.weight"][END] *= 8  # So that some replies end early.
    base = pretrained.write_llama(tmp_path / "base", first, architectures=["LlamaForCausalLM"])
    records = []

    def count(reply, row):
        records.append(row)
        return reply.count("e")

    flags = [f"BASE = '{base}'", f"Prompts.path = '{write_prompts(tmp_path)}'"]
    load_config("grpo.gin", flags)
    objective = GRPO([count, lambda x, _: " " in x], 4, 6, [1.0, 0.3], 0.8, beta=0.5)
    options = {"lora": None, "schedule": None, "clip_norm": None, "batch_size": 3, "steps": 3}
    ours = Trainer(
        output_dir=tmp_path / "run", objective=objective, optimizer=SGD(0.5, 0), **options
    )
    with ours.open() as run:
        records.clear()
        batches = [run.advance(1) and run.batch for _ in range(2)]
    TrainedModel(ours).export(tmp_path / "hf", "hf", dtype="float32")

    def generate(input_ids, **_):
        """Our replies. The prompts, rewards, masks and advantages are TRL's own."""
        batch = batches.pop(0)
        places = batch.features["paths"].swapaxes(1, 2) - batch.inputs[0].shape[1]
        replies = [batch.target[row, x[x >= 0]] for row in range(3) for x in places[row]]
        assert len({*map(len, replies)}) > 1
        padded = np.array([np.pad(x, (0, 6 - len(x))) for x in replies])
        return torch.cat([input_ids, torch.tensor(padded)], 1)

    def theirs_of(reward):
        return lambda completions, **_: [float(reward(x[0]["content"], {})) for x in completions]

    chats = [{"prompt": [{"role": "user", "content": x["prompt"]}]} for x in records[::4]]
    options = {"max_steps": 2, "per_device_train_batch_size": 12, "shuffle_dataset": False}
    options |= {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant"}
    options |= {"num_generations": 4, "max_completion_length": 6, "temperature": 0.8, "beta": 0.5}
    options |= {"reward_weights": [1.0, 0.3], "max_grad_norm": 0, "save_strategy": "no"}
    config = trl.GRPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to=[], **options)
    given, rewards = datasets.Dataset.from_list(chats), list(map(theirs_of, objective.reward))
    theirs = trl.GRPOTrainer(str(tmp_path / "base"), rewards, config, given)
    theirs.model.generate = generate
    theirs.train()

    found = safetensors.numpy.load_file(tmp_path / "hf/model.safetensors")
    expected = {name: theirs.model.state_dict()[name].numpy() for name in first}
    norm = np.linalg.norm
    gap = max(norm(found[k] - x) / norm(x - first[k]) for k, x in expected.items())
    print(f"The updates differ by at most {gap:.1e} of their norm.")
    assert not batches and gap < 1e-3
