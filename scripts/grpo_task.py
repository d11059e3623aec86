"""Teaches SmolLM2-135M-Instruct by GRPO alone to pick the one word of a kind from a list of six.

usage: scripts/run python scripts/grpo_task.py WORK_FOLDER [train's flags]
It counts the right greedy replies to held-out prompts, before and after. With PyTorch and
transformers, it counts them there too, from an export.
"""

import importlib.util
import json
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from ginrail.decoding import Sampler
from ginrail.inference import load
from ginrail.training import exact_match
from trec_chat import MAX_TOKENS, answers_of_transformers

BASE = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = {
    "animal": "cat dog horse fish bird wolf bear mouse",
    "color": "red blue green yellow black white brown purple",
    "food": "bread rice soup apple pie egg meat corn",
    "number": "two three four five six seven eight nine",
    "vehicle": "car bus train boat ship plane bike van",
    "organ": "heart brain lung liver eye ear skin nose",
    "person": "mother father king doctor teacher child girl boy",
}
# Without an example, the model almost never answers in one word, and so earns nothing.
OPENING = [("system", "Pick one."), ("user", "metal: rain iron sofa"), ("assistant", "iron")]
SIZES = {"train": 8000, "valid": 64, "test": 500}
BINDINGS = [
    "STEPS=150",
    "Trainer.batch_size=4",
    f"GRPO.max_tokens={MAX_TOKENS}",
    "MultifactorSchedule.constant=0.0003",
]


def records() -> dict[str, list[dict[str, Any]]]:
    """By split. No two have the same words, in any order."""
    rng, found = random.Random(0), {}
    while len(found) < sum(SIZES.values()):
        kinds = rng.sample(list(KINDS), 6)
        words, right = [rng.choice(KINDS[x].split()) for x in kinds], rng.randrange(6)
        turns = [*OPENING, ("user", f"{kinds[right]}: {' '.join(words)}")]
        prompt = [{"role": role, "content": text} for role, text in turns]
        found[frozenset(words)] = {"prompt": prompt, "answer": words[right]}
    rest = iter(found.values())
    return {name: [next(rest) for _ in range(size)] for name, size in SIZES.items()}


def main(work: Path, flags: list[str]) -> None:
    (work / "data").mkdir(parents=True, exist_ok=True)
    test = (splits := records()).pop("test")
    for name, own in splits.items():
        (work / f"data/{name}.jsonl").write_text("\n".join(map(json.dumps, own)))
    prompts = [row["prompt"] for row in test]

    def report(who: str, replies: list[str]) -> None:
        right = sum(map(exact_match, replies, test))
        print(f"{who}: {right:.0f} of {len(test)} are right ({right / len(test):.1%}).", flush=True)

    greedy = MAX_TOKENS, Sampler(temperature=0)
    report("Before", load(BASE).generate(prompts, *greedy))
    command = [sys.executable, "-m", "ginrail.cli.main"]
    flags = [f"--data={work}/data", *(f"--gin.{x}" for x in BINDINGS), *flags]
    start = time.monotonic()
    train = "train", "--config=grpo.gin", f"--output_dir={work}/run"
    subprocess.run([*command, *train, *flags], check=True)
    print(f"Trained in {(time.monotonic() - start) / 60:.1f} minutes.")
    report("After", load(work / "run").generate(prompts, *greedy))
    if all(map(importlib.util.find_spec, ["torch", "transformers"])):
        output = f"--output={work}/export", "--format=hf", "--dtype=float32"
        subprocess.run([*command, "export", f"{work}/run", *output], check=True)
        report("In transformers", answers_of_transformers(work / "export", prompts))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
