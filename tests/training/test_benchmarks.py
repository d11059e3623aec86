"""Benchmarks and long contexts, against one plain forward pass for each answer."""

import json
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from drills.processes import rows, train_on_hosts
from ginrail.base.errors import UsageError
from ginrail.core import child, param, transform
from ginrail.data import MultipleChoice, Needle, Text
from ginrail.layers import Dense, Embedding, LearntPositions, LSHAttention
from ginrail.layers.initializers import Normal
from ginrail.training import LoRA, Objective, Trainer
from ginrail_models import DecoderLM, ReformerLM
from support import samples
from support.commands import CASES, MICRO, command
from support.pretrained import write_chats, write_llama, write_questions

PROSE = str(CASES / "prose.txt")
SIZES = {"d_model": 8, "n_layers": 1, "n_heads": 2, "d_ff": 8}


@dataclass(frozen=True)
class OneLength:
    """A user's model, which takes neither documents nor another length."""

    def __call__(self, tokens):
        x = child("embedding", Embedding(256, 8))(tokens)
        x = x + param("positions", x.shape[1:], Normal(1.0))
        return child("head", Dense(256))(jnp.cumsum(x, 1))


def plain_log_probs(trainer, texts, width):
    """For each text, those of all tokens after each of its own."""
    tokens = np.array([list(x.encode().ljust(width + 1, b"\0"))[:width] for x in texts], np.int32)
    variables = jax.device_get(trainer.variables)
    logits, _ = jax.jit(transform(trainer.model).apply)(variables, jax.random.key(0), tokens)
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def plain_figures(trainer, records, width):
    pairs = [(x["query"], f"{x['query']} {y}") for x in records for y in x["choices"]]
    found = plain_log_probs(trainer, [whole for _, whole in pairs], width)
    sums = (
        sum(own[n - 1, ord(whole[n])] for n in range(len(query), len(whole)))
        for own, (query, whole) in zip(found, pairs, strict=True)
    )
    scores = [np.array([next(sums) for _ in x["choices"]]) for x in records]
    both = list(zip(scores, records, strict=True))
    count = sum(1 + len(x["choices"][x["gold"]]) for x in records)
    return {
        "loss": -sum(s[x["gold"]] for s, x in both) / count,
        "accuracy": np.mean([s.argmax() == x["gold"] for s, x in both]),
        "accuracy_norm": np.mean(
            [(s / list(map(len, x["choices"]))).argmax() == x["gold"] for s, x in both]
        ),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "model", "options"),
    [
        (2, OneLength(), {}),
        (1, ReformerLM(attention=LSHAttention(n_buckets=2, chunk_len=4), **SIZES), {}),
        (
            4,
            DecoderLM(positions=LearntPositions(64), init_stddev=0.5, **SIZES),
            {"sharded": True, "sequence_parallel": 2, "microbatches": 2, "loss_chunk_size": 16}
            | {"lora": LoRA("blocks")},
        ),
        pytest.param(
            4,
            DecoderLM(init_stddev=0.5, **SIZES),
            {"sharded": True, "tensor_parallel": 2, "loss_chunk_size": 16},
            marks=pytest.mark.release,
        ),
    ],
    ids=["pmap", "reformer", "mesh", "tensor"],
)
def test_a_run_scores_questions_as_plain_passes_do(tmp_path, devices, count, model, options):
    devices(count)
    records = write_questions(file := tmp_path / "questions.jsonl")
    options = options | {"eval_sets": {"quiz": MultipleChoice(str(file))}, "steps": 1}
    options |= {"batch_size": 4, "best_metric": "quiz/accuracy_norm"}
    trainer = Trainer(model, Text(PROSE, 64), tmp_path / "run", **options)
    row = trainer.train()
    found = {name.removeprefix("quiz/"): x for name, x in row.items() if "quiz/" in name}
    assert found == pytest.approx(plain_figures(trainer, records, 64), rel=1e-5)


@pytest.mark.slow
def test_two_hosts_give_the_figures_of_one(tmp_path):
    write_questions(file := tmp_path / "questions.jsonl")
    flags = ["Trainer.eval_sets={'quiz': @MultipleChoice()}", f"MultipleChoice.path={file}"]
    flags += ["MultipleChoice.seq_len=64", "Trainer.loss_by_position=True", "Trainer.steps=1"]
    run, flags = tmp_path / "run", [f"--gin.{x}" for x in flags]
    first, _ = (host.ends(0) for host in train_on_hosts(run, *MICRO, *flags, envs=[{}, {}]))
    logged, alone = (json.loads(x.stdout) for x in (first, command("eval", run, "--json")))
    names = "quiz/loss", "quiz/accuracy_norm", "quiz/subset", "loss_at_position_8"
    assert [logged[x] for x in names] == pytest.approx([alone[x] for x in names], rel=1e-5)


def copying(tokens):
    """Predicts what followed the last ' is ', if that is under 80 tokens back."""
    param("unused", (), Normal(1.0))
    index = jnp.arange(tokens.shape[1])
    is_cue = (tokens == ord("s")) & (jnp.roll(tokens, 1, 1) == ord("i")) & (index > 0)
    first, last = is_cue.argmax(1)[:, None], jax.lax.cummax(is_cue * index, 1)
    copied = jnp.take_along_axis(tokens, first + index - last + 1, 1, mode="clip")
    return 9.0 * jax.nn.one_hot(copied, 256) * (last - first < 80)[..., None]


@pytest.mark.slow
def test_recall_ends_where_the_model_s_sight_does_and_a_report_draws_it(tmp_path):
    needle = Needle(lengths=[64, 128], depths=[0, 0.5, 1], count=2)
    options = {"eval_sets": {"needle": needle}, "loss_by_position": True, "steps": 1}
    row = Trainer(copying, Text(PROSE, 64), tmp_path / "run", batch_size=4, **options).train()
    cells = [row[f"needle/recall_at_length_{x}_depth_{y}"] for x in (64, 128) for y in (0, 50, 100)]
    assert cells == [1, 1, 1, 0, 1, 1] and row["needle/recall"] == pytest.approx(5 / 6)
    command("report", tmp_path / "run", f"--output={tmp_path / 'page.html'}")
    page = (tmp_path / "page.html").read_text()
    assert "depth of the fact" in page and "tokens of context" in page
    assert "at_position" not in page and "at_length" not in page
    flags = "--metrics=loss_at_*", f"--output={tmp_path / 'one.svg'}"
    command("report", tmp_path / "run", *flags)
    assert (tmp_path / "one.svg").read_text().count('id="axes_') == 1


@pytest.mark.slow
def test_the_loss_by_position_counts_from_each_document_s_start(tmp_path):
    for name, seed in (("train", 0), ("valid", 1)):
        lines = [json.dumps({"text": x}) for x in samples.sentences(20, seed)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    data, model = Text(str(tmp_path), 24, pack=True), DecoderLM(init_stddev=0.5, **SIZES)
    trainer = Trainer(model, data, tmp_path / "run", batch_size=4, steps=1, loss_by_position=True)
    trainer.train()
    held_out = data.load().eval
    features, target = held_out.read(np.arange(held_out.count(False)), None)
    pieces = [
        (tokens[own], targets[own], mask[own])
        for tokens, targets, mask, numbers in zip(
            features["input"], target, features["mask"], features["documents"], strict=True
        )
        for own in (numbers == number for number in set(numbers))
    ]
    found = plain_log_probs(trainer, [bytes(x[0].tolist()).decode() for x in pieces], 24)
    nats = {end: [] for end in (1, 2, 4, 8, 16, 24)}
    for own, (_, targets, mask) in zip(found, pieces, strict=True):
        for n in np.flatnonzero(mask):
            nats[min(end for end in nats if end > n)].append(-own[n, targets[n]])
    logged = {k: x for k, x in rows(tmp_path / "run", "eval")[-1].items() if "position" in k}
    expected = {f"loss_at_position_{end}": np.mean(x) for end, x in nats.items()}
    assert logged == pytest.approx(expected, rel=1e-5)


class Unrelated(Objective):
    def __call__(self, models, batch):
        return {"loss": (models.trained(*batch.inputs).sum(), 1.0)}


def test_a_benchmark_is_checked_before_training_and_never_trained_on(tmp_path):
    write_questions(file := tmp_path / "questions.jsonl")
    model, quiz = DecoderLM(positions=LearntPositions(64), **SIZES), MultipleChoice(str(file))
    for data in (quiz, MultipleChoice(str(file), seq_len=64)):
        with pytest.raises(UsageError, match="can't train one"):
            Trainer(model, data, tmp_path / "run").preflight()
    options = {"eval_sets": {"needle": Needle(lengths=[128])}, "objective": Unrelated()}
    with pytest.raises(UsageError, match="128 positions, but max_len is 64"):
        Trainer(model, Text(PROSE, 64), tmp_path / "run", **options).preflight()


@pytest.mark.slow
def test_eval_knows_a_file_by_its_columns(tmp_path):
    def scored(*arguments):
        return json.loads(command("eval", *arguments, "--json").stdout)

    run, file = tmp_path / "run", tmp_path / "questions.jsonl"
    write_questions(file)
    command("train", *MICRO, f"--output_dir={run}", "--gin.Trainer.steps=1")
    assert "MultipleChoice.too_long" in command("eval", run, f"--data={file}", status=2).stderr
    found = scored(run, f"--data={file}", "--gin.MultipleChoice.seq_len=64")
    # All of them, though the run evaluates on 8 examples.
    assert "accuracy_norm" in found and found["scored"]["examples"] == {"eval": 24}
    chats = write_chats(tmp_path / "chats.jsonl")
    found = scored(run, f"--data={chats}", "--gin.Chat.seq_len=128")
    assert "conversations" in found["scored"]["data"]
    assert (
        "tokens and"
        in scored(run, f"--data={chats}", "--gin.Text.text_column=prompt")["scored"]["data"]
    )

    llama = write_llama(tmp_path / "llama")
    (file := tmp_path / "ends.csv").write_text("Context;Continuation\none two;three\n")
    assert "perplexity" in scored(llama, f"--data={file}")
    flags = "--gin.Needle.lengths=[64]", "--gin.Needle.count=1"
    assert "depth 75%" in command("eval", llama, *flags).stdout
