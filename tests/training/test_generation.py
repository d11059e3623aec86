"""Scores and samples of what a model generates during training."""

import json

import numpy as np
import pytest
import sacrebleu
from PIL import Image

from drills.processes import rows
from ginrail.config.runs import trainer_in
from ginrail.data import Bytes, ParallelText
from ginrail.data.loading.indexed import spread_indices
from ginrail.data.tokenizers import Characters
from ginrail.decoding import Sampler
from ginrail.inference import load
from ginrail.training import GeneratedText, Trainer
from ginrail.training.callbacks import generation
from ginrail_models import Translator
from support import samples
from support.commands import MICRO, command

pytestmark = pytest.mark.slow


def train(folder, *flags, status=0, **bindings):
    flags += tuple(f"--gin.{key.replace('__', '.')}={x}" for key, x in bindings.items())
    return command("train", *flags, f"--output_dir={folder}", "--json", status=status)


def test_a_translator_s_bleu_is_that_of_its_translations(tmp_path, devices):
    devices(2)
    samples.write_all(tmp_path)
    flags = "--config=transformer_translate.gin", f"--data={tmp_path / 'parallel'}"
    sizes = {f"Translator__{k}": x for k, x in [("d_model", 32), ("d_ff", 32), ("n_heads", 2)]}
    sizes |= {"Translator__n_layers": 1, "VOCAB_SIZE": 60, "STEPS": 150}
    train(
        tmp_path / "run",
        *flags,
        **sizes,
        MultifactorSchedule__warmup_steps=10,
        MultifactorSchedule__constant=0.01,
        Trainer__batch_size=16,
        Trainer__callbacks="[@GeneratedText()]",
        Trainer__best_metric="generated/bleu",
        GeneratedText__examples=15,
        ParallelText__eval_split="test",
    )
    row, pairs = (
        rows(tmp_path / "run", "eval")[-1],
        trainer_in(tmp_path / "run").data.held_out_pairs(),
    )
    sources = [pairs[n][0] for n in spread_indices(len(pairs), 15)]
    outputs = load(tmp_path / "run").translate(sources, beams=1)
    references = [source.upper() for source in sources]
    assert row["generated/bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(outputs, [references]).score
    )
    assert row["generated/exact_match"] == np.mean(np.equal(outputs, references))
    assert row["generated/bleu"] > 1 and row["generated/subset"] == 15


@pytest.mark.parametrize(
    ("reference", "tokenizer"),
    [
        ("the cat sat on the mat and looked at the dog", "13a"),
        ("今天的天气很好我们一起去公园散步吧", "zh"),
    ],
)
def test_references_come_whole_from_the_files(tmp_path, monkeypatch, reference, tokenizer):
    def as_taught(decoder, sources, beams):
        return [vocabulary().encode(reference)[:15]] * len(sources)

    def vocabulary():
        return Characters().open((tmp_path / "run/tokenizer/characters.json").read_bytes())

    monkeypatch.setattr(generation, "translate", as_taught)
    for split, count in [("train", 32), ("val", 4)]:
        (tmp_path / f"{split}.en").write_text("".join(f"{count + n}\n" for n in range(count)))
        (tmp_path / f"{split}.de").write_text(f"{reference}\n" * count)
    (tmp_path / "cut.gin").write_text("""
Trainer.data = @ParallelText()
ParallelText.tokenizer = @Characters()
ParallelText.truncate = True
ParallelText.max_len = 16
Trainer.model = @Translator()
Translator.vocab_size = 256
Translator.d_model = 32
Translator.d_ff = 32
Translator.n_layers = 1
Trainer.batch_size = 8
Trainer.steps = 1
Trainer.callbacks = [@GeneratedText()]
""")
    ended = train(tmp_path / "run", f"--config={tmp_path / 'cut.gin'}", f"--data={tmp_path}")
    row = json.loads(ended.stdout)
    expected = sacrebleu.corpus_bleu([reference[:15]] * 4, [[reference] * 4], tokenize=tokenizer)
    assert row["generated/bleu"] == pytest.approx(expected.score) and 10 < expected.score < 90
    assert row["generated/exact_match"] == 0


def test_sentences_that_were_trained_on_before_the_data_changed_aren_t_scored(
    tmp_path, monkeypatch
):
    counts = []

    def counting(decoder, sources, beams):
        counts.append(len(sources))
        return sources

    monkeypatch.setattr(generation, "translate", counting)
    for steps, cut in enumerate([36, 30], 1):
        for split, numbers in [("train", range(cut)), ("val", range(cut, 40))]:
            for language in "en", "de":
                (tmp_path / f"{split}.{language}").write_text("".join(f"{n}\n" for n in numbers))
        data = ParallelText(str(tmp_path), tokenizer=Bytes(), max_len=8)
        model = Translator(256, d_model=8, d_ff=8, n_layers=1, n_heads=2)
        options = {"batch_size": 8, "steps": steps, "callbacks": [GeneratedText()]}
        row = Trainer(model, data, tmp_path / "run", **options).train(accept_changes=True)
    assert counts == [4, 4] and row["generated/exact_match"] == 1


@pytest.mark.parametrize("pack", [False, True])
def test_a_chat_model_s_replies_are_matched_and_shown(tmp_path, pack):
    answers = {"a": "yes", "b": "no", "c": "maybe"}
    pairs = [(f"{n:02}{key}", x) for n in range(60) for key, x in answers.items()]
    lines = [json.dumps({"prompt": prompt, "completion": x}) for prompt, x in pairs]
    (tmp_path / "chat.jsonl").write_text("\n".join(lines))
    (tmp_path / "chat.gin").write_text(f"""
Trainer.data = @Chat()
Chat.seq_len = 64
Chat.pack = {pack}
Trainer.model = @DecoderLM()
DecoderLM.d_model = 32
DecoderLM.n_layers = 1
Adam.learning_rate = 0.01
Trainer.batch_size = 8
Trainer.steps = 300
Trainer.eval_every = 1000
Trainer.callbacks = [@GeneratedText(), @Samples()]
Samples.prompts = [[{{'role': 'user', 'content': '07c'}}]]
Samples.temperature = 0
""")
    flags = f"--config={tmp_path / 'chat.gin'}", f"--data={tmp_path / 'chat.jsonl'}"
    untrained = json.loads(train(tmp_path / "run", *flags, Trainer__steps=1).stdout)
    trained = json.loads(train(tmp_path / "run", *flags).stdout)
    assert untrained["generated/exact_match"] < 0.5 and trained["generated/exact_match"] == 1
    assert (tmp_path / "run/samples/300-sample_0.txt").read_text().strip() == "maybe"


def test_running_text_is_sampled_and_not_scored(tmp_path):
    said = train(tmp_path, *MICRO, status=2, Trainer__callbacks="[@GeneratedText()]").stderr
    assert "use Samples" in said
    train(tmp_path, *MICRO, Trainer__callbacks="[@Samples()]", Samples__prompts="['The ']")
    expected = "The " + load(tmp_path).generate("The ", 100, Sampler(0.8))
    assert (tmp_path / "samples/20-sample_0.txt").read_bytes().decode() == expected


def test_a_flow_s_images_are_logged(tmp_path):
    samples.write_all(tmp_path)
    flags = "--config=flow_images.gin", f"--data={tmp_path / 'idx'}"
    train(
        tmp_path / "run", *flags, STEPS=1, Trainer__batch_size=4, Trainer__callbacks="[@Samples()]"
    )
    expected = np.hstack(load(tmp_path / "run").draw(8, 0.8))[..., 0] * 255
    np.testing.assert_allclose(Image.open(tmp_path / "run/samples/1-images.png"), expected, atol=1)
