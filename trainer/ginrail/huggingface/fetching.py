"""Fetching all that a run notes of a pretrained model: everything but its weights and tokenizer."""

import base64

from ginrail.base import hub
from ginrail.base.errors import UsageError
from ginrail.data.tokenizers import bundle
from ginrail.runs.base_models import BaseModel

# What other programs read, and a run's copy of the tokenizer leaves out.
_FOR_EXPORTS = bundle.PIECES, f"{bundle.OTHER_TEMPLATES}/*.jinja"


def fetched_model(name: str) -> BaseModel:
    if not name.startswith(hub.PREFIX):
        raise UsageError(f"PretrainedLM.name is {name}. Write hf:OWNER/NAME or hf:FOLDER.")
    snapshot = hub.snapshot(name, [bundle.MODEL, bundle.GENERATION, *_FOR_EXPORTS])
    generation = snapshot.settings(bundle.GENERATION) or {}
    files = {
        file.relative_to(snapshot.folder).as_posix(): base64.b64encode(file.read_bytes()).decode()
        for pattern in _FOR_EXPORTS
        for file in sorted(snapshot.folder.glob(pattern))
    }
    if (config := snapshot.settings(bundle.MODEL)) is None:
        raise UsageError(f"{name} has no config.json. Name a model that transformers saved.")
    return BaseModel(name, snapshot.name, config, generation, files)
