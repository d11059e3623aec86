"""What `export` and `sample` write, and what they leave alone."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ginrail import RunFailure
from ginrail.config import load_config
from ginrail.data.tokenizers import chat_tokens, prompt_tokens
from ginrail.inference import TrainedModel, load
from ginrail.runs.exports import weights
from ginrail.training import Trainer
from support.checks import assert_close
from support.commands import CASES, command
from support.pretrained import write_llama

EXPORT = Path(__file__).parents[1] / "stored/1/export"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize("format", ["ginrail", "hf"])
def test_an_export_leaves_other_weights_alone(tmp_path, format):
    Path("out").mkdir()
    Path("out/weights.safetensors").write_text("mine")
    model = write_llama(tmp_path / "base")
    told = command("export", model, "--output=out", f"--format={format}", status=2).stderr
    assert "isn't empty" in told and contents("out") == {Path("out/weights.safetensors"): b"mine"}


@pytest.mark.slow
def test_an_export_that_failed_is_finished_unless_other_files_have_come(monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    model = load(shutil.copytree(EXPORT, "run[2]"))
    with monkeypatch.context() as patch, pytest.raises(RunFailure, match="No space"):
        patch.setattr(weights, "write_record", full_disk)
        model.export("lr[0.01]")
    Path("lr[0.01]/notes.txt").write_text("mine")
    before = contents("lr[0.01]")
    command("export", "run[2]", "--output=lr[0.01]", status=2)
    assert contents("lr[0.01]") == before
    Path("lr[0.01]/notes.txt").unlink()
    command("export", "run[2]", "--output=lr[0.01]")
    assert_close(load("lr[0.01]").variables.params, model.variables.params, 0)
    assert not list(Path("lr[0.01]").glob(".*"))
    command("export", "run[2]", "--output=lr[0.01]", status=2)


@pytest.mark.slow
def test_an_export_straight_from_a_trainer_keeps_its_adapters():
    bindings = ["Trainer.lora=@LoRA()", "Trainer.steps=2", "Adam.learning_rate=0.3"]
    load_config(CASES / "micro.gin", bindings, str(CASES / "prose.txt"))
    trainer, tokens = Trainer(output_dir="run"), np.arange(8, dtype=np.int32)[None]
    trainer.train()
    model = TrainedModel(trainer)
    model.export("export")
    assert_close(load("export").predict(tokens), model.predict(tokens), 1e-5)


def test_an_export_for_transformers_goes_into_and_out_of_any_folder(tmp_path):
    base = write_llama(tmp_path / "thesis [old]")
    command("export", base, "--output=lr[0.01]", "--format=hf")
    assert_close(load("hf:lr[0.01]").variables.params, load(base).variables.params, 0)


@pytest.mark.parametrize("name", ["samples.png", "sheet.jpg"])
def test_sample_replaces_only_its_own_pictures(monkeypatch, name):
    class Flow:
        kind = "image generator"

        def draw(self, count, temperature, seed):
            return np.full((count, 2, 2, 1), seed / 10)

    monkeypatch.setattr("ginrail.inference.load", lambda *_: Flow())
    Image.new("L", (1, 1)).save(name)
    before = contents(".")
    assert "didn't write it" in command("sample", "run", f"--output={name}", status=2).stderr
    assert contents(".") == before
    Path(name).unlink()
    for seed in (2, 8):
        command("sample", "run", f"--output={name}", f"--seed={seed}", "--count=1")
        assert np.asarray(Image.open(name)).mean() == pytest.approx(25.5 * seed, abs=2)


OWN = """\
import gin, jax.numpy as jnp
from ginrail.core import child, param
from ginrail.layers import Dense, Embedding, Normal

@gin.configurable
def mixer(tokens):
    x = child("embedding", Embedding(300, 4))(tokens)
    mixing = jnp.tril(param("mixing", (tokens.shape[1],) * 2, Normal(1.0)))
    return child("head", Dense(300))(mixing @ x)
"""


@pytest.mark.slow
def test_a_model_with_no_cache_continues_and_chats_as_full_passes_do(tmp_path):
    base = write_llama(tmp_path / "base")
    Path("mixing.py").write_text(OWN)
    Path("text.txt").write_text("one two three four five six\n" * 300)
    Path("my.gin").write_text(
        "import mixing\nTrainer.model = @mixer\nTrainer.data = @Text()\nText.path = 'text.txt'\n"
        f"Text.seq_len = 520\nText.tokenizer = @PretrainedTokenizer()\n"
        f"PretrainedTokenizer.path = '{base}'\nTrainer.batch_size = 1\nTrainer.steps = 1"
    )
    command("train", "--config=my.gin", "--output_dir=run", "--json")
    model, messages = load("run"), [{"role": "user", "content": "one two"}]
    for flags, start in [
        ([], prompt_tokens(model.vocabulary, "one two")),
        (["--chat"], chat_tokens(model.vocabulary, messages)),
    ]:
        text = list(start)
        for _ in range(6):
            logits = model.predict(np.pad(np.int32([text]), [(0, 0), (0, 520 - len(text))]))
            text.append(int(logits[0, len(text) - 1].argmax()))
        greedy = "--prompt=one two", "--temperature=0", "--max_tokens=6", "--json"
        result = json.loads(command("sample", "run", *greedy, *flags).stdout)
        found = result["messages"][-1]["content"] if flags else result["continuation"]
        assert found == "".join(model.vocabulary.decode(text[len(start) :]))
