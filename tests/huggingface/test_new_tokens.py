"""Tokens that a pretrained model never saw: adding them, and training their rows under LoRA."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer

from drills.processes import losses, saved_arrays, saved_bytes, trainer
from ginrail import UsageError
from ginrail.checks.plan import steps_for
from ginrail.config import load_config
from ginrail.core import transform
from ginrail.data import Batch, Chat, Mixture, PretrainedTokenizer, Text
from ginrail.data.tokenizers import chat_tokens
from ginrail.decoding import Sampler
from ginrail.inference import load
from ginrail.layers import lora
from ginrail.optim import SGD
from ginrail.training import DPO, LoRA, PretrainedLM, Trainer
from ginrail.training.options import Options
from ginrail.training.step.options import StepOptions
from ginrail.training.step.scored import Scored
from ginrail_models import DecoderLM
from support import samples, tiny_tokenizers
from support.checks import assert_close, random_like
from support.commands import command
from support.pretrained import tensors, write_llama, write_pairs
from support.sandbox import oracle
from support.steps import random_state, stepped

CHATML = "PretrainedTokenizer.chat_template='chatml'"
HELLO = [{"role": "user", "content": "one two"}]
TOKENS = np.int32([[300, 5, 301, 7, 299, 301]])
# Rows of one length, so that adapters can make any token the likeliest.
_ROWS = np.float32(np.random.default_rng(1).normal(size=(2, 300, 8)))
TABLE, HEAD = _ROWS / np.linalg.norm(_ROWS, axis=-1, keepdims=True)
GREEDY = Sampler(0)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_base(tied=True):
    """Its tokenizer fills its table."""
    arrays = tensors() | ({} if tied else {"lm_head.weight": HEAD})
    arrays |= {"model.embed_tokens.weight": TABLE, "model.norm.weight": np.full(8, 4, np.float32)}
    name = write_llama(Path("base").resolve(), arrays, tie_word_embeddings=tied, eos_token_id=1)
    tokenizer = Tokenizer.from_file("base/tokenizer.json")
    tokenizer.add_tokens([f"<{n}>" for n in range(tokenizer.get_vocab_size(), 300)])
    tokenizer.save("base/tokenizer.json")
    return name


@pytest.mark.parametrize("kind", ["tokenizer.json", "tokenizer.model"])
def test_added_tokens_follow_the_old_which_keep_their_ids(kind):
    write_base() if kind.endswith("json") else Path("base").mkdir()
    if kind.endswith("model"):
        tiny_tokenizers.pieces(Path("base", kind))
    old, new = (
        x.open(x.learn([]))
        for x in (PretrainedTokenizer("base"), PretrainedTokenizer("base", "chatml", ["<q>", "e"]))
    )
    start, end, own = range(old.size, new.size)
    assert new.encode("<|im_start|><q><|im_end|>") == [start, own, end]
    assert new.encode("two six") == old.encode("two six")
    assert new.special_token_ids.ends == (*old.special_token_ids.ends, end)
    text = "".join(new.decode(chat_tokens(new, HELLO))).replace("> ", ">").removeprefix("<s>")
    assert text.replace(" ", "") == "<|im_start|>user\nonetwo<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("end", "options", "expected"),
    [
        ("<|im_end|>", {}, []),
        ("<|stop|>", {}, ["<|im_start|>", "<|im_end|>"]),
        ("<|stop|>", {"mixed": True}, ["<|im_start|>", "<|im_end|>"]),
        ("<|stop|>", {"plain": True}, []),
        ("<|im_end|>", {"added_tokens": ["<|eot|>"]}, ["<|eot|>"]),
    ],
)
def test_listed_tokens_are_new_to_a_model_that_stops_elsewhere(end, options, expected):
    name = write_base()
    ids = tiny_tokenizers.published(Path("own")).token_to_id
    config = json.loads(Path("base/config.json").read_text()) | {"eos_token_id": ids(end)}
    Path("base/config.json").write_text(json.dumps(config))
    tokenizer = PretrainedTokenizer("own", added_tokens=options.get("added_tokens", ()))
    data = Chat("", tokenizer=tokenizer, plain="plain" in options)
    if "mixed" in options:
        data = Mixture([Text("a", 1024, tokenizer=tokenizer), data])
    resolved = Options(PretrainedLM(name), data).resolved()
    found = StepOptions.of(resolved, {tokenizer.file_name: tokenizer.learn([])}).new_tokens
    # The table has spare rows.
    assert found == tuple(map(ids, expected)) and resolved.model.vocab_size == 300


def test_a_table_and_a_head_grow_in_their_shards_by_the_mean_of_their_rows():
    params = load(
        write_base(tied=False), bindings=[CHATML, "Trainer.sharded=True"]
    ).variables.params
    for found, old in [(params["embedding/table"], TABLE), (params["head/kernel"].T, HEAD)]:
        found = np.asarray(found)
        assert np.array_equal(found[:300], old)
        assert_close(found[300:], np.stack([old.mean(0)] * 2), 1e-6)


SMALL, NEW = DecoderLM(15, 16, 8, n_layers=1, n_heads=4), (2, 14)
INPUT, TARGET = np.random.default_rng(0).choice([1, 7, 8, *NEW], (2, 4, 8)).astype(np.int32)
BATCH = Batch((INPUT,), TARGET, np.ones((4, 8), np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.release)])
def test_rows_learn_as_the_table_s_own_would_on_any_mesh(devices, monkeypatch, tied):
    usual, model = StepOptions.of, replace(SMALL, tied=tied)
    monkeypatch.setattr(StepOptions, "of", lambda *x: replace(usual(*x), new_tokens=NEW))
    devices(4)
    mesh = {"sharded": True, "tensor_parallel": 2, "loss_chunk_size": 8, "batch_size": 4}
    options = Options(model, Chat("", 8), optimizer=SGD(1.0), lora=LoRA("*/up"), **mesh)
    steps = steps_for(options, jax.devices(), BATCH)
    first = replace(x := steps.shapes.variables, params=random_like(x.params))
    _, state = stepped(steps, BATCH, 1, random_state(steps, BATCH))

    @jax.jit
    @jax.grad
    def gradient(params):
        logits, _ = transform(model).apply(replace(plain, params=params), None, INPUT)
        return -np.float32(1 / 32) * (jax.nn.log_softmax(logits) * np.eye(15)[TARGET]).sum()

    plain = lora.merged(first)
    whole, after = jax.device_get((gradient(plain.params), state.variables.params))
    expected = {"embedding/lora_rows": whole["embedding/table"][[*NEW]]}
    expected |= {} if tied else {"head/lora_rows": whole["head/kernel"][:, [*NEW]]}
    assert_close({path: first.params[path] - after[path] for path in expected}, expected, 1e-4)
    assert np.array_equal(after["embedding/table"], first.params["embedding/table"])


def tune(base, *flags, folder="run"):
    rows = [{"prompt": " ".join(x.split()[:2]), "completion": "one"} for x in samples.sentences(60)]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags += "--config=finetune_chat.gin", "--data=chats.jsonl", f"--gin.BASE={base}"
    flags += "--gin.STEPS=40", "--gin.MultifactorSchedule.constant=0.04", f"--output_dir={folder}"
    command("train", *flags, *trainer(checkpoint_every=20, eval_examples=8))


@pytest.mark.slow
@pytest.mark.oracle
@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.release)])
def test_a_base_model_learns_to_stop_here_in_transformers_and_in_peft(tied):
    torch, transformers, peft = map(oracle, ("torch", "transformers", "peft"))
    tune(write_base(tied), f"--gin.{CHATML}")
    ours = load("run")
    (reply,) = ours.replies([HELLO], 9, GREEDY)
    assert (reply["continuation"], reply["finish_reason"]) == ("one", "stop")
    large = [k for k, x in saved_arrays(Path("run").resolve(), 40).items() if 302 in np.shape(x)]
    assert large and all(name.startswith("params/") for name in large)
    ours.export("whole", "hf")
    ours.export("adapter", "hf", adapter_only=True)
    expected = ours.predict(TOKENS)
    for folder, kind in [
        ("whole", transformers.AutoModelForCausalLM),
        ("adapter", peft.AutoPeftModelForCausalLM),
    ]:
        logits = kind.from_pretrained(folder)(torch.tensor(TOKENS)).logits.detach().numpy()
        assert_close(logits, expected, 1e-3)
    assert_close(load("hf:adapter").predict(TOKENS), expected, 1e-3)
    tokenizer = transformers.AutoTokenizer.from_pretrained("whole")
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    drawn = transformers.AutoModelForCausalLM.from_pretrained("whole").generate(**prompt)
    assert tokenizer.decode(drawn[0]).endswith("assistant\none<|im_end|>")


@pytest.mark.slow
@pytest.mark.release
def test_new_rows_outlast_their_base_a_resume_and_later_runs():
    tune(base := write_base(tied=False), f"--gin.{CHATML}")
    run, expected = Path("run").resolve(), load("run").predict(TOKENS)
    command("export", "run", "--format=hf", "--adapter_only", "--output=adapter")
    write_pairs(Path("pairs.jsonl"))
    for start in [f"BASE='{base}'", CHATML, "Trainer.init_from='run'"], ["BASE='hf:adapter'"]:
        load_config("dpo.gin", start, "pairs.jsonl")
        given = Trainer(output_dir="next").preflight().given
        assert_close(
            transform(load("run")._options.model).apply(given, None, TOKENS)[0], expected, 1e-3
        )

    tune("hf:adapter", "--gin.LoRA.rank=1", folder="again")
    command("export", "again", "--format=hf", "--adapter_only", "--output=both")
    assert_close(load("hf:both").predict(TOKENS), load("again").predict(TOKENS), 1e-3)

    before = losses(run), saved_bytes(run, 40)
    shutil.rmtree("base")
    shutil.rmtree(run / "checkpoints/40")
    tune(base, f"--gin.{CHATML}")
    assert (losses(run), saved_bytes(run, 40)) == before
    command("export", "run", "--output=own", "--checkpoint=20,40")
    assert load("own").generate(HELLO, 9, GREEDY) == "one"


def write_adapter(rows, tokens):
    Path("adapter").mkdir(exist_ok=True)
    config = {"base_model_name_or_path": "base", "trainable_token_indices": tokens}
    Path("adapter/adapter_config.json").write_text(json.dumps(config))
    module = "base_model.model.model.{}"
    arrays = {module.format("embed_tokens.token_adapter.trainable_tokens_delta"): rows}
    for name, x in {"A": HEAD[:2], "B": HEAD[2:10, :2].copy()}.items():
        arrays[module.format(f"layers.0.self_attn.q_proj.lora_{name}.weight")] = x
    safetensors.numpy.save_file(arrays, "adapter/adapter_model.safetensors")
    return "hf:adapter"


@pytest.mark.parametrize(
    ("rows", "tokens", "message"),
    [(HEAD[:2], [4], "nor the rows"), (np.ones((1, 3)), [4], "adapts"), (HEAD[:1], [-1], "ids")],
)
def test_rows_that_don_t_fit_are_refused(rows, tokens, message):
    write_base()
    with pytest.raises(UsageError, match=message):
        load(write_adapter(rows, tokens))


@pytest.mark.slow
def test_the_reference_under_lora_is_the_model_as_it_began():
    class Both(DPO):
        def __call__(self, models, batch):
            sums = (x(*batch.inputs).sum(1)[0, 301] for x in (models.trained, models["reference"]))
            return {k: (x, 1) for k, x in zip(("loss", "reference_loss"), sums, strict=True)}

    write_base()
    name = write_adapter(HEAD[:1], [4])
    data = Chat("", 8, PretrainedTokenizer(name, "chatml"))
    options = Options(PretrainedLM(name), data, objective=Both(), lora=LoRA("blocks")).resolved()
    began = load(name, bindings=[CHATML])
    assert np.array_equal(began.variables.params["embedding/table"][4], HEAD[0])
    scored = transform(Scored(StepOptions.of(options, began._run.artifacts)))
    batch = Batch((TOKENS,), TOKENS, np.ones(TOKENS.shape, np.float32))
    shapes = jax.eval_shape(scored.init, jax.random.key(0), batch)
    assert "embedding/lora_rows" in shapes.params
    assert not any(path.startswith("_companions") for path in shapes.params)
    params = random_like(shapes.params) | jax.device_get(began.variables.params)
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes.state)
    variables = replace(shapes, params=params, state=state)
    totals, _ = jax.jit(scored.apply)(variables, jax.random.key(0), batch)
    expected = began.predict(TOKENS).sum(1)[0, 301]
    assert totals["reference_loss"][0] == pytest.approx(expected, abs=1e-5)
    assert abs(totals["loss"][0] - expected) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("binding", [CHATML, "PretrainedTokenizer.added_tokens=['<q>']"])
def test_a_teacher_that_lacks_a_token_of_the_data_is_refused(binding):
    name = write_base()
    shutil.copytree("base", "teacher")
    flags = ["check", "--config=distill.gin", f"--gin.BASE={name}", "--gin.TEACHER=hf:teacher"]
    write_pairs(Path("pairs.jsonl"), 20)
    flags += ["--data=pairs.jsonl", "--gin.Chat.completion_column='chosen'"]
    command(*flags)
    assert "lacks the data's token in '<" in command(*flags, f"--gin.{binding}", status=2).stderr
