"""Fetching all that a run notes of a pretrained model: everything but its weights and tokenizer."""

import base64

from ginrail.base import hub
from ginrail.base.errors import UsageError
from ginrail.data.tokenizers import bundle
from ginrail.huggingface import peft
from ginrail.runs.base_models import BaseModel

# What other programs read, and a run's copy of the tokenizer leaves out.
_FOR_EXPORTS = bundle.PIECES, f"{bundle.OTHER_TEMPLATES}/*.jinja"
_WANTED = bundle.MODEL, bundle.GENERATION, hub.ADAPTER, *_FOR_EXPORTS


def fetched_model(name: str) -> BaseModel:
    if not name.startswith(hub.PREFIX):
        raise UsageError(f"PretrainedLM.name is {name}. Write hf:OWNER/NAME or hf:FOLDER.")
    own = whole = hub.snapshot(name, _WANTED)
    adapter = {}
    if base := own.base():
        digest = peft.digest_of(own.name)
        try:
            whole = hub.snapshot(base, _WANTED)
        except UsageError as error:
            raise UsageError(f"{name} is an adapter, and its base {error}") from None
        if whole != own and whole.base():
            raise UsageError(f"{name} adapts another adapter, {base}. Merge that one with peft.")
        adapter = {"base": whole.name, "digest": digest}
    if (config := whole.settings(bundle.MODEL)) is None:
        raise UsageError(
            f"{base or name} has no config.json. Name a model that transformers saved."
        )
    generation = own.settings(bundle.GENERATION) or whole.settings(bundle.GENERATION) or {}
    files = {
        file.relative_to(folder).as_posix(): base64.b64encode(file.read_bytes()).decode()
        for folder in (whole.folder, own.folder)
        for pattern in _FOR_EXPORTS
        for file in sorted(folder.glob(pattern))
    }
    return BaseModel(name, own.name, config, generation, files, adapter)
