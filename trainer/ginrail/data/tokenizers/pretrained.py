"""A tokenizer that comes with a model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ginrail.base import hub
from ginrail.base.errors import UsageError, first_line
from ginrail.base.paths import as_path
from ginrail.base.ranges import RunPath
from ginrail.data.tokenizers import bundle, llama, templates
from ginrail.data.tokenizers.export import huggingface_files
from ginrail.data.tokenizers.interface import Vocabulary

_MODELS = bundle.TOKENIZER, bundle.PIECES, "spiece.model", "sentencepiece.model"
_BESIDE = bundle.CONFIG, bundle.SPECIAL_TOKENS, bundle.TEMPLATE, bundle.TOOL_TEMPLATE
# Of these, only the end tokens are kept.
_WITH_ENDS = bundle.GENERATION, bundle.MODEL


@dataclass(frozen=True)
class PretrainedTokenizer:
    """A published tokenizer, with its own special tokens and chat template. The run keeps a copy.

    Args:
        path: `hf:NAME`, a folder, a `tokenizer.json` or a SentencePiece model.
        chat_template: a Jinja file to use in place of its own, or `'default'` for ginrail's, which
            writes every part of a conversation.
    """

    path: RunPath
    chat_template: str | None = None
    file_name: ClassVar[str] = "pretrained.json"

    def learn(self, texts: Sequence[str]) -> bytes:
        try:
            learnt = bundle.packed(self._as_transformers_reads(self._files()))
            bundle.opened(learnt)
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            raise UsageError(
                f"Can't read the tokenizer {self.path}: {first_line(error)}. Give a "
                "tokenizer.json or a SentencePiece model, with valid files beside it."
            ) from None
        return learnt

    def open(self, learnt: bytes) -> Vocabulary:
        return bundle.opened(learnt)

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
        if self.chat_template == "default":
            start = bundle.opened(bundle.packed(files)).special_token_ids.start
            files[bundle.TEMPLATE] = templates.default(has_start=start is not None).encode()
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
