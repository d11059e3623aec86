"""Tiny models in transformers' format, written by hand so that quick tests need no PyTorch."""

import json

import numpy as np
import safetensors.numpy

from ginrail.data import ByteLevelBPE
from ginrail.data.tokenizers import huggingface_files
from support import samples

VOCABULARY, WIDTH, HIDDEN = 300, 8, 12
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "rope_theta": 500.0,
    "tie_word_embeddings": True,
    "torch_dtype": "float32",
}


def tensors():
    shapes = {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
    for layer in ("layers.0", "layers.1"):
        shapes |= {f"{layer}.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
        shapes |= {
            f"{layer}.self_attn.{x}_proj": (WIDTH // (1 + (x in "kv")), WIDTH) for x in "qkvo"
        }
        shapes |= {f"{layer}.mlp.{x}_proj": (HIDDEN, WIDTH) for x in ("gate", "up")}
        shapes[f"{layer}.mlp.down_proj"] = WIDTH, HIDDEN
    rng = np.random.default_rng(0)
    return {
        f"model.{k}.weight": np.float32(rng.normal(0, 0.5, shape)) for k, shape in shapes.items()
    }


def write_tokenizer(folder):
    tokenizer = ByteLevelBPE(VOCABULARY)
    learnt = {tokenizer.file_name: tokenizer.learn(samples.sentences(50))}
    for name, content in huggingface_files(tokenizer, learnt, True).items():
        (folder / name).write_bytes(content)


def write_llama(folder, arrays=None, **settings):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    safetensors.numpy.save_file(arrays or tensors(), folder / "model.safetensors")
    write_tokenizer(folder)
    return f"hf:{folder}"


def write_chats(file, count=40):
    rows = [{"prompt": text, "completion": text.split()[0]} for text in samples.sentences(count)]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def write_pairs(file, count=40):
    asked = (" ".join(text.split()[:4]) for text in samples.sentences(count))
    rows = [{"prompt": x, "chosen": f" {x.split()[0]}", "rejected": " no idea"} for x in asked]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def write_questions(file, count=24):
    """Of up to 64 bytes. They have two to four answers, some of which begin alike."""
    texts, rng = iter(samples.sentences(5 * count)), np.random.default_rng(0)
    rows = []
    for index in range(count):
        choices = [next(texts)[: rng.integers(1, 20)] for _ in range(2 + index % 3)]
        choices = [f"the {text}" if index % 2 else text for text in choices]
        query = next(texts)[: rng.integers(3, 36)].strip()
        rows.append({"query": query, "choices": choices, "gold": int(rng.integers(len(choices)))})
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows
