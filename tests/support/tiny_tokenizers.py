"""Tokenizers as models publish them, small enough to build in a test."""

import io
import json

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from support.samples import sentences

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def published(folder, template=CHATML, adds_start=False):
    """0 and 1 are ordinary tokens, as in GPT-2, and the end of a turn also pads."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(sentences(50), trainer)
    tokenizer.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>", "<|eot|>", "<|stop|>"])
    if adds_start:
        start = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    ends = {"eos_token_id": [tokenizer.token_to_id("<|stop|>")]}
    (folder / "generation_config.json").write_text(json.dumps(ends))
    return tokenizer


def pieces(file, algorithm="bpe"):
    """With Llama 2's ids: 0 is unknown, 1 starts and 2 ends."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(50)),
        model_writer=model,
        vocab_size=300,
        model_type=algorithm,
        byte_fallback=True,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    file.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
