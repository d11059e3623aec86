"""Every shipped config, made small, survives a kill."""

import shutil

import gin
import pytest

from drills.processes import losses, saved_bytes, saved_steps, train, trainer
from ginrail.base.shipped import SHIPPED
from ginrail.config import load_config
from ginrail.training import Trainer
from support import pretrained, samples
from support.commands import command

TEXT, IDX = "--data=text.txt", "--data=idx"
SMALL_REFORMER = [TEXT, "--gin.SEQ_LEN=32", "--gin.ReformerLM.n_layers=2"]
SMALL_REFORMER += ["--gin.ReformerLM.d_model=16", "--gin.ReformerLM.d_ff=16"]
SMALL = {
    "bench_r4k": SMALL_REFORMER,
    "bench_t256": [TEXT, "--gin.SEQ_LEN=32", "--gin.TransformerLM.n_layers=1"],
    "decoder_1b": [
        TEXT,
        "--gin.SEQ_LEN=32",
        "--gin.VOCAB_SIZE=300",
        *(f"--gin.DecoderLM.{x}" for x in ("d_model=64", "d_ff=16", "n_layers=2")),
    ],
    "decoder_tiny": [TEXT],
    "distill": ["--gin.BASE=hf:base", "--gin.TEACHER=hf:base", "--data=chats.jsonl"],
    "dpo": ["--gin.BASE=hf:base", "--data=pairs.jsonl"],
    "finetune_chat": ["--gin.BASE=hf:base", "--data=chats.jsonl", "--gin.SEQ_LEN=64"],
    "finetune_classifier": ["--gin.BASE=hf:base", "--data=labelled", "--gin.CLASSES=6"],
    "finetune_text": ["--gin.BASE=hf:base", TEXT, "--gin.SEQ_LEN=16"],
    "flow_images": [IDX, "--gin.ImageFlow.depth=1"],
    "grpo": [
        *("--gin.BASE=hf:base", "--data=chats.jsonl", "--gin.exact_match.column=completion"),
        "--gin.GRPO.max_tokens=2",
    ],
    "gru_lm": [TEXT, "--gin.GRU.features=16"],
    "lenet_bn": [IDX],
    "lstm_classify": ["--data=labelled", "--gin.LSTM.features=8", "--gin.VOCAB_SIZE=40"],
    "mlp_mnist": [IDX],
    "moe_tiny": [
        TEXT,
        "--gin.Text.pack=True",
        "--gin.Router.bias_rate=0.01",
        "--gin.Trainer.optimizer=@Muon",
    ],
    "ntm_copy": [],
    "reformer": SMALL_REFORMER,
    "reformer_duplication": ["--gin.SEQ_LEN=32"],
    "reformer_duplication_1024": ["--gin.SEQ_LEN=32"],
    "reformer_enwik8": SMALL_REFORMER,
    "reformer_fast": [TEXT, "--gin.SEQ_LEN=32"],
    "reformer_recall": ["--gin.SEQ_LEN=32", "--gin.Recall.pairs=4"],
    "reformer_tiny": [TEXT],
    "resnet": [IDX, "--gin.ResNet.widths=[4, 8]"],
    "reward_model": ["--gin.BASE=hf:base", "--data=pairs.jsonl"],
    "shakespeare_fast": [TEXT],
    "transformer_shakespeare": [TEXT, "--gin.TransformerLM.n_layers=1"],
    "transformer_translate": [
        "--data=parallel",
        "--gin.Translator.n_layers=1",
        "--gin.VOCAB_SIZE=60",
        "--gin.ParallelText.length_buckets=[12]",
    ],
}
# Each has the model and the kind of data of another, or is trained by other tests.
ALIKE = ["bench_r4k", "bench_t256", "decoder_tiny", "reformer_duplication", "reformer_enwik8"]
ALIKE += ["reformer_duplication_1024", "reformer_fast", "reformer_tiny", "shakespeare_fast"]
ALIKE += ["grpo", "distill", "moe_tiny", "finetune_classifier", "reward_model"]


def test_no_shipped_config_is_left_out():
    # These only resize another config, which making them small would undo.
    resized = {"bench_r4k_deep", "bench_r16k", "bench_r64k", "decoder_8b", "decoder_70b"}
    resized |= {"decoder_scaling", "moe_30b", "reformer_8k", "shakespeare_best"}
    assert {*SMALL, *resized} == {path.stem for path in SHIPPED.glob("*.gin")}


@pytest.fixture(params=SMALL)
def flags(request, tmp_path, monkeypatch):
    monkeypatch.chdir(samples.write_all(tmp_path))
    pretrained.write_llama(tmp_path / "base")
    pretrained.write_chats(tmp_path / "chats.jsonl")
    pretrained.write_pairs(tmp_path / "pairs.jsonl")
    small = trainer(batch_size=4, log_every=1, checkpoint_every=13, eval_examples=8, steps=26)
    return [f"--config={request.param}.gin", *SMALL[request.param], *small]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ALIKE, indirect=True)
def test_a_config_passes_its_check(flags):
    assert "No mistake" in command("check", *flags).stdout


@pytest.mark.slow
@pytest.mark.parametrize("flags", [name for name in SMALL if name not in ALIKE], indirect=True)
def test_a_run_that_loses_its_last_checkpoint_ends_as_it_did(tmp_path, flags):
    run = tmp_path / "run"
    command("train", *flags, "--output_dir=run", "--json")
    expected = losses(run), saved_bytes(run, 26)
    shutil.rmtree(run / "checkpoints/26")
    assert "Resuming from step 13" in command("train", *flags, "--output_dir=run", "--json").stderr
    assert (losses(run), saved_bytes(run, 26)) == expected
    assert None not in dict(losses(run)).values()


@pytest.mark.slow
@pytest.mark.release
def test_a_killed_run_ends_as_an_unbroken_one(tmp_path, flags):
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    # The killed run is given more steps than it will take, so its decay gets a length of its own.
    load_config(flags[0].removeprefix("--config="))
    if schedule := gin.get_bindings(Trainer, resolve_references=False).get("schedule"):
        flags.append(f"--gin.{schedule.selector}.steps=40")
    process = train(killed, *flags, *trainer(steps=10**6))
    process.wait_until(lambda: saved_steps(killed))
    process.popen.kill()
    process.ends(-9)
    steps = saved_steps(killed)[-1] + 20
    assert "Resuming" in train(killed, *flags, *trainer(steps=steps)).ends(0).stderr
    train(unbroken, *flags, *trainer(steps=steps)).ends(0)
    assert losses(killed) == losses(unbroken) and None not in dict(losses(killed)).values()
    assert saved_bytes(killed, steps) == saved_bytes(unbroken, steps)
