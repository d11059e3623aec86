"""`check` and `plan` for runs that have an objective."""

import json

import jax
import numpy as np
import pytest

from ginrail.checks import plan as planning
from ginrail.checks.deep import CHECKS, finding
from ginrail.checks.plan import describe, example_batch, plan
from ginrail.checks.search import search
from ginrail.checks.subject import ModelUnderTest
from ginrail.config import load_config
from ginrail.core import child, transform
from ginrail.data import Arrays, Bytes, Chat, LabelledText, Mixture, Preferences, Prompts
from ginrail.layers import Dense, Embedding
from ginrail.parallel.topologies import Topology
from ginrail.training import DPO, GRPO, CurrentModel, Distill, Objective, Trainer
from ginrail_models import DecoderLM
from support import pretrained

SMALL = DecoderLM(256, 8, 8, n_layers=1, n_heads=2)


def write(file, longest=5):
    """One of its prompts has so many bytes, and the others a few."""
    prompts = [f"{n} +".ljust(longest * (n == 7), ".") for n in range(40)]
    rows = {
        "prompts": [{"prompt": x, "answer": "1"} for x in prompts],
        "pairs": [{"prompt": x, "chosen": "1", "rejected": "2"} for x in prompts],
        "labelled": [{"text": x, "label": n % 2} for n, x in enumerate(prompts)],
    }.get(file.stem, [{"prompt": x, "completion": "1"} for x in prompts])
    file.write_text("\n".join(map(json.dumps, rows)))
    return str(file)


def load_shipped(folder, config, *bindings):
    if not (folder / "base").exists():
        pretrained.write_llama(folder / "base", max_position_embeddings=512)
    data = {"grpo.gin": "prompts", "distill.gin": "chats"}.get(config, "pairs")
    teacher = [f"TEACHER=hf:{folder}/base"] * (config == "distill.gin")
    load_config(
        config, [f"BASE=hf:{folder}/base", *teacher, *bindings], write(folder / f"{data}.jsonl")
    )


class Reinforce(Objective):
    def prepare(self, batch, model):
        return batch._replace(features={"gain": model.predict(*batch.inputs)[..., 1]})

    def __call__(self, models, batch):
        gains = models.trained(*batch.inputs)[..., 0] * batch.features["gain"]
        return {"loss": (-gains.sum(), batch.mask.sum())}


@pytest.mark.parametrize("name", ["pairs", "chats", "prompts", "labelled", "mixture"])
def test_a_plan_is_for_the_widest_batch_and_not_the_first(tmp_path, name):
    def chats(path):
        return Chat(path, None, plain=True)

    path = write(tmp_path / f"{name}.jsonl", 300)
    data, options = {
        "pairs": (Preferences(path, None, plain=True), {"objective": DPO()}),
        "chats": (chats(path), {"objective": Distill("teacher")}),
        "prompts": (Prompts(path, 320, plain=True), {"objective": GRPO(max_tokens=64)}),
        "labelled": (LabelledText(path, tokenizer=Bytes(), max_len=512), {}),
        "mixture": (Mixture([chats(write(tmp_path / "short.jsonl")), chats(path)]), {}),
    }[name]
    batch = example_batch(Trainer(SMALL, data, metrics={}, **options))
    assert batch.inputs[0].shape[1] >= 300 * (2 if name == "pairs" else 1)
    assert name != "prompts" or batch.target.shape == (1, 8 * 64)


@pytest.mark.slow
def test_a_plan_counts_the_caches_of_grpo_s_replies(tmp_path, monkeypatch, devices):
    devices(2)
    model = DecoderLM(256, 64, 8, n_layers=8, n_heads=2, recompute="layers")
    data = Prompts(write(tmp_path / "prompts.jsonl"), 128, plain=True)
    options = {"objective": GRPO(group_size=2, max_tokens=70), "metrics": {}}
    trainer = Trainer(model, data, batch_size=128, microbatches=64, **options)
    current = CurrentModel(transform(model), data.spec, {})
    # A device's rows x layers x keys and values x positions x width x 4 bytes.
    caches = 128 * 8 * 2 * current._decoder_for(8 + 70).capacity * 64 * 4
    monkeypatch.setattr(planning, "local_topology", lambda: Topology(jax.devices(), caches))
    figures = plan(trainer)
    peaks, text = figures["peaks"], describe(figures)
    beside_state = peaks["sampling"] - figures["state_bytes_per_device"]
    assert peaks["step"] < caches < beside_state < 2.5 * caches
    assert not figures["fits"] and "GRPO.group_size" in text and "microbatches" not in text


@pytest.mark.slow
def test_the_bindings_that_are_suggested_for_a_pretrained_model_load(
    tmp_path, monkeypatch, devices
):
    devices(2)
    load_shipped(tmp_path, "grpo.gin", "GRPO.max_tokens=9")
    choices = search(Trainer())["choices"]
    assert {x["bindings"]["Trainer.sequence_parallel"] for x in choices} == {1, 2}
    load_shipped(tmp_path, "grpo.gin", *(f"{k}={x}" for k, x in choices[0]["bindings"].items()))

    refused = {"refusal": "It is too big.", "peaks": {}, "peak_bytes_per_device": 0}
    monkeypatch.setattr(planning, "_figures", lambda *_: refused)
    load_shipped(tmp_path, "dpo.gin")
    remedies = plan(Trainer())["remedies"][:-1]
    assert "PretrainedLM.residual_precision = 'bfloat16'" in remedies
    load_shipped(tmp_path, "dpo.gin", *remedies)


@pytest.mark.slow
def test_what_another_objective_prepares_is_neither_counted_nor_blamed(tmp_path):
    tokens = np.arange(32).reshape(4, 8) % 9
    trainer = Trainer(
        lambda x: child("head", Dense(9))(child("embedding", Embedding(9, 4))(x)),
        Arrays((tokens, tokens[:, 0])),
        tmp_path,
        objective=Reinforce(),
        batch_size=4,
        metrics={},
    )
    text = describe(plan(trainer))
    assert "Not counted what Reinforce.prepare" in text and "It fits" not in text
    assert finding(ModelUnderTest(trainer), "missing gradients").verdict == "skipped"


@pytest.mark.slow
@pytest.mark.parametrize("config", ["grpo.gin", "dpo.gin", "distill.gin"])
def test_the_shipped_objectives_pass_the_deep_checks(tmp_path, config):
    load_shipped(tmp_path, config)
    subject = ModelUnderTest(Trainer(output_dir=tmp_path / "run"))
    found = {name: finding(subject, name) for name in CHECKS if name != "exact resume"}
    assert {x.verdict for x in found.values()} == {"passed"}, found
