"""A pretrained model beside transformers: a LoRA step, decoding and prefill, all in float32.

usage: scripts/run python scripts/benchmarks/pretrained.py PYTHON_WITH_TORCH_AND_PEFT [ROUNDS [JOB]]
A job is lora, generation, batch or groups. The model must be in the Hugging Face cache. Each
measurement has a process of its own, and the two sides take turns.
"""

import functools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from processes import HUGE_PAGES, timed

MODEL, VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152
BATCH, LENGTH, STEPS = 4, 128, 5
PROMPT, NEW_TOKENS = 1000, 32
# Of a batch's prompts: the model's chat template around a short question.
LENGTHS = range(33, 65)


def tokens(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(3, VOCABULARY, shape, np.int32)


def median_seconds(action: Callable[[], Any], count: int = 3) -> float:
    """After one call to warm up."""
    times = []
    for _ in range(count + 1):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def generation(generate: Callable[[int, int], Any]) -> dict[str, float]:
    """`generate(the prompt's length, new tokens)` is greedy."""
    first = median_seconds(lambda: generate(16, 1))
    return {
        "a token": (median_seconds(lambda: generate(16, 1 + NEW_TOKENS)) - first) / NEW_TOKENS,
        "the first token": median_seconds(lambda: generate(PROMPT, 1)),
    }


def batch(generate: Callable[[list[list[int]], int], Any], repeats: int) -> dict[str, float]:
    """`generate(prompts, new tokens)` samples at temperature 1, as TRL's GRPO does."""
    different = [row[:n].tolist() for row, n in zip(tokens(32, 64), LENGTHS, strict=True)]
    prompts = [x for x in different[repeats - 1 :: repeats] for _ in range(repeats)]
    generate(prompts, 2)
    start = time.perf_counter()
    generate(prompts, NEW_TOKENS)
    name = f"{NEW_TOKENS} tokens for {32 // repeats} x {repeats} prompts"
    return {name: time.perf_counter() - start}


def our_lora() -> dict[str, float]:
    from ginrail.data import Arrays
    from ginrail.optim import AdamW
    from ginrail.training import LoRA, PretrainedLM, Trainer

    x = tokens(BATCH, LENGTH + 1)
    with tempfile.TemporaryDirectory() as folder:
        model, data = PretrainedLM(f"hf:{MODEL}"), Arrays((x[:, :-1], x[:, 1:]))
        options = {"batch_size": BATCH, "steps": STEPS, "log_every": 1, "loss_chunk_size": 1024}
        Trainer(model, data, folder, AdamW, lora=LoRA("blocks"), **options).train()
        rows = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
    return {"a LoRA step": statistics.median(1 / row["steps_per_second"] for row in rows[1:])}


def their_lora() -> dict[str, float]:
    import peft
    import torch

    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model, x = (
        peft.get_peft_model(their_model(), config),
        torch.tensor(tokens(BATCH, LENGTH)).long(),
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    def step() -> None:
        model(x, labels=x, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"a LoRA step": median_seconds(step, STEPS - 1)}


def our_generation() -> dict[str, float]:
    from ginrail.decoding import Sampler
    from ginrail.inference import load

    model = load(f"hf:{MODEL}")
    return generation(lambda n, more: model.sample([tokens(n)], more, Sampler(0)))


def our_batch(repeats: int = 1) -> dict[str, float]:
    from ginrail.decoding import Sampler
    from ginrail.inference import load

    model = load(f"hf:{MODEL}")
    return batch(lambda prompts, more: model.sample(prompts, more, Sampler()), repeats)


def their_batch(repeats: int = 1) -> dict[str, float]:
    import torch

    model = their_model().eval()

    def generate(prompts: list[list[int]], more: int) -> Any:
        x = torch.tensor([[0] * (max(LENGTHS) - len(row)) + row for row in prompts])
        settings = {"do_sample": True, "top_k": 0, "eos_token_id": None}
        return model.generate(x, attention_mask=(x != 0).long(), max_new_tokens=more, **settings)

    return batch(generate, repeats)


# As a step of GRPO has them.
our_groups, their_groups = (functools.partial(side, 8) for side in (our_batch, their_batch))


def their_generation() -> dict[str, float]:
    import torch

    model = their_model().eval()

    def generate(length: int, more: int) -> Any:
        x = torch.tensor(tokens(1, length)).long()
        return model.generate(x, max_new_tokens=more, min_new_tokens=more, do_sample=False)

    return generation(generate)


def their_model() -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")


def reformer_prefill() -> dict[str, float]:
    import jax

    from ginrail.config import load_config
    from ginrail.core import transform
    from ginrail.decoding import Decoder
    from ginrail.training import Trainer

    load_config("bench_r4k.gin")
    model, x = transform(Trainer().model), tokens(1, 2000) % 256
    variables, apply = jax.jit(model.init)(jax.random.key(0), x[:, :8]), jax.jit(model.apply)
    decoder = Decoder(model, variables, 4096)
    return {
        "prefill": median_seconds(lambda: jax.block_until_ready(decoder.prefill(x.tolist())), 9),
        "a full pass": median_seconds(lambda: jax.block_until_ready(apply(variables, None, x)), 9),
    }


def importing(folder: str) -> dict[str, float]:
    """MiB above this process when idle, to read the model into shards on 8 devices."""
    import jax

    from ginrail.inference import load

    def resident(key: str) -> float:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024

    jax.block_until_ready(jax.numpy.ones(1))
    idle = resident("VmRSS")
    params = load(f"hf:{folder}", bindings=["Trainer.sharded=True"]).variables.params
    assert all(
        len(x.addressable_shards) == 8 and not x.is_fully_replicated for x in params.values()
    )
    return {
        "peak": resident("VmHWM") - idle,
        "weights": sum(x.nbytes for x in params.values()) / 2**20,
    }


def write_2_gb(folder: str) -> dict[str, float]:
    import transformers

    sizes = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 13}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes, num_attention_heads=12)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return {}


def compared(python: str, rounds: int, only: list[str]) -> Iterator[str]:
    def ours(*arguments: str, **environment: str) -> Any:
        return timed(sys.executable, __file__, *arguments, **HUGE_PAGES, **environment)

    for job in only or ("lora", "generation", "batch", "groups"):
        pairs = [
            (ours(f"our_{job}"), timed(python, __file__, f"their_{job}")) for _ in range(rounds)
        ]
        for name in pairs[0][0].output:
            seconds = [(a.output[name], b.output[name]) for a, b in pairs]
            yield f"{name}: " + "; ".join(
                f"{a:.3g} s against {b:.3g} s, {b / a:.2f}x" for a, b in seconds
            )
        yield f"{job}, peak MiB: " + "; ".join(f"{a.mib:.0f} against {b.mib:.0f}" for a, b in pairs)
    if only:
        return
    yield f"a Reformer on 2,000 tokens, in seconds: {ours('reformer_prefill').output}"
    with tempfile.TemporaryDirectory() as folder:
        timed(python, __file__, "write_2_gb", folder)
        devices = "--xla_force_host_platform_device_count=8"
        yield f"importing, in MiB: {ours('importing', folder, XLA_FLAGS=devices).output}"


if __name__ == "__main__":
    if sys.argv[1] in globals():
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
    else:
        for line in compared(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 2, sys.argv[3:]):
            print(line, flush=True)
