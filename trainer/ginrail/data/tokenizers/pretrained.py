"""A tokenizer that comes with a model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ginrail import hub
from ginrail.data.tokenizers import bundle
from ginrail.data.tokenizers.interface import Vocabulary
from ginrail.errors import UsageError, first_line
from ginrail.paths import as_path
from ginrail.ranges import RunPath

_MODELS = bundle.TOKENIZER, bundle.PIECES, "spiece.model", "sentencepiece.model"
_BESIDE = bundle.CONFIG, bundle.SPECIAL_TOKENS, bundle.TEMPLATE
# Of these, only the end tokens are kept.
_WITH_ENDS = bundle.GENERATION, bundle.MODEL


@dataclass(frozen=True)
class PretrainedTokenizer:
    """A published tokenizer, with its own special tokens and chat template. The run keeps a copy.

    Args:
        path: `hf:NAME`, a folder, a `tokenizer.json` or a SentencePiece model.
    """

    path: RunPath
    file_name: ClassVar[str] = "pretrained.json"

    def learn(self, texts: Sequence[str]) -> bytes:
        try:
            learnt = bundle.packed(self._files())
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

    def _files(self) -> dict[str, bytes]:
        is_named = self.path.startswith(hub.PREFIX)
        wanted = [*_MODELS, *_BESIDE, *_WITH_ENDS]
        place = as_path(hub.snapshot(self.path, wanted).folder if is_named else self.path)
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
