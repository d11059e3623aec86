"""Any of our tokenizers as the files that transformers' AutoTokenizer opens."""

import json
from collections.abc import Mapping
from typing import Any

from ginrail.base.errors import UsageError
from ginrail.data.tokenizers import bundle
from ginrail.data.tokenizers.backends import TOKEN_OPTIONS, TokenizerJson
from ginrail.data.tokenizers.bundle import BundledVocabulary
from ginrail.data.tokenizers.byte import Bytes
from ginrail.data.tokenizers.character import Characters
from ginrail.data.tokenizers.chat import ChatFormat
from ginrail.data.tokenizers.interface import (
    END,
    END_TEXT,
    PADDING,
    PADDING_TEXT,
    SPACE_MARK,
    UNKNOWN,
    UNKNOWN_TEXT,
    Artifacts,
    Tokenizer,
    prompt_tokens,
    vocabulary_of,
)
from ginrail.data.tokenizers.sentence_piece import SentencePiece

_RESERVED = {PADDING: PADDING_TEXT, END: END_TEXT, UNKNOWN: UNKNOWN_TEXT}
_PROBE = "The 12 cafés  weren't open,\n\n so we (all 3) left.\nÇa va? 東京"
# Of a published tokenizer_config.json: what names its own code and files, or is settled elsewhere.
_LEFT_OUT = """
    add_bos_token add_eos_token auto_map backend chat_template is_local merges_file name_or_path
    special_tokens_map_file tokenizer_file vocab_file
"""


def huggingface_files(
    tokenizer: Tokenizer,
    artifacts: Artifacts,
    with_chat_template: bool,
    beside: Mapping[str, bytes] | None = None,
) -> dict[str, bytes]:
    """Each file's content, by name. A pretrained tokenizer always keeps its own chat templates.

    `beside` are files that were published with it, which the run's copy lacks.
    """
    vocabulary = vocabulary_of(tokenizer, artifacts, "The run")
    learnt = artifacts.get(tokenizer.file_name, b"")
    template = ChatFormat(vocabulary).template if with_chat_template else None
    # The generic class takes tokenizer.json as it is, where a model's own rebuilds parts of it.
    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if isinstance(vocabulary, BundledVocabulary):
        converted, template = _of_bundle(vocabulary), template or vocabulary.chat_template
        config = _settings_of(vocabulary, template or "") | config
        files = _published_files(vocabulary, beside or {})
        if isinstance(backend := vocabulary.backend, TokenizerJson):
            config["tokenizer_class"] = backend.needed_class or config["tokenizer_class"]
            files[bundle.TOKENIZER] = backend.file.encode()
        if getattr(tokenizer, "chat_template", None):  # It took the place of this one too.
            files.pop(bundle.TOOL_TEMPLATE, None)
    else:
        converted = _of_ours(tokenizer, learnt)
        converted.add_special_tokens([PADDING_TEXT, END_TEXT])
        config |= {"pad_token": PADDING_TEXT, "eos_token": END_TEXT}
        files = {bundle.PIECES: learnt} if isinstance(tokenizer, SentencePiece) else {}
    if converted.encode(_PROBE).ids != prompt_tokens(vocabulary, _PROBE):
        raise _unfit(tokenizer, "it would give other tokens there")
    files.setdefault(bundle.TOKENIZER, converted.to_str().encode())
    files[bundle.CONFIG] = json.dumps(config | _spelt_out(converted), indent=2).encode()
    return files | ({bundle.TEMPLATE: template.encode()} if template else {})


def _settings_of(vocabulary: BundledVocabulary, template: str) -> dict[str, Any]:
    config = {k: x for k, x in vocabulary.config.items() if k not in _LEFT_OUT.split()}
    end = vocabulary.roles["eos_token"]
    # GPT-2's files leave these to its class. A template has been rendered without them.
    if "eos_token" not in config and end == "<|endoftext|>":
        config = {role: end for role in ("bos_token", "unk_token") if role not in template} | config
    return config | vocabulary.roles


def _published_files(
    vocabulary: BundledVocabulary, beside: Mapping[str, bytes]
) -> dict[str, bytes]:
    """Its SentencePiece model, and its templates but the default."""
    listed = bundle.templates_in(vocabulary.config)
    texts = {f"{bundle.OTHER_TEMPLATES}/{k}.jinja": x for k, x in listed.items() if k != "default"}
    texts |= {k: x for k, x in vocabulary.files.items() if k == bundle.TOOL_TEMPLATE}
    # A template's name comes from a file that anyone may have written.
    files = {name: text.encode() for name, text in texts.items() if name.count("/") == 1}
    return {**beside, **files} | ({bundle.PIECES: vocabulary.pieces} if vocabulary.pieces else {})


def _spelt_out(converted: Any) -> dict[str, Any]:
    """What tokenizer.json implies, for programs that would assume otherwise, as llama.cpp does."""
    added, letter = converted.get_added_tokens_decoder(), converted.encode("a")
    config: dict[str, Any] = {
        "added_tokens_decoder": {
            number: {name: getattr(token, name) for name in ("content", *TOKEN_OPTIONS)}
            for number, token in added.items()
        },
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if not any(letter.special_tokens_mask):
        config["add_bos_token"] = False
    if not {SPACE_MARK, "\u0120"} & set(
        "".join(letter.tokens)
    ):  # The second is a space among bytes.
        config["add_prefix_space"] = False
    return config


def _unfit(tokenizer: Any, reason: str) -> UsageError:
    return UsageError(
        f"{tokenizer} can't be written as a tokenizer.json, since {reason}. "
        "Export in ginrail's own format, or train with ByteLevelBPE."
    )


def _of_ours(tokenizer: Tokenizer, file: bytes) -> Any:
    from tokenizers import Tokenizer as Converted
    from tokenizers import decoders, models

    if isinstance(tokenizer, SentencePiece):
        return _of_pieces(file, _RESERVED)
    if isinstance(tokenizer, Bytes):
        # No character is a token, so each falls back to its bytes.
        names = [PADDING_TEXT, END_TEXT, *(f"<0x{byte:02X}>" for byte in range(END + 1, 256))]
    elif isinstance(tokenizer, Characters):
        names = [*_RESERVED.values(), *json.loads(file)["characters"]]
    else:
        raise _unfit(type(tokenizer).__name__, "it is Python code")
    ids = {name: token for token, name in enumerate(names)}
    if len(ids) < len(names):
        raise _unfit(tokenizer, "its text had the control characters that stand for special tokens")
    is_bytes = isinstance(tokenizer, Bytes)
    options: Any = {"byte_fallback": True} if is_bytes else {"unk_token": UNKNOWN_TEXT}
    converted = Converted(models.BPE(ids, [], **options))
    converted.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return converted


def _of_bundle(vocabulary: BundledVocabulary) -> Any:
    from tokenizers import processors

    backend, start = vocabulary.backend, vocabulary.special_token_ids.start
    if isinstance(backend, TokenizerJson):
        return backend.tokenizer
    converted = _of_pieces(vocabulary.pieces, {n: text for text, n in backend.special.items()})
    converted.add_special_tokens(sorted(backend.special, key=backend.special.__getitem__))
    if start is not None:
        text = backend.text_of(start)
        converted.post_processor = processors.TemplateProcessing(
            single=[text, "$A"], special_tokens=[(text, start)]
        )
    return converted


def _of_pieces(model: bytes, renamed: Mapping[int, str]) -> Any:
    from sentencepiece import sentencepiece_model_pb2
    from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers
    from tokenizers import Tokenizer as Converted

    proto = sentencepiece_model_pb2.ModelProto.FromString(model)
    training, spec = proto.trainer_spec, proto.normalizer_spec
    names = [renamed.get(token, x.piece) for token, x in enumerate(proto.pieces)]
    scores = {name: x.score for name, x in zip(names, proto.pieces, strict=True)}
    if training.model_type == training.UNIGRAM:
        pieces = list(scores.items())
        converted = Converted(models.Unigram(pieces, training.unk_id, training.byte_fallback))
    elif training.model_type == training.BPE:
        # SentencePiece stores no merges: it joins the neighbours that make the best piece.
        best_first = sorted(scores, key=scores.__getitem__, reverse=True)
        cuts = ((x[:i], x[i:]) for x in best_first for i in range(1, len(x)))
        bpe = models.BPE(
            {name: token for token, name in enumerate(names)},
            [(left, right) for left, right in cuts if left in scores and right in scores],
            unk_token=names[training.unk_id],
            fuse_unk=True,
            byte_fallback=training.byte_fallback,
        )
        converted = Converted(bpe)
    else:
        raise _unfit("This SentencePiece model", "its algorithm is neither 'bpe' nor 'unigram'")

    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE_MARK))
    converted.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE_MARK)])
    symbols = sorted((x.piece for x in proto.pieces if x.type == x.USER_DEFINED), key=len)
    converted.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(symbol, "isolated") for symbol in reversed(symbols)]
    )
    undoing = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    converted.decoder = decoders.Sequence(
        [*undoing, decoders.Strip(" ", int(spec.add_dummy_prefix))]
    )
    return converted
