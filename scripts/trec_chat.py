"""Tunes a chat model to name the class of TREC's questions, and scores it on the test split.

usage: scripts/run python scripts/trec_chat.py TREC_FOLDER WORK_FOLDER [train's flags]
With PyTorch and transformers, it also counts the answers that differ there after an export.
"""

import importlib.util
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from ginrail.decoding import Sampler
from ginrail.inference import load

CLASSES = ["description", "entity", "abbreviation", "person", "location", "number"]
BINDINGS = [
    "STEPS=250",
    "SEQ_LEN=64",
    "Chat.length_buckets=[32]",
    "MultifactorSchedule.constant=0.001",
]
MAX_TOKENS = 4


def conversations(file: Path) -> list[list[dict[str, str]]]:
    rows = (line.split(maxsplit=1) for line in file.read_text("cp1252").splitlines())
    turns = [("Classify.", question, CLASSES[int(label)]) for label, question in rows]
    roles = ["system", "user", "assistant"]
    return [[{"role": r, "content": x} for r, x in zip(roles, own, strict=True)] for own in turns]


def answers_of_transformers(folder: Path, prompts: list[Any]) -> list[str]:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    answers = []
    for start in range(0, len(prompts), 25):
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        inputs = tokenizer.apply_chat_template(prompts[start : start + 25], **options)
        replies = model.generate(**inputs, max_new_tokens=MAX_TOKENS)[
            :, inputs["input_ids"].shape[1] :
        ]
        answers += tokenizer.batch_decode(replies, skip_special_tokens=True)
    return answers


def main(trec: Path, work: Path, flags: list[str]) -> None:
    work.mkdir(parents=True, exist_ok=True)
    rows = [json.dumps({"messages": own}) for own in conversations(trec / "train.txt")]
    (work / "chats.jsonl").write_text("\n".join(rows))
    command = [sys.executable, "-m", "ginrail.cli.main", "train", "--config=finetune_chat.gin"]
    command += [f"--data={work}/chats.jsonl", f"--output_dir={work}/run"]
    start = time.monotonic()
    subprocess.run([*command, *(f"--gin.{x}" for x in BINDINGS), *flags], check=True)
    print(f"Trained in {(time.monotonic() - start) / 60:.1f} minutes.")

    model, test = load(work / "run"), conversations(trec / "test.txt")
    answers = [model.generate(own[:-1], MAX_TOKENS, Sampler(temperature=0)) for own in test]
    right = sum(answer == own[-1]["content"] for answer, own in zip(answers, test, strict=True))
    print(f"{right} of {len(test)} answers are right.")
    if all(map(importlib.util.find_spec, ["torch", "transformers"])):
        output = f"--output={work}/export", "--format=hf", "--dtype=float32"
        subprocess.run([*command[:3], "export", f"{work}/run", *output], check=True)
        theirs = answers_of_transformers(work / "export", [own[:-1] for own in test])
        print(
            f"{sum(a != b for a, b in zip(answers, theirs, strict=True))} differ in transformers."
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
