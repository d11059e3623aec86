"""Starting from the adapters that peft saves."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from ginrail import UsageError
from ginrail.inference import load
from support.checks import assert_close
from support.commands import command
from support.pretrained import tensors, write_chats, write_llama

KEY = "model.layers.1.self_attn.k_proj"
DOWN, UP = (f"base_model.model.{KEY}.lora_{x}.weight" for x in "AB")
FACTORS = {
    name: np.float32(np.random.default_rng(0).normal(size=shape))
    for name, shape in {DOWN: (3, 8), UP: (4, 3)}.items()
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_llama(Path("base"))
    Path("adapter").mkdir()


def write_adapter(arrays=FACTORS, **settings):
    config = {"peft_type": "LORA", "base_model_name_or_path": "base", "r": 3, "lora_alpha": 6}
    Path("adapter/adapter_config.json").write_text(json.dumps(config | settings))
    safetensors.numpy.save_file(arrays, "adapter/adapter_model.safetensors")
    return "hf:adapter"


def test_an_adapter_is_added_to_each_shard_of_its_base():
    params = load(write_adapter(), bindings=["Trainer.sharded=True"]).variables.params
    expected = tensors()[f"{KEY}.weight"] + 2 * FACTORS[UP] @ FACTORS[DOWN]
    assert_close(params["blocks/1/attention/key/kernel"], expected.T, 1e-6)


@pytest.mark.parametrize(
    ("arrays", "settings", "message"),
    [
        ({}, {"use_dora": True}, "sets 'use_dora'"),
        ({}, {"peft_type": "IA3"}, "'peft_type' to IA3"),
        ({}, {"init_lora_weights": "pissa"}, "'init_lora_weights' to pissa"),
        ({}, {"modules_to_save": ["lm_head"]}, "'modules_to_save'"),
        ({}, {"base_model_name_or_path": "./gone"}, "is an adapter, and its base hf:./gone"),
        ({}, {"base_model_name_or_path": None}, "names no base_model_name_or_path"),
        ({"embed_tokens.lora_embedding_A": np.ones(2)}, {}, "a tensor 'embed_tokens"),
        ({DOWN: np.ones((3, 9))}, {}, f"adapts '{KEY}'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(arrays, settings, message):
    with pytest.raises(UsageError, match=message):
        load(write_adapter(FACTORS | arrays, **settings))


@pytest.mark.slow
def test_an_adapter_is_trained_further_and_exported_as_one():
    name, tokens = write_adapter(), np.arange(12, dtype=np.int32)[None]
    flags = "--config=finetune_chat.gin", f"--data={write_chats(Path('chats.jsonl'))}"
    flags += f"--gin.BASE={name}", "--gin.STEPS=2", "--gin.MultifactorSchedule.constant=0.5"
    command("train", *flags, "--output_dir=run")
    command("export", "run", "--format=hf", "--adapter_only", "--output=both")
    config = json.loads(Path("both/adapter_config.json").read_text())
    assert (config["r"], config["base_model_name_or_path"]) == (8 + 3, str(Path("base").resolve()))
    expected = load("run").predict(tokens)
    assert_close(load("hf:both").predict(tokens), expected, 1e-4)
    assert np.abs(load(name).predict(tokens) - expected).max() > 0.1
    write_adapter(lora_alpha=1)
    again = "export", "run", "--format=hf", "--output=again"
    assert "has changed since" in command(*again, "--adapter_only", status=2).stderr
    command(*again)
