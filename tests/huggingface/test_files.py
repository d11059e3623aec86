"""Reading and writing transformers' files, without transformers."""

import io
import json
import shutil
import typing

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from drills.processes import losses, saved_bytes
from ginrail import UsageError
from ginrail.core import Variables
from ginrail.data.tokenizers import SpecialTokens
from ginrail.decoding import Sampler
from ginrail.huggingface import exporting
from ginrail.huggingface.families import FAMILIES, model_of
from ginrail.inference import load
from ginrail.layers import LocalAttention, LSHAttention, Rotary
from ginrail.layers.dense import Activation
from ginrail_models import DecoderLM, ReformerLM
from support import pretrained
from support.chats import written
from support.checks import assert_close
from support.commands import MICRO, command
from support.pretrained import CONFIG, tensors, write_chats, write_llama

TABLE, QUERY = "model.embed_tokens.weight", "model.layers.1.self_attn.q_proj.weight"


def test_weights_go_straight_into_shards_and_come_out_as_they_went_in(tmp_path, monkeypatch):
    model = load(write_llama(tmp_path / "in"), bindings=["Trainer.sharded=True"])
    kernel = model.variables.params["blocks/1/attention/query/kernel"]
    assert (
        np.array_equal(kernel, tensors()[QUERY].T) and kernel.addressable_shards[0].data.size == 16
    )
    monkeypatch.setattr(exporting, "FILE_BYTES", 2000)
    model.export(tmp_path / "out", "hf")
    files = list(tmp_path.glob("out/model-*.safetensors"))
    written = {k: x for file in files for k, x in safetensors.numpy.load_file(file).items()}
    assert len(files) > 1 and jax.tree.all(jax.tree.map(np.array_equal, written, tensors()))
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert CONFIG.items() <= config.items() and config["rope_parameters"]["rope_theta"] == 500
    whole = load(f"hf:{tmp_path}/out")
    assert model.generate("one two", 5) == whole.generate("one two", 5)
    assert not model.variables.params["embedding/table"].is_fully_replicated


@pytest.mark.parametrize(
    "form", ["repeated head", "head alone", "no prefix", "bfloat16", "buffers"]
)
def test_each_form_of_a_file_gives_the_same_tied_weights(tmp_path, form):
    plain = {name: np.float32(x.astype(ml_dtypes.bfloat16)) for name, x in tensors().items()}
    arrays = {
        "repeated head": plain | {"lm_head.weight": plain[TABLE]},
        "head alone": {k.replace(TABLE, "lm_head.weight"): x for k, x in plain.items()},
        "no prefix": {k.removeprefix("model."): x for k, x in plain.items()},
        "bfloat16": {k: x.astype(ml_dtypes.bfloat16) for k, x in plain.items()},
        "buffers": plain | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(2)},
    }[form]
    params = load(write_llama(tmp_path / "model", arrays)).variables.params
    assert np.array_equal(params["embedding/table"], plain[TABLE]) and "head/kernel" not in params


def test_rotary_settings_are_read_in_both_forms():
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}
    scaling["original_max_position_embeddings"] = 32
    old = CONFIG | {"rope_scaling": scaling}
    new = {k: x for k, x in CONFIG.items() if k != "rope_theta"}
    new["rope_parameters"] = scaling | {"rope_theta": 500.0}
    assert (
        model_of("a", old).rotary == model_of("b", new).rotary == Rotary(500, "llama3", 8, 1, 4, 32)
    )


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({}, {"model_type": "gemma"}, "family 'gemma'. ginrail reads llama"),
        ({}, {"rope_scaling": {"rope_type": "yarn", "factor": 2, "mscale": 2}}, "'mscale' to 2"),
        ({}, {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'type' to dynamic"),
        ({}, {"quantization_config": {"bits": 4}}, "'quantization_config'"),
        ({}, {"auto_map": {"AutoModel": "own.Model"}}, "'auto_map'"),
        ({}, {"hidden_act": "mish"}, "'hidden_act' to mish"),
        ({}, {"hidden_size": "8"}, "needs a positive 'hidden_size'"),
        ({}, {"intermediate_size": 16}, "makes it [8, 16]"),
        ({}, {"tie_word_embeddings": False}, "lacks the tensor 'lm_head.weight'"),
        ({QUERY: None}, {}, f"lacks the tensor '{QUERY}'"),
        ({"score.weight": np.ones(2)}, {}, "a tensor 'model.score.weight'"),
        ({"lm_head.weight": np.ones((300, 8), np.float32)}, {}, "ties 'lm_head.weight'"),
        ({QUERY: np.ones((8, 8), np.int8)}, {}, "isn't quantised"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, changes, settings, message):
    arrays = {name: x for name, x in (tensors() | changes).items() if x is not None}
    said = command("sample", write_llama(tmp_path / "model", arrays, **settings), status=2).stderr
    assert message in said and len(said.splitlines()) == 1


def test_a_pickle_is_never_read_and_a_file_that_is_cut_short_is_named(tmp_path):
    name, file = write_llama(tmp_path / "model"), tmp_path / "model/model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    assert "Can't read model.safetensors" in command("sample", name, status=2).stderr
    file.rename(file.with_name("pytorch_model.bin"))
    assert "never unpickles" in command("sample", name, status=2).stderr
    assert "Give --data" in command("eval", name, status=2).stderr


def test_a_spelt_out_model_differs_from_its_weights_only_where_it_says_so(tmp_path):
    name, own = write_llama(tmp_path / "model"), model_of("llama", CONFIG)
    sizes = "vocab_size", "d_model", "d_ff", "n_layers", "n_heads", "n_kv_heads", "d_head", "tied"
    bindings = [f"DecoderLM.{x}={getattr(own, x)}" for x in sizes]
    bindings += [
        "Trainer.model=@DecoderLM()",
        f"Trainer.init_from={name}",
        f"BASE={name}",
        "SEQ_LEN=8",
    ]
    flags = "--config=finetune_text.gin", MICRO[1], *(f"--gin.{x}" for x in bindings)
    assert "by default, DecoderLM.rotary" in command("check", *flags, status=2).stderr
    command("check", *flags, "--gin.Rotary.base=1e6")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ReformerLM(), "no family with ReformerLM's"),
        (DecoderLM(attention=LSHAttention()), "attention is LSHAttention"),
        (DecoderLM(attention=LocalAttention(next_values=True)), "attention is LocalAttention"),
        (DecoderLM(gated=False), "nearest is llama, but gated is False, not True"),
    ],
)
def test_an_export_says_what_fits_no_family(model, message):
    with pytest.raises(UsageError, match=message):
        exporting.model_files(model, Variables({}), SpecialTokens(0, None, (1,)), 64, None)


@pytest.mark.parametrize("activation", typing.get_args(Activation))
def test_every_activation_has_a_name_in_transformers(activation):
    model = DecoderLM(30, 16, 24, 1, activation=activation)
    for name in ("llama", "gpt2"):
        config = {"model_type": name, **FAMILIES[name].config(model)}
        assert model_of(name, config).activation == activation


@pytest.mark.slow
def test_a_lora_run_stores_its_base_once_and_needs_nothing_else_to_go_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base, data = write_llama(tmp_path / "base"), write_chats(tmp_path / "chats.jsonl")
    flags = [
        "--config=finetune_chat.gin",
        f"--gin.BASE={base}",
        f"--data={data}",
        "--gin.Trainer.steps=6",
        "--gin.MultifactorSchedule.steps_per_cycle=6",
        "--gin.SEQ_LEN=64",
    ]
    flags += [
        "--gin.Trainer.frozen_precision=bfloat16",
        "--gin.LoRA.dropout=0.1",
        "--gin.LoRA.rank=2",
    ]
    flags += [
        "--gin.MultifactorSchedule.constant=0.1",
        "--gin.Trainer.log_every=1",
        "--gin.Trainer.checkpoint_every=2",
    ]
    said = command("train", *flags, "--output_dir=whole").stderr
    assert f"{2 * 2 * (16 * 2 + 12 * 2 + 20 * 3)} trainable" in said
    command("train", *flags, "--output_dir=run", "--gin.Trainer.steps=3")
    (frozen,) = tmp_path.glob("run/checkpoints/frozen-*")
    written = frozen.stat().st_mtime_ns
    shutil.rmtree("base")
    command("train", *flags, "--output_dir=run")
    assert (
        losses(tmp_path / "run") == losses(tmp_path / "whole")
        and frozen.stat().st_mtime_ns == written
    )
    assert saved_bytes(tmp_path / "run", 6) == saved_bytes(tmp_path / "whole", 6)
    assert b"embedding" not in (tmp_path / "run/checkpoints/6/arrays/_METADATA").read_bytes()

    tuned, tokens = load("run"), np.arange(12, dtype=np.int32)[None]
    table = tuned.variables.params["embedding/table"]
    assert np.array_equal(table, tensors()[TABLE].astype(ml_dtypes.bfloat16))
    command("export", "run", "--format=hf", "--output=merged")
    command("export", "run", "--output=own")
    for name in ("hf:merged", "own"):
        assert_close(load(name).predict(tokens), tuned.predict(tokens), 1e-4)
    untuned = load(write_llama(tmp_path / "again")).predict(tokens)
    assert np.abs(untuned - tuned.predict(tokens)).max() > 0.1
    assert json.loads(command("eval", "run", "--json").stdout)["loss"] == pytest.approx(
        losses(tmp_path / "run", "eval")[-1][1], abs=1e-5
    )

    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n"))
    said = command("sample", "run", "--chat", "--json", "--max_tokens=3", "--temperature=0").stdout
    messages = json.loads(said)["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant"] * 2
    assert messages[-1]["content"] == tuned.generate(messages[:-1], 3, Sampler(0))


@pytest.mark.slow
def test_long_chats_are_tuned_whole_and_eval_finds_the_held_out_ones_at_any_length(tmp_path):
    base = write_llama(tmp_path / "base", max_position_embeddings=1024)
    lengths = [*range(1, 41), 600, 2000]
    records = [{"prompt": f"Say {n}.", "completion": "@" * n} for n in lengths]
    data, run = written(tmp_path / "chats.jsonl", records), tmp_path / "run"
    flags = f"--gin.BASE={base}", f"--data={data}", "--gin.STEPS=2", f"--output_dir={run}"
    said = command("train", "--config=finetune_chat.gin", *flags).stderr
    assert "leaving out 1 of over 1,024 tokens" in said
    for flag in ("--gin.SEQ_LEN=800", "--gin.Chat.pack=True"):
        found = json.loads(command("eval", run, flag, "--json").stdout)
        assert found["loss"] == pytest.approx(losses(run, "eval")[-1][1], abs=1e-4)


def test_long_texts_are_scored_and_long_prompts_refused(tmp_path):
    model = load(write_llama(tmp_path / "model", max_position_embeddings=16))
    text = " ".join(pretrained.samples.sentences(8))
    tokens = np.array(model.vocabulary.encode(text))
    long, short, empty = model.log_probs([text, "one two", ""])
    assert (len(long), len(empty)) == (len(tokens) - 1, 0) and len(long) > 24 > len(short) > 0
    for first, skipped in [(0, 0), (8, 8)]:
        scores = jax.nn.log_softmax(model.predict(tokens[None, first : first + 16])[0])
        expected = scores[np.arange(16), tokens[first + 1 : first + 17]]
        assert_close(long[first + skipped : first + 16], expected[skipped:], 1e-4)
    with pytest.raises(UsageError, match=f"has {len(tokens)} tokens, .* at most 16"):
        model.generate(text, 1, Sampler(0))
