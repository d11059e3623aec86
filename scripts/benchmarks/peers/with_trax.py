"""Trax's Reformer and Transformer, stepped as its training loop steps them."""

import functools
import itertools

import jax
import numpy as np
import trax
import workloads as w
from trax import layers

sizes = {"d_model": w.WIDTH, "d_ff": w.HIDDEN, "n_layers": w.LAYERS, "n_heads": w.HEADS}
sizes |= {"vocab_size": w.VOCAB, "max_len": w.LENGTH, "dropout": 0.0, "mode": "train"}
if w.NAME == "t256":
    model = trax.models.TransformerLM(**sizes)
else:
    lsh = {"chunk_len": w.CHUNK, "n_chunks_before": 1, "n_hashes": w.HASHES, "n_buckets": w.BUCKETS}
    model = trax.models.ReformerLM(
        attention_type=functools.partial(layers.LSHSelfAttention, **lsh),
        d_attention_key=w.WIDTH // w.HEADS,
        d_attention_value=w.WIDTH // w.HEADS,
        ff_activation=layers.Relu,
        **sizes,
    )
scored = layers.Serial(model, layers.CategoryCrossEntropy())
scored.init((trax.shapes.ShapeDtype((w.BATCH, w.LENGTH), "int32"),) * 2, rng=jax.random.PRNGKey(0))
adam = trax.optimizers.Adam(w.RATE, weight_decay_rate=0.0)
adam.tree_init(scored.weights)
trainer, numbers = trax.optimizers.Trainer(scored, adam), itertools.count()


def step(tokens: np.ndarray) -> None:
    number = next(numbers)
    trainer.one_step((tokens, tokens), jax.random.PRNGKey(number), step=number)
    jax.block_until_ready(trainer.accelerated_model_with_loss.weights)


w.report(step)
