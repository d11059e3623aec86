"""Measures what an export's type loses of a short fine-tune of SmolLM2-135M-Instruct on TREC.

usage: scripts/run python scripts/rounding.py TREC_FOLDER RUN_FOLDER [BINDING ...]
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from ginrail.config import load_config
from ginrail.data.tokenizers import chat_tokens
from ginrail.huggingface.exporting import rounded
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

    print(f"The loss was {loss(start):.3f}, and is {loss(variables.params):.3f} in float32.")
    for name, at_random in [("to the nearest", False), ("at random", True)]:
        params = {
            path: rounded(x, "bfloat16", path if at_random else None).astype(np.float32)
            for path, x in variables.params.items()
        }
        print(f"In bfloat16, rounded {name}, it is {loss(params):.3f}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
