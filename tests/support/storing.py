"""Fills a release's folder of tests/stored, from the configs in to_store/:

    PYTHONPATH=tests:scripts python -m support.storing tests/stored/FORMAT

Run it on the oldest supported Python. CI reads forward.jax with that one's JAX too, and an older
JAX can't read a newer one's. It works in a temporary folder, since runs record absolute paths.
"""

import hashlib
import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import safetensors.numpy

from drills.processes import Process, losses, rows, saved_steps
from ginrail.data import HostShard
from ginrail.data.loading.batches import Position, training_batches
from ginrail.inference import load
from support import forms, pretrained, samples, tiny_tokenizers
from support.commands import command

OLDEST_PYTHON = 3, 11
# For each unfinished run, its devices. One that starts from another run follows that.
RUNS = {"mup": 1, "branch": 1, "student": 1, "stages": 1, "experts": 2}
RUNS |= {"preferences": 1, "rewards": 1, "classifier": 1, "new_tokens": 1}
# Each is left at the first of these steps, as if it had been killed before it saved the second.
STOPPED, STEPS = 3, 6
POPULATION = "sweep", "--config=decoder.gin", "--sweep=population.yaml", "--gin.Trainer.steps=9"


def logits_of(model):
    """A few, for a text that has one of the added tokens."""
    tokens = np.array([model.vocabulary.encode("one two nine")], np.int32)
    return model.predict(tokens)[0].ravel()[-20:].tolist()


def last_rows(run):
    """Of each split, without the figures that depend on the machine."""
    of_machine = "second", "time", "wait", "memory", "mfu"
    last = (row for split in ("train", "eval", "test") for row in rows(run, split)[-1:])
    return [{k: x for k, x in row.items() if not any(y in k for y in of_machine)} for row in last]


def trials_of(sweep):
    trials = json.loads(Path(sweep, "sweep.json").read_text())["trials"]
    return [{key: x[key] for key in ("state", "parent", "setting", "value")} for x in trials]


def digests_of(data):
    """The fingerprint of a data set, and a digest of its first batches."""
    splits, digest = data.load(), hashlib.sha256()
    for batch, _ in itertools.islice(training_batches(splits, HostShard(2), 0, Position()), 3):
        digest.update(b"".join(x.tobytes() for x in (*batch.inputs, batch.target, batch.mask)))
    return [splits.fingerprint, digest.hexdigest()[:16]]


def store_sweep_and_export():
    write_sentences("text.txt", 60)
    flags = "--config=small.gin", "--sweep=sweep.yaml", "--output_dir=sweep", "--data=text.txt"
    Process("sweep", *flags, "--trials=1").ends(0)
    command("export", "sweep/trials/000", "--output=export")
    longer = shutil.copytree("sweep/trials/000", Path("longer"))
    train(longer, "--config=longer/config.gin", "--gin.Trainer.steps=6")
    model, text = load("export"), "one two "
    logits = model.predict(np.array([model.vocabulary.encode(text)], np.int32))[0, -1]
    write("expected.json", {"losses": losses(longer), "text": text, "logits": logits.tolist()})
    shutil.rmtree(longer)


def store_fingerprints():
    with tempfile.TemporaryDirectory() as folder:
        found = {name: digests_of(data) for name, data in forms.written(Path(folder)).items()}
    write("fingerprints.json", {"files": found})


def store_unfinished_runs():
    write_data()
    write_models()
    command("prepare", "--config=stages.gin", "--output=data/prepared")
    for name, devices in RUNS.items():
        data = ["--data=data/prepared"] if name == "stages" else []
        train(Path("runs", name), f"--config={name}.gin", *data, devices=devices)
    exports = {
        "exports/average": f"--checkpoint={STOPPED},{STEPS}",
        "exports/hf": "--format=hf",
    }
    for folder, flag in exports.items():
        command("export", "runs/new_tokens", f"--output={folder}", flag)
    expected = {
        "folder": str(Path.cwd()),
        "runs": {name: stop(Path("runs", name)) | {"devices": x} for name, x in RUNS.items()},
        "exports": {x: logits_of(load(x)) for x in ("exports/average", "hf:exports/hf")},
        "population": store_population(),
    }
    write("expected.json", expected)
    shutil.rmtree("models")  # Once it has begun, a run needs none of them.


def stop(run):
    """Takes a finished run back to `STOPPED`, and returns what a resume must give."""
    assert saved_steps(run)[-2:] == [STOPPED, STEPS], run
    expected = {"losses": losses(run), "eval_losses": losses(run, "eval")}
    expected["last_rows"] = last_rows(run)
    shutil.rmtree(run / f"checkpoints/{STEPS}")
    write(run / "run.json", json.loads((run / "run.json").read_text()) | {"exit_status": None})
    model = load(run)
    return expected | {"kind": model.kind, "logits": logits_of(model)}


def store_population():
    """Stops one in its second generation of three, and returns the trials of an unbroken one."""
    Process(*POPULATION, "--output_dir=unbroken").ends(0)
    expected = trials_of("unbroken")
    shutil.rmtree("unbroken")
    sweep = Process(*POPULATION, "--output_dir=population")
    sweep.wait_until(Path("population/trials/002/run.json").exists)
    sweep.popen.send_signal(signal.SIGTERM)
    sweep.ends(75)
    assert len(trials_of("population")) < len(expected)
    return expected


def train(run, *flags, devices=1):
    flags = "train", *flags, f"--output_dir={run}", "--json"
    command(*flags) if devices == 1 else Process(*flags, devices=devices).ends(0)


def write_data():
    for folder in ("data/splits", "data/labelled"):
        Path(folder).mkdir(parents=True)
    names = "words", "other", "splits/train", "splits/valid", "splits/test"
    for seed, name in enumerate(names):
        write_sentences(f"data/{name}.txt", 60, seed)
    pretrained.write_chats(Path("data/chats.jsonl"))
    pretrained.write_pairs(Path("data/pairs.jsonl"))
    labelled = [f"{x} {y},{'low' if x < 'o' else 'high'}" for y in "ab" for x in samples.WORDS]
    for name, lines in {"train": labelled[:12], "valid": labelled[12:]}.items():
        Path(f"data/labelled/{name}.csv").write_text("\n".join(["text,label", *lines]))


def write_sentences(file, count, seed=0):
    Path(file).write_text("\n".join(samples.sentences(count, seed)))


def write_models():
    """A Llama whose tokenizer fills its table, and a peft adapter of it."""
    llama, adapter = Path("models/llama"), Path("models/adapter")
    adapter.mkdir(parents=True)
    size, table = tiny_tokenizers.published(adapter).get_vocab_size(), "model.embed_tokens.weight"
    arrays = pretrained.tensors()
    pretrained.write_llama(llama, arrays | {table: arrays[table][:size]}, vocab_size=size)
    tiny_tokenizers.published(llama)
    config = {"peft_type": "LORA", "base_model_name_or_path": str(llama), "r": 2}
    write(adapter / "adapter_config.json", config)
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {"lora_A": arrays[table][:2], "lora_B": arrays[table][:8, :2].copy()}
    factors = {f"{module}.{name}.weight": x for name, x in factors.items()}
    safetensors.numpy.save_file(factors, adapter / "adapter_model.safetensors")


def write(file, content):
    Path(file).write_text(json.dumps(content, indent=1) + "\n")


def tidy():
    """Git keeps no empty folders, so none are left here either."""
    for name in ("tensorboard", "__pycache__"):
        for folder in list(Path().rglob(name)):
            shutil.rmtree(folder)
    for path in sorted(Path().rglob("*"), reverse=True):
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def store(target):
    if sys.version_info[:2] != OLDEST_PYTHON:
        sys.exit("Run this on Python {}.{}, for its older JAX.".format(*OLDEST_PYTHON))
    if target.exists():
        sys.exit(f"{target} exists, and what a release has stored must never change.")
    with tempfile.TemporaryDirectory(prefix="ginrail-") as scratch:
        # A cache of its own, and a key of its own to sign configs with.
        os.environ["GINRAIL_CACHE"] = os.environ["XDG_CONFIG_HOME"] = f"{scratch}/cache"
        folder = shutil.copytree(Path(__file__).with_name("to_store"), Path(scratch, "stored"))
        with chdir(folder):
            store_fingerprints()
            with chdir("unfinished"):
                store_unfinished_runs()
            store_sweep_and_export()
            tidy()
        shutil.copytree(folder, target)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
