"""The two libraries that run pretrained tokenizers, behind one interface.

Each has a `size`; the `special` tokens, which are matched in a text as they stand, such as
<|im_end|>; and their `roles`, such as 'eos_token', as far as the tokenizer's own file says.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

TOKEN_OPTIONS = "single_word", "lstrip", "rstrip", "normalized", "special"


class TokenizerJson:
    """`named` are the tokens that tokenizer_config.json gives a role."""

    def __init__(self, content: str, config: Mapping[str, Any], named: Sequence[str]) -> None:
        import tokenizers

        try:
            self.tokenizer = tokenizers.Tokenizer.from_str(content)
        except Exception as error:  # The library raises no narrower type.
            raise ValueError(error) from None
        self.roles = {"pad_token": x["pad_token"]} if (x := self.tokenizer.padding) else {}
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        # The class that transformers needs in order to read the file as we do, if any.
        self.needed_class: str | None = None
        splitter, listed = self.tokenizer.pre_tokenizer, self._added()
        is_gpt2 = str(config.get("tokenizer_class")).startswith("GPT2Tokenizer")
        if is_gpt2 and str(splitter).startswith("Sequence(pretokenizers=[Digits("):
            # As transformers reads SmolLM2's file. It matters for spaces before a digit alone.
            self.tokenizer.pre_tokenizer, self.needed_class = splitter[1], config["tokenizer_class"]
        for _, token in sorted((int(n), x) for n, x in _added_in(config).items()):
            options = {name: token[name] for name in TOKEN_OPTIONS if name in token}
            self.tokenizer.add_tokens([tokenizers.AddedToken(token["content"], **options)])
        added = {token.content for token in self.tokenizer.get_added_tokens_decoder().values()}
        self.tokenizer.add_special_tokens([text for text in named if text not in added])
        self.special = {
            token.content: number
            for number, token in self.tokenizer.get_added_tokens_decoder().items()
            if token.special or token.content in named
        }
        self.size = max(self.tokenizer.get_vocab().values()) + 1
        # The file itself, unless it lacks some of the tokens.
        self.file = content if self._added() == listed else self.tokenizer.to_str()

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this skips the offsets, and lets other threads run.
        (encoding,) = self.tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return encoding.ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def text_of(self, token: int) -> str:
        return self.tokenizer.id_to_token(token) or ""

    def id_of(self, text: str) -> int | None:
        return self.tokenizer.token_to_id(text)

    def _added(self) -> set[int]:
        return set(self.tokenizer.get_added_tokens_decoder())


class SentencePieceModel:
    """SentencePiece never finds <s> in a text, as a chat template needs, so that is done here."""

    def __init__(self, content: bytes, config: Mapping[str, Any]) -> None:
        import sentencepiece

        self._model = model = sentencepiece.SentencePieceProcessor(model_proto=content)
        roles = {"bos": model.bos_id(), "eos": model.eos_id(), "pad": model.pad_id()}
        self.roles = {f"{role}_token": model.id_to_piece(n) for role, n in roles.items() if n >= 0}
        self.special = {model.id_to_piece(n): n for n in range(len(model)) if model.is_control(n)}
        self.special |= {token["content"]: int(n) for n, token in _added_in(config).items()}
        self._texts = {token: text for text, token in self.special.items()}
        self.size = max([len(model) - 1, *self._texts]) + 1
        longest_first = sorted(self.special, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        has_start = roles["bos"] >= 0 and config.get("add_bos_token", True)
        self._start = [roles["bos"]] if has_start else []

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokens = list(self._start) if add_special_tokens else []
        for part in self._pattern.split(text):
            tokens += [self.special[part]] if part in self.special else self._model.encode(part)
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        # It shows nothing for a control token, and passes a piece that it lacks through.
        pieces = [x + "\0" if x in self.special else x for x in map(self.text_of, tokens) if x]
        text = self._model.decode_pieces(pieces)
        return re.sub(f"{self._pattern.pattern}\0", r"\1", text)

    def text_of(self, token: int) -> str:
        is_piece = 0 <= token < len(self._model)
        return self._texts.get(token) or (self._model.id_to_piece(token) if is_piece else "")

    def id_of(self, text: str) -> int | None:
        token = self.special.get(text, self._model.piece_to_id(text))
        return token if self.text_of(token) == text else None


def _added_in(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("added_tokens_decoder") or {}
