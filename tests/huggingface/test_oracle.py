"""Against transformers and peft, which CI installs beside PyTorch on Python 3.11."""

import copy
import itertools
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from drills.processes import losses
from ginrail.config import load_config
from ginrail.core import transform
from ginrail.data import Characters, HostShard, Text
from ginrail.data.loading.batches import Position, training_batches
from ginrail.decoding import Sampler
from ginrail.huggingface.architecture import architecture_of
from ginrail.huggingface.exporting_adapters import adapter_files
from ginrail.huggingface.families import model_of
from ginrail.huggingface.importing import fetch_config
from ginrail.inference import TrainedModel, load
from ginrail.layers import DotProductAttention, LocalAttention, lora
from ginrail.training import Trainer
from ginrail_models import DecoderLM, TransformerLM
from support import samples
from support.checks import KEY, random_like
from support.commands import command
from support.pretrained import write_chats, write_llama, write_tokenizer
from support.sandbox import not_fetched, oracle

pytestmark = [pytest.mark.slow, pytest.mark.oracle]

SIZES = {"vocab_size": 300, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
GPT2 = {"vocab_size": 300, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 2048}
GPT2 |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
CASES = {
    "gpt2": ("gpt2", GPT2 | {"bos_token_id": 1, "eos_token_id": 1}),
    "llama 3": ("llama", SIZES | {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
    "llama with biases": (
        "llama",
        SIZES
        | {
            "attention_bias": True,
            "mlp_bias": True,
            "hidden_act": "gelu",
            "rope_parameters": LINEAR,
        },
    ),
    "mistral": ("mistral", SIZES | {"sliding_window": 5, "rms_norm_eps": 0.01}),
    "qwen2": (
        "qwen2",
        SIZES | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", SIZES | {"head_dim": 8}),
}
# No size is a power of two or equals another, and every window is shorter than the prompts.
ODD = {"vocab_size": 301, "hidden_size": 18, "intermediate_size": 13, "num_hidden_layers": 2}
ODD |= {"num_attention_heads": 3, "num_key_value_heads": 1, "max_position_embeddings": 96}
ODD |= {"rms_norm_eps": 0.01, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 1}
GEMMA = ODD | {"head_dim": 10, "query_pre_attn_scalar": 3, "sliding_window": 5}
GEMMA_3 = GEMMA | {"sliding_window_pattern": 2, "rope_theta": 300.0, "rope_local_base_freq": 20.0}
GEMMA_3 |= {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}
VISION = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "image_size": 4}
VISION |= {"num_attention_heads": 1, "patch_size": 2}
LONG_ROPE = {"type": "longrope", "short_factor": [1.5, 3.0], "long_factor": [4.0, 9.0]}
PHI = ODD | {"sliding_window": 7, "partial_rotary_factor": 0.7, "rope_scaling": LONG_ROPE}
YARN = {"type": "yarn", "factor": 3.0, "original_max_position_embeddings": 64, "beta_fast": 4.0}
SMOL = {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5}
SPARSE = {"moe_intermediate_size": 7, "num_experts": 5, "num_experts_per_tok": 3, "head_dim": 10}
CASES |= {
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.5}),
    "gemma3": ("gemma3_text", GEMMA_3),
    "gemma3 with images": (
        "gemma3",
        {"text_config": GEMMA_3, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "phi3": ("phi3", PHI | {"original_max_position_embeddings": 48}),
    "olmo2 with yarn": ("olmo2", ODD | {"head_dim": 14, "rope_theta": 50.0, "rope_scaling": YARN}),
    "smollm3": ("smollm3", ODD | SMOL),
    "mixtral": ("mixtral", ODD | {"num_local_experts": 5, "sliding_window": 5}),
    "mixtral in stacks": ("mixtral", ODD | {"num_local_experts": 3, "num_hidden_layers": 1}),
    "qwen3_moe": ("qwen3_moe", ODD | SPARSE | {"mlp_only_layers": [1], "norm_topk_prob": True}),
    "qwen3_moe in stacks": ("qwen3_moe", ODD | SPARSE | {"decoder_sparse_step": 2}),
}


def saved(folder, case):
    torch, transformers = oracle("torch"), oracle("transformers")
    torch.manual_seed(0)
    model_type, settings = CASES[case]
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings)),
        experts_implementation="eager",  # The default takes no odd sizes.
    )
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    model.save_pretrained(folder, max_shard_size="20kB", save_original_format="stacks" not in case)
    write_tokenizer(folder)
    return model.eval()


def opened(name):
    model, report = oracle("transformers").AutoModelForCausalLM.from_pretrained(
        name, dtype="float32", output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report[key] for key in ("missing_keys", "mismatched_keys"))
    return model


def assert_same_logits(ours, theirs, tokens):
    with oracle("torch").no_grad():
        expected = theirs(oracle("torch").tensor(tokens)).logits.numpy()
    gap = np.abs(ours.predict(np.int32(tokens)) - expected).max()
    print(f"The logits differ by {gap:.1e}.")
    assert gap < 1e-3


@pytest.mark.parametrize("case", CASES)
def test_a_tiny_model_of_each_family_goes_in_and_out(tmp_path, case):
    theirs, ours = saved(tmp_path / "in", case), load(f"hf:{tmp_path}/in")
    tokens = np.random.default_rng(0).integers(300, size=(1, 2048 if ours.context == 2048 else 37))
    assert_same_logits(ours, theirs, tokens)
    # As given here, many settings have transformers 4's spelling, or are left to their defaults.
    given = {"model_type": CASES[case][0], **CASES[case][1]}
    stored = fetch_config(f"hf:{tmp_path}/in").config
    assert architecture_of(model_of(case, given)) == architecture_of(model_of(case, stored))
    ours.export(tmp_path / "out", "hf")
    again = opened(tmp_path / "out")
    assert again.config.model_type == theirs.config.get_text_config().model_type
    assert_same_logits(ours, again, tokens)
    if case != "qwen2":  # There AutoTokenizer splits text as Qwen does, whatever the files say.
        tokenizer = oracle("transformers").AutoTokenizer.from_pretrained(tmp_path / "out")
        assert tokenizer("one two, 34").input_ids == ours.vocabulary.encode("one two, 34")
    if case == "phi3":  # The export still has the long factors.
        long = oracle("torch").arange(60)[None]
        assert again(long).logits.allclose(theirs(long).logits, atol=1e-5)


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_model_gives_the_same_logits_ids_and_replies(tmp_path, name):
    transformers = oracle("transformers")
    try:
        theirs, tokenizer = opened(name), transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        not_fetched(name, error)
    ours, text = load(f"hf:{name}"), "The capital of France, 巴黎, is known for its"
    tokens = np.array([tokenizer(text).input_ids])
    assert ours.vocabulary.encode(text) == tokens[0].tolist()
    assert_same_logits(ours, theirs, tokens)
    ours.export(tmp_path / "out", "hf")
    assert_same_logits(ours, opened(tmp_path / "out"), tokens)
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(text).input_ids
        == tokens[0].tolist()
    )
    questions = ["What is the capital of Peru?", "Write two lines about rain."]
    for prompt in (
        [[{"role": "user", "content": x}] for x in questions] if tokenizer.chat_template else [text]
    ):
        if isinstance(prompt, str):
            inputs = tokenizer(prompt, return_tensors="pt")
        else:
            inputs = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_tensors="pt"
            )
        reply = theirs.generate(**inputs, max_new_tokens=30, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        assert ours.generate(prompt, 30, Sampler(0)) == tokenizer.decode(
            reply, skip_special_tokens=True
        )


def test_a_batch_is_penalised_and_drawn_as_by_transformers(tmp_path):
    torch = oracle("torch")
    ours, theirs = load(write_llama(tmp_path / "model")), opened(tmp_path / "model")
    prompts = [[5, 6, 7, 5], [9], [200, 100, 50, 25, 12, 6]]

    def generated(prompt, count, **settings):
        settings |= {"max_new_tokens": count, "eos_token_id": None, "repetition_penalty": 1.7}
        return theirs.generate(torch.tensor([prompt]), return_dict_in_generate=True, **settings)

    found = [x.tokens for x in ours.sample(prompts, 20, Sampler(0, repetition_penalty=1.7))]
    assert found == [generated(x, 20).sequences[0, len(x) :].tolist() for x in prompts]
    settings = {"temperature": 0.7, "top_k": 30, "top_p": 0.8}
    (scores,) = generated(prompts[0], 1, do_sample=True, output_scores=True, **settings).scores
    expected = 4000 * scores[0].softmax(0).numpy()
    drawn = ours.sample(prompts[:1] * 4000, 1, Sampler(**settings, repetition_penalty=1.7))
    counts = np.bincount([x.tokens[0] for x in drawn], minlength=len(expected))
    assert ((counts > 0) == (expected > 0)).all() and np.count_nonzero(counts) > 3
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()


SMALL = DecoderLM(30, 16, 24, 2, 4, 2, init_stddev=0.3)
FROM_SCRATCH = {
    "llama": replace(SMALL, attention_bias="qkv"),
    "mistral": replace(SMALL, attention=LocalAttention(4), activation="squared_relu"),
    "qwen3": replace(SMALL, qk_norm=True, attention=[LocalAttention(4), DotProductAttention()]),
    "gpt2": TransformerLM(30, 16, 24, 2, max_len=16, bias=False, init_stddev=0.3),
    "llama under muP": replace(SMALL, n_heads=2, tied=True, base_width=4),
}


@pytest.mark.parametrize("case", FROM_SCRATCH)
def test_a_model_trained_from_scratch_opens_there(tmp_path, case):
    model, family = FROM_SCRATCH[case], case.split()[0]
    data = Text(str(samples.write_all(tmp_path) / "text.txt"), 16, tokenizer=Characters(30))
    trainer = Trainer(model, data, tmp_path / "run", steps=2, batch_size=2, eval_examples=2)
    trainer.train()
    ours = TrainedModel(trainer)
    ours.export(tmp_path / "out", "hf")
    theirs, tokenizer = (
        opened(tmp_path / "out"),
        oracle("transformers").AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    tokens = tokenizer("one two three").input_ids
    assert theirs.config.model_type == family and tokens == ours.vocabulary.encode("one two three")
    assert_same_logits(ours, theirs, np.array([tokens]))


@pytest.mark.parametrize("case", ["llama 3", "gpt2"])
def test_ten_lora_steps_give_the_losses_of_peft_and_the_adapter_opens_there(tmp_path, case):
    torch, peft = oracle("torch"), oracle("peft")
    saved(tmp_path / "base", case)
    data = write_chats(tmp_path / "chats.jsonl")

    def train(name, rate, steps):
        bindings = [
            f"BASE='hf:{tmp_path}/base'",
            "SEQ_LEN=64",
            f"STEPS={steps}",
            "LoRA.rank=2",
            "Trainer.log_every=1",
        ]
        bindings += [
            "MultifactorSchedule.factors='constant'",
            f"MultifactorSchedule.constant={rate}",
        ]
        load_config("finetune_chat.gin", bindings, data)
        trainer = Trainer(output_dir=tmp_path / name)
        trainer.train()
        command(
            "export",
            tmp_path / name,
            "--format=hf",
            "--adapter_only",
            f"--output={tmp_path}/{name}-adapter",
        )
        return trainer, peft.PeftModel.from_pretrained(
            opened(tmp_path / "base"), tmp_path / f"{name}-adapter", is_trainable=True
        )

    (_, theirs), (trainer, adapted) = train("start", 0, 1), train("run", 0.01, 10)
    assert_same_logits(load(tmp_path / "run"), adapted.eval(), np.arange(20)[None])
    if case == "gpt2":
        return  # There peft trains one adapter for queries, keys and values, where we train three.
    weights = [x for x in theirs.parameters() if x.requires_grad]
    optimizer, expected = torch.optim.AdamW(weights, 0.01, weight_decay=0), []
    batches = training_batches(trainer.data.load(), HostShard(8), 0, Position())
    for batch, _ in itertools.islice(batches, 10):
        logits = theirs(torch.tensor(batch.inputs[0])).logits
        labels = torch.tensor(np.where(batch.mask, batch.target, -100)).long()
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        expected.append(loss.item())
    gap = np.abs(np.array(losses(tmp_path / "run"))[:, 1] - expected).max()
    print(f"The losses differ by {gap:.1e}.")
    assert gap < 1e-3 and expected[-1] < expected[0] - 0.05


@pytest.mark.parametrize("case", ["phi3", "gemma3 with images", "qwen3_moe"])
def test_adapters_of_fused_and_nested_layers_open_there(tmp_path, case):
    saved(tmp_path / "base", case)
    base = fetch_config(f"hf:{tmp_path}/base")
    model, tokens = model_of(case, base.config), np.arange(20, dtype=np.int32)[None]
    layers = ["blocks/*/attention", "*/feed_forward/gate", "*/feed_forward/down"]

    def adapted(tokens):
        lora.install(lora.LoRA(layers, rank=2), ())
        return model(tokens)

    shapes = jax.eval_shape(transform(adapted).init, KEY, tokens)
    params = random_like(shapes.params) | load(base.name).variables.params
    variables = replace(shapes, params=params, state={})
    (tmp_path / "adapter").mkdir()
    for name, chunks in adapter_files(model, variables, base, False, "float32").items():
        (tmp_path / "adapter" / name).write_bytes(b"".join(chunks))
    theirs = oracle("peft").PeftModel.from_pretrained(
        opened(tmp_path / "base"), tmp_path / "adapter"
    )
    apply = jax.jit(transform(model).apply)
    ours = SimpleNamespace(predict=lambda x: apply(variables, None, x)[0])
    assert_same_logits(ours, theirs.eval(), tokens)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama 3", {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"1.mlp.up_proj": 1}}),
        ("gpt2", {"use_rslora": True, "fan_in_fan_out": True}),
        ("phi3", {}),
    ],
)
def test_an_adapter_of_peft_s_gives_its_logits(tmp_path, case, settings):
    peft = oracle("peft")
    saved(tmp_path / "base", case)
    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False, **settings)
    theirs = peft.get_peft_model(opened(tmp_path / "base"), config).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    assert_same_logits(load(f"hf:{tmp_path}/adapter"), theirs, np.arange(20)[None])
