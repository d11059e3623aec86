"""A tokenizer that comes with a model."""

import itertools
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ginrail.base import hub
from ginrail.base.errors import UsageError, first_line
from ginrail.base.paths import as_path
from ginrail.base.patterns import as_list
from ginrail.base.ranges import RunPath
from ginrail.data.tokenizers import bundle, llama, templates
from ginrail.data.tokenizers.export import huggingface_files

_MODELS = bundle.TOKENIZER, bundle.PIECES, "spiece.model", "sentencepiece.model"
_BESIDE = bundle.CONFIG, bundle.SPECIAL_TOKENS, bundle.TEMPLATE, bundle.TOOL_TEMPLATE
# Of these, only the end tokens are kept.
_WITH_ENDS = bundle.GENERATION, bundle.MODEL


@dataclass(frozen=True)
class PretrainedTokenizer:
    """A published tokenizer, with its own special tokens and chat template. The run keeps a copy.

    Args:
        path: `hf:NAME`, a folder, a `tokenizer.json` or a SentencePiece model.
        chat_template: what to use in place of its own: a Jinja file, `'chatml'`, or `'default'` for
            ginrail's, which writes every part of a conversation. ChatML adds its two tokens.
        added_tokens: texts that each become one token. A `PretrainedLM` gets rows for those that
            it has no room for.
    """

    path: RunPath
    chat_template: str | None = None
    added_tokens: Sequence[str] = ()
    file_name: ClassVar[str] = "pretrained.json"

    def __post_init__(self) -> None:
        object.__setattr__(self, "added_tokens", tuple(as_list(self.added_tokens)))
        if not all(isinstance(x, str) and x.strip() for x in self.added_tokens):
            raise UsageError("PretrainedTokenizer.added_tokens must be texts that aren't blank.")

    @property
    def all_added(self) -> tuple[str, ...]:
        # The added tokens and the template's, which it has whether or not its files do.
        own = templates.CHATML_TOKENS if self.chat_template == "chatml" else ()
        return tuple(dict.fromkeys([*own, *self.added_tokens]))

    def learn(self, texts: Sequence[str]) -> bytes:
        try:
            learnt = bundle.packed(self._with_added(self._as_transformers_reads(self._files())))
            bundle.opened(learnt)
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            raise UsageError(
                f"Can't read the tokenizer {self.path}: {first_line(error)}. Give a "
                "tokenizer.json or a SentencePiece model, with valid files beside it."
            ) from None
        return learnt

    def open(self, learnt: bytes) -> bundle.BundledVocabulary:
        return bundle.opened(learnt)

    def new_tokens(
        self, vocabulary: bundle.BundledVocabulary, ends: Collection[int], is_chat: bool
    ) -> tuple[int, ...]:
        # The ids that a model which stops at these `ends` was never trained on.
        ends = ends or vocabulary.special_token_ids.ends[:1]
        found = {vocabulary.backend.id_of(text) for text in self.added_tokens}
        found |= vocabulary.untaught(ends) if is_chat else set()
        return tuple(sorted(token for token in found if token is not None))

    def _with_added(self, files: dict[str, bytes]) -> dict[str, bytes]:
        if not self.all_added:
            return files
        vocabulary = bundle.opened(bundle.packed(files))
        backend, free = vocabulary.backend, itertools.count(vocabulary.size)
        # transformers hides special tokens when it decodes, so words aren't marked as such.
        markers = *templates.CHATML_TOKENS, vocabulary.end_of_turn(self.all_added)
        config = json.loads(files.get(bundle.CONFIG, b"{}"))
        added = config["added_tokens_decoder"] = config.get("added_tokens_decoder") or {}
        for text in (x for x in self.all_added if x not in backend.special):
            token = next(free) if (known := backend.id_of(text)) is None else known
            added[str(token)] = {"content": text, "normalized": False, "special": text in markers}
        return files | {bundle.CONFIG: json.dumps(config).encode()}

    def _as_transformers_reads(self, files: dict[str, bytes]) -> dict[str, bytes]:
        """Settled before the files are kept, so that a run's tokens never change."""
        config = json.loads(files.get(bundle.CONFIG, b"{}"))
        if llama.is_llama(config):
            if bundle.PIECES in files:
                converted = huggingface_files(self, {self.file_name: bundle.packed(files)}, False)
                files[bundle.TOKENIZER] = converted[bundle.TOKENIZER]
                del files[bundle.PIECES]
            files[bundle.TOKENIZER] = llama.rebuilt(files[bundle.TOKENIZER], config)
        named = bundle.templates_in(config)
        for name, file in [("default", bundle.TEMPLATE), ("tool_use", bundle.TOOL_TEMPLATE)]:
            named |= {name: files[file].decode("utf-8-sig")} if file in files else {}
        if self.chat_template in templates.NAMED:
            start = bundle.opened(bundle.packed(files)).special_token_ids.start
            files[bundle.TEMPLATE] = templates.named(self.chat_template, start is not None).encode()
        elif self.chat_template:
            files[bundle.TEMPLATE] = as_path(self.chat_template).read_bytes()
        elif for_tools := named.get("tool_use"):
            both = templates.with_tools(named.get("default", for_tools), for_tools)
            files[bundle.TEMPLATE] = both.encode()
        return files

    def _files(self) -> dict[str, bytes]:
        place = as_path(_folder_of(self.path) if self.path.startswith(hub.PREFIX) else self.path)
        choices = [place / name for name in _MODELS] if place.is_dir() else [place]
        if (model := next((file for file in choices if file.exists()), None)) is None:
            raise UsageError(
                f"{self.path} has no tokenizer.json and no SentencePiece model. "
                "Set PretrainedTokenizer.path to one, or to hf:NAME."
            )
        files = {bundle.TOKENIZER if model.suffix == ".json" else bundle.PIECES: model.read_bytes()}
        for name in (*_BESIDE, *_WITH_ENDS):
            if (model.parent / name).exists():
                files[name] = (model.parent / name).read_bytes()
        for name in files.keys() & _WITH_ENDS:
            ends = dict(json.loads(files[name])).get("eos_token_id")
            files[name] = json.dumps({} if ends is None else {"eos_token_id": ends}).encode()
        return files


def _folder_of(name: str) -> Path:
    """An adapter with no tokenizer of its own has its base's."""
    wanted = [*_MODELS, *_BESIDE, *_WITH_ENDS, hub.ADAPTER]
    own = hub.snapshot(name, wanted)
    base = None if any((own.folder / x).exists() for x in _MODELS) else own.base()
    return (hub.snapshot(base, wanted) if base else own).folder
