"""A run's note of the pretrained models in it, with which it needs no network once it has begun."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ginrail.base.errors import UsageError
from ginrail.base.paths import write_whole
from ginrail.runs.folder import BASE_MODEL, FORMAT_VERSION, RunFolder
from ginrail.runs.record import require_known_format


class BaseModel(NamedTuple):
    requested: str
    # With its exact revision.
    name: str
    # Its config.json.
    config: dict[str, Any]
    # Its generation_config.json.
    generation: Mapping[str, Any] = {}
    # Its files that only an export needs, by name and in base 64.
    files: Mapping[str, str] = {}
    # If it is a peft adapter: the exact name of its 'base', whose config that is, and its 'digest'.
    adapter: Mapping[str, str] = {}
    # The rows that its embedding needs for added tokens. Its config may have more.
    least_vocab_size: int = 0

    @property
    def weights(self) -> str:
        """The name of the whole model that it is, or that it adapts."""
        return self.adapter.get("base", self.name)

    @property
    def ends(self) -> list[int]:
        """The tokens at which its makers say that it stops."""
        found = (x.get("eos_token_id") for x in (self.generation, self.config))
        return [n for x in found for n in (x if isinstance(x, list) else [x]) if n is not None]

    @property
    def dtype(self) -> str:
        return self.config.get("dtype") or self.config.get("torch_dtype") or "float32"


def generation_settings(base: BaseModel | None) -> dict[str, Any]:
    """How the makers of `Options.base_model` ask that it be sampled, as far as they say: any of
    temperature, top_k, top_p and repetition_penalty. A temperature of 0 is greedy."""
    theirs = base.generation if base else {}
    names = "temperature", "top_k", "top_p", "repetition_penalty"
    found = {name: theirs[name] for name in names if theirs.get(name) is not None}
    if found.get("top_k", 1) < 1:  # transformers takes 0 for all tokens.
        found["top_k"] = None
    return found | ({"temperature": 0.0} if theirs.get("do_sample") is False else {})


def read(folder: RunFolder) -> dict[str, BaseModel]:
    """By the name that was requested."""
    file = folder.path / BASE_MODEL
    if not file.exists() or not folder.has_weights():
        return {}
    try:
        note = json.loads(file.read_bytes())
        require_known_format(note["format_version"], file, FORMAT_VERSION)
        models = [note, *note.get("others", [])]
        known = [{name: x[name] for name in BaseModel._fields if name in x} for x in models]
        return {x["requested"]: BaseModel(**x) for x in known}
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise UsageError(f"{file} is damaged. Restore it, or remove it.") from None


def write(folder: RunFolder, models: Collection[BaseModel]) -> None:
    if models:
        first, *others = (model._asdict() for model in models)
        note = {"format_version": FORMAT_VERSION, **first, "others": others}
        with folder.writing():
            write_whole(folder.path / BASE_MODEL, json.dumps(note, indent=2).encode() + b"\n")
