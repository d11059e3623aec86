"""Measures what an export's type loses of a short fine-tune of SmolLM2-135M-Instruct on TREC.

usage: scripts/run python scripts/rounding.py TREC_FOLDER RUN_FOLDER [BINDING ...]
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from ginrail.config import load_config
from ginrail.data.tokenizers import chat_tokens
from ginrail.inference import load
from ginrail.layers import lora
from ginrail.training import Trainer
from trec_chat import conversations

BASE = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
BINDINGS = ["STEPS=8", "SEQ_LEN=32", "Trainer.batch_size=4", "Trainer.eval_examples=4"]
BINDINGS += ["MultifactorSchedule.warmup_steps=1"]
QUESTIONS, WIDTH = 8, 40


def main(trec: Path, run: Path, bindings: list[str]) -> None:
    rows = [json.dumps({"messages": own}) for own in conversations(trec / "train.txt")[:400]]
    (data := run.with_suffix(".jsonl")).write_text("\n".join(rows))
    load_config("finetune_chat.gin", [f"BASE={BASE!r}", *BINDINGS, *bindings], str(data))
    Trainer(output_dir=run).train()
    model, start = load(run), jax.device_get(load(BASE).variables.params)
    variables = jax.device_get(lora.merged(model.variables))
    chats = conversations(trec / "test.txt")[:QUESTIONS]
    prompts = [chat_tokens(model.vocabulary, own[:-1]) for own in chats]
    tokens = np.array([x + [0] * (WIDTH - len(x)) for x in prompts], np.int32)
    replies = [model.vocabulary.encode(own[-1]["content"])[0] for own in chats]

    def loss(params: dict[str, np.ndarray]) -> float:
        """Of the first token of each reply."""
        model.variables = replace(variables, params=params)
        logits = model.predict(tokens)[range(QUESTIONS), [len(x) - 1 for x in prompts]]
        return -float(np.asarray(jax.nn.log_softmax(logits))[range(QUESTIONS), replies].mean())

    def distance(a: dict[str, np.ndarray], b: dict[str, np.ndarray]) -> float:
        return sum(float(np.square(x - b[path]).sum()) for path, x in a.items()) ** 0.5

    tuned = variables.params
    changed = sum(np.count_nonzero(x != start[path]) for path, x in tuned.items())
    print(f"The loss was {loss(start):.3f}, and is {loss(tuned):.3f} in float32.")
    for dtype in (jnp.bfloat16, jnp.float16):
        params = {path: x.astype(dtype).astype(np.float32) for path, x in tuned.items()}
        kept = sum(np.count_nonzero(x != start[path]) for path, x in params.items())
        print(
            f"{dtype.__name__}: loss {loss(params):.3f}, {1 - kept / changed:.0%} of the changed "
            f"weights are as they were, and the error is "
            f"{distance(params, tuned) / distance(tuned, start):.0%} of the update."
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
