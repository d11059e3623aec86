"""A step of each tuning objective beside TRL's: SmolLM2 in float32, with LoRA of rank 8 on every
layer and nothing recomputed. Each side runs its own trainer, in a process of its own.

usage: scripts/run python scripts/benchmarks/objectives.py PYTHON_WITH_TRL [ROUNDS [JOB ...]]
The model must be in the Hugging Face cache.
"""

import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from processes import Ended, timed, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, PAIRS = 5, 2
PROMPTS, GROUP, REPLY_TOKENS = 1, 8, 32
WORDS = ["the", "of", "and", "water", "light", "stone", "runs", "over", "green", "small"]


def text(words: int, seed: int) -> str:
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


def pairs(first: int, count: int) -> list[dict[str, Any]]:
    """All of one length, so that neither side pads."""
    parts = {"prompt": ("user", 16), "chosen": ("assistant", 64), "rejected": ("assistant", 64)}
    seeds = itertools.count(3 * first)
    return [
        {k: [{"role": who, "content": text(n, next(seeds))}] for k, (who, n) in parts.items()}
        for _ in range(count)
    ]


def questions(first: int, count: int) -> list[dict[str, Any]]:
    """Their replies are nearly all cut short, so both sides sample as many tokens."""
    asked = (f"Write a long story with these words: {text(16, first + n)}" for n in range(count))
    return [{"prompt": [{"role": "user", "content": x}], "answer": "None"} for x in asked]


def ours(config: str, rows: Any, *bindings: str) -> Ended:
    """`rows(first, count)` makes the data."""
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "data")).mkdir()
        for name, own in [("train", rows(1, 64)), ("valid", rows(0, 1))]:
            (data / f"{name}.jsonl").write_text("\n".join(map(json.dumps, own)))
        usual = f"STEPS={STEPS}", "Trainer.log_every=1", "PretrainedLM.recompute=none"
        flags = [f"--config={config}", f"--data={data}", *(f"--gin.{x}" for x in usual + bindings)]
        ended = train(Path(folder, "run"), *flags, cached=True)
    rates = [row["steps_per_second"] for row in ended.output["rows"] if "steps_per_second" in row]
    ended.output = {"step": 1 / statistics.median(rates[1:])}
    return ended


def theirs(name: str, rows: Any, arguments: dict[str, Any], **options: Any) -> dict[str, float]:
    import datasets
    import peft
    import transformers
    import trl

    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    options |= {
        "max_steps": STEPS,
        "save_strategy": "no",
        "model_init_kwargs": {"dtype": "float32"},
    }
    with tempfile.TemporaryDirectory() as folder:
        getattr(trl, f"{name}Trainer")(
            MODEL,
            args=getattr(trl, f"{name}Config")(folder, **options),
            train_dataset=datasets.Dataset.from_list(rows(1, 64)),
            peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
            callbacks=[Clock()],
            **arguments,
        ).train()
    return {"step": statistics.median(np.diff(times))}


def our_dpo() -> Ended:
    return ours("dpo.gin", pairs, f"Trainer.batch_size={PAIRS}")


def their_dpo() -> dict[str, float]:
    return theirs("DPO", pairs, {}, per_device_train_batch_size=PAIRS)


def our_grpo() -> Ended:
    sizes = f"GRPO.group_size={GROUP}", f"GRPO.max_tokens={REPLY_TOKENS}"
    return ours("grpo.gin", questions, f"Trainer.batch_size={PROMPTS}", *sizes)


def their_grpo() -> dict[str, float]:
    def exact_match(completions: Any, answer: Any, **_: Any) -> list[float]:
        return [float(x[0]["content"] == y) for x, y in zip(completions, answer, strict=True)]

    sizes = {"num_generations": GROUP, "max_completion_length": REPLY_TOKENS}
    sizes["per_device_train_batch_size"] = PROMPTS * GROUP
    return theirs("GRPO", questions, {"reward_funcs": exact_match}, **sizes)


def main(python: str, rounds: str = "2", *jobs: str) -> None:
    for job in jobs or [x.removeprefix("our_") for x in globals() if x.startswith("our_")]:
        for _ in range(int(rounds)):
            a, b = globals()[f"our_{job}"](), timed(python, __file__, f"their_{job}")
            own, other = a.output["step"], b.output["step"]
            print(
                f"{job}: {own:.3g} s against {other:.3g} s, {other / own:.2f}x; "
                f"{a.mib:.0f} against {b.mib:.0f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1] in globals():
        print(json.dumps(globals()[sys.argv[1]]()))
    else:
        main(*sys.argv[1:])
