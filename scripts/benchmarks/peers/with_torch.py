"""The Reformers of Hugging Face ('hf') and of reformer-pytorch."""

import math
import sys

import numpy as np
import torch
import workloads as w

device, side = "cuda" if torch.cuda.is_available() else "cpu", math.isqrt(w.LENGTH)
if is_hf := sys.argv[3] == "hf":
    import transformers

    config = transformers.ReformerConfig(
        is_decoder=True,
        use_cache=False,
        vocab_size=w.VOCAB,
        hidden_size=w.WIDTH,
        feed_forward_size=w.HIDDEN,
        hidden_dropout_prob=0.0,
        attn_layers=["lsh"] * w.LAYERS,
        num_attention_heads=w.HEADS,
        attention_head_size=w.WIDTH // w.HEADS,
        lsh_attn_chunk_length=w.CHUNK,
        num_hashes=w.HASHES,
        num_buckets=w.BUCKETS,
        max_position_embeddings=w.LENGTH,
        axial_pos_shape=[side] * 2,
        axial_pos_embds_dim=[w.WIDTH // 2] * 2,
    )
    model = transformers.ReformerModelWithLMHead(config)
else:
    import reformer_pytorch

    model = reformer_pytorch.ReformerLM(
        w.VOCAB,
        w.WIDTH,
        w.LAYERS,
        w.LENGTH,
        causal=True,
        heads=w.HEADS,
        dim_head=w.WIDTH // w.HEADS,
        bucket_size=w.CHUNK,
        n_hashes=w.HASHES,
        ff_chunks=1,
        ff_activation=torch.nn.ReLU,
        axial_position_emb=True,
        axial_position_shape=(side, side),
    )
adam = torch.optim.Adam(model.to(device).train().parameters(), w.RATE)


def step(array: np.ndarray) -> None:
    tokens = torch.from_numpy(array).long().to(device)
    logits = model(tokens).logits if is_hf else model(tokens)
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
    adam.zero_grad()
    loss.backward()
    adam.step()
    loss.item()


w.report(step)
