"""The configs of published models, and the weights of experts, without transformers."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.numpy

from ginrail import UsageError
from ginrail.core import transform
from ginrail.huggingface.architecture import architecture_of, windows_of
from ginrail.huggingface.families import model_of, most_tokens
from ginrail.huggingface.fitting import fitting_family
from ginrail.inference import load
from ginrail.layers import Rotary
from ginrail.runs.base_models import BaseModel
from support.checks import KEY, assert_close, normal
from support.commands import command
from support.pretrained import CONFIG, tensors, write_chats, write_llama

# Beside their sizes, the keys that these models were published with.
PHI_4_MINI = {
    "model_type": "phi3",
    "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM", "AutoTokenizer": "x"},
    "attention_bias": False,
    "lm_head_bias": False,
    "mlp_bias": False,
    "full_attn_mod": 1,
    "interpolate_factor": 1,
    "max_position_embeddings": 131072,
    "original_max_position_embeddings": 4096,
    "partial_rotary_factor": 0.75,
    "head_dim": 8,
    "rope_scaling": {"type": "longrope", "short_factor": [1, 1, 1], "long_factor": [1, 2, 3]},
    "sliding_window": 262144,
}
GEMMA_3_4B = {
    "model_type": "gemma3",
    "boi_token_index": 255999,
    "eos_token_id": [1, 106],
    "mm_tokens_per_image": 256,
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
    "vision_config": {"model_type": "siglip_vision_model"},
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
PUBLISHED = [
    {"model_type": "gpt2", "n_special": 0, "predict_special_tokens": True, "n_ctx": 1024},
    GEMMA_3_4B,
    *(
        CONFIG | own
        for own in [
            PHI_4_MINI,
            {
                "model_type": "gemma2",
                "cache_implementation": "hybrid",
                "hidden_act": "gelu",
                "sliding_window_size": 4096,
            },
            {"model_type": "gemma3_text", "_sliding_window_pattern": 6, "rope_scaling": None},
            {
                "model_type": "smollm3",
                "max_window_layers": 28,
                "no_rope_layers": [1, 0],
                "pretraining_tp": 2,
            },
            {"model_type": "olmo2", "attention_bias": False, "pruned_heads": {}, "top_k": 50},
            {"model_type": "mixtral", "output_router_logits": False, "router_aux_loss_coef": 0.02},
            {
                "model_type": "qwen3_moe",
                "max_window_layers": 48,
                "use_sliding_window": False,
                "mlp_only_layers": [],
            },
            {"model_type": "qwen2", "rope_scaling": YARN},
        ]
    ),
]


@pytest.mark.parametrize("config", PUBLISHED, ids=lambda config: config["model_type"])
def test_a_published_config_is_read_and_written_as_the_same_model(config):
    model = model_of("in", config)
    family, written = fitting_family(model, BaseModel("in", "in", config))
    assert family.model_type == config.get("text_config", config)["model_type"]
    again = model_of("out", json.loads(json.dumps(written)))
    assert architecture_of(again) == architecture_of(model)


def test_gemma_3_takes_what_its_config_leaves_out_from_the_defaults():
    model = model_of("gemma", GEMMA_3_4B)
    assert (model.vocab_size, model.n_heads, model.n_kv_heads, model.d_head) == (262208, 8, 4, 256)
    assert windows_of(model)[4:7] == [1024, None, 1024] and model.tied
    assert model.rotary[4:6] == [Rotary(1e4), Rotary(1e6, "linear", 8)]
    assert most_tokens("gemma", GEMMA_3_4B) == 131072


def test_yarn_lengthens_the_context_and_longrope_ends_where_its_long_factors_begin():
    assert most_tokens("qwen", CONFIG | {"rope_scaling": YARN}) == 256
    assert most_tokens("phi", CONFIG | PHI_4_MINI) == 4096
    init = transform(replace(model_of("phi", CONFIG | PHI_4_MINI), n_layers=1)).init
    with pytest.raises(UsageError, match="LongRoPE is implemented for up to 4,096 tokens"):
        jax.eval_shape(init, KEY, np.zeros((1, 4097), np.int32))


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "pruned_heads", {"0": [1]}),
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("phi3", "lm_head_bias", True),
        ("phi3", "auto_map", {"AutoModelForCausalLM": "own.Model"}),
        ("olmo2", "clip_qkv", 8.0),
        ("smollm3", "no_rope_layers", [1]),
        ("qwen3_moe", "shared_expert_intermediate_size", 8),
    ],
)
def test_a_key_that_would_change_the_logits_is_refused_by_name(model_type, key, value):
    with pytest.raises(UsageError, match=f"sets '{key}'"):
        model_of("model", CONFIG | {"model_type": model_type, key: value})


GATE_UP, DOWN = normal(3, 24, 8), normal(3, 8, 12, seed=1)
LAYER = "model.layers.0"


def write_mixtral(folder):
    """With its experts in stacks."""
    arrays = {k: x for k, x in tensors().items() if ".mlp." not in k and ".1." not in k}
    own = {"gate.weight": normal(3, 8), "experts.gate_up_proj": GATE_UP, "experts.down_proj": DOWN}
    arrays |= {f"{LAYER}.mlp.{name}": x for name, x in own.items()}
    settings = {"model_type": "mixtral", "num_local_experts": 3, "num_hidden_layers": 1}
    return write_llama(folder, arrays, **settings)


def test_stacks_of_experts_go_straight_into_shards_and_come_out_apart(tmp_path, capsys):
    model = load(write_mixtral(tmp_path / "in"), bindings=["Trainer.sharded=True"])
    up = model.variables.params["blocks/0/feed_forward/layer/up/kernel"]
    assert np.array_equal(up, GATE_UP[:, 12:].mT) and not up.is_fully_replicated
    model.export(tmp_path / "out", "hf")
    written = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    for name, stack in {"w1": GATE_UP[:, :12], "w3": GATE_UP[:, 12:], "w2": DOWN}.items():
        found = [written[f"{LAYER}.block_sparse_moe.experts.{i}.{name}.weight"] for i in range(3)]
        assert np.array_equal(found, stack)
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_pretrained_experts_are_scored(tmp_path):
    (tmp_path / "text.txt").write_text("one two three " * 200)
    flags = f"--data={tmp_path}/text.txt", "--gin.SEQ_LEN=8", "--json"
    said = command("eval", write_mixtral(tmp_path / "model"), *flags).stdout
    assert json.loads(said)["router_entropy"] < np.log(3)


@pytest.mark.slow
@pytest.mark.release
def test_pretrained_experts_are_tuned_and_merged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base, data = write_mixtral(tmp_path / "base"), write_chats(tmp_path / "chats.jsonl")
    flags = f"--gin.BASE={base}", "--gin.STEPS=2", "--gin.MultifactorSchedule.constant=0.5"
    flags += "--gin.SEQ_LEN=64", f"--data={data}"
    command("train", "--config=finetune_chat.gin", *flags, "--output_dir=run")
    export = "export", "run", "--format=hf", "--output=out"
    assert "LoRA.layers" in command(*export, "--adapter_only", status=2).stderr
    command(*export)
    tokens = np.arange(12, dtype=np.int32)[None]
    assert_close(load("hf:out").predict(tokens), load("run").predict(tokens), 1e-4)
