"""A tokenizer's files in Hugging Face's layout, kept as one file, and the vocabulary in them."""

import base64
import contextlib
import functools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ginrail.base.errors import UsageError
from ginrail.data.tokenizers import templates
from ginrail.data.tokenizers.backends import SentencePieceModel, TokenizerJson
from ginrail.data.tokenizers.interface import SpecialTokens, without_first_space

FORMAT_VERSION = 1

TOKENIZER, PIECES, CONFIG = "tokenizer.json", "tokenizer.model", "tokenizer_config.json"
TEMPLATE, GENERATION = "chat_template.jinja", "generation_config.json"
OTHER_TEMPLATES = "additional_chat_templates"
TOOL_TEMPLATE = f"{OTHER_TEMPLATES}/tool_use.jinja"
SPECIAL_TOKENS, MODEL = "special_tokens_map.json", "config.json"

_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# A chat model's eos_token ends a turn, and a lone tokenizer.json names none.
_ENDS_OF_TEXT = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"


def packed(files: Mapping[str, bytes]) -> bytes:
    texts = {
        name: (base64.b64encode(content) if name == PIECES else content).decode("utf-8-sig")
        for name, content in sorted(files.items())
    }
    return json.dumps({"format_version": FORMAT_VERSION, "files": texts}).encode()


@functools.lru_cache(2)
def opened(bundle: bytes) -> "BundledVocabulary":
    contents = json.loads(bundle)
    if contents["format_version"] > FORMAT_VERSION:
        raise UsageError("This run's tokenizer was stored by a newer ginrail. Upgrade ginrail.")
    return BundledVocabulary(contents["files"])


class BundledVocabulary:
    """A vocabulary with its own special tokens, and perhaps a chat template."""

    def __init__(self, files: Mapping[str, str]) -> None:
        def settings(name: str) -> dict[str, Any]:
            return dict(json.loads(files.get(name, "{}")))

        self.files = files
        self.config = config = settings(SPECIAL_TOKENS) | settings(CONFIG)
        named = {role: _text_of(config[role]) for role in _ROLES if config.get(role)}
        self.pieces = base64.b64decode(files.get(PIECES, ""))
        self.backend: TokenizerJson | SentencePieceModel
        if TOKENIZER in files:
            more = config.get("additional_special_tokens") or config.get("extra_special_tokens")
            others = map(_text_of, more.values() if isinstance(more, dict) else more or ())
            self.backend = TokenizerJson(files[TOKENIZER], config, [*named.values(), *others])
        else:
            self.backend = SentencePieceModel(self.pieces, config)
        self.size = self.backend.size
        self.chat_template = files.get(TEMPLATE) or templates_in(config).get("default")
        # What a template can refer to, such as eos_token.
        self.roles = self.backend.roles | named
        self.special_token_ids = ids = self._special_ids(settings(MODEL) | settings(GENERATION))
        self.roles.setdefault("eos_token", self.backend.text_of(ids.ends[0]))
        if ids.start is not None:
            self.roles.setdefault("bos_token", self.backend.text_of(ids.start))

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(_without_surrogates(text), add_special_tokens=False)

    def encode_prompt(self, text: str) -> list[int]:
        return self.backend.encode(_without_surrogates(text), add_special_tokens=True)

    def encode_continuation(self, text: str) -> list[int]:
        return without_first_space(self, text)

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """A word's first token comes with the space before it, as after a prompt."""
        before = self.encode("a")
        skipped, waiting, text = len(self.backend.decode(before)), [], ""
        for token in tokens:
            waiting.append(int(token))
            text = self.backend.decode(before + waiting)[skipped:]
            if not text.endswith("\ufffd"):
                yield text
                waiting, text = [], ""
        if rest := text.rstrip("\ufffd"):
            yield rest

    def _special_ids(self, generation: Mapping[str, Any]) -> SpecialTokens:
        special, listed = self.backend.special, generation.get("eos_token_id")
        found = [special.get(self.roles.get("eos_token", ""))]
        found += listed if isinstance(listed, list) else [listed]
        found += [special.get(text) for text in (*_ENDS_OF_TEXT, self.end_of_turn())]
        ends = [token for token in found if isinstance(token, int) and 0 <= token < self.size]
        if not ends:
            raise UsageError(
                f"The tokenizer has no token that ends a text. Put a {CONFIG} beside it that "
                'names one, as in {"eos_token": "</s>"}.'
            )
        bare, prompt = self.encode("a"), self.encode_prompt("a")
        return SpecialTokens(
            special.get(self.roles.get("pad_token", ""), ends[0]),
            prompt[0] if prompt[: len(bare)] != bare else None,
            tuple(dict.fromkeys(ends)),
        )

    def end_of_turn(self, others: Iterable[str] = ()) -> str:
        """The special token that the template puts after a reply, which may be listed nowhere; or
        one of the `others`."""
        after = ""
        if self.chat_template:
            with contextlib.suppress(UsageError):  # Only chats need a template that works.
                after = templates.after_reply(self.chat_template, **self.roles).lstrip()
        return max(filter(after.startswith, [*self.backend.special, *others]), key=len, default="")

    def untaught(self, known_ends: Collection[int]) -> set[int]:
        """The special tokens of the template, for a model that doesn't stop where its turns end.
        Many a base model lists them, and was never trained on them."""
        special, end = self.backend.special, self.end_of_turn()
        if not end or special[end] in known_ends:
            return set()
        written = {special[x] for x in special if x == end or x in str(self.chat_template)}
        return written - {*known_ends, self.special_token_ids.start}


def _text_of(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def templates_in(config: Mapping[str, Any]) -> dict[str, str]:
    """By name, since some models list several, such as one for tools."""
    found = config.get("chat_template") or {}
    if isinstance(found, list):
        return {item["name"]: item["template"] for item in found}
    return {"default": found} if isinstance(found, str) else dict(found)


def _without_surrogates(text: str) -> str:
    """A command line's stray bytes arrive as surrogates, which the libraries refuse."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)
