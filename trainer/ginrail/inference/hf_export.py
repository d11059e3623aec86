"""Writing an export for transformers or peft."""

import base64
import json

from ginrail.base import hub
from ginrail.base.errors import UsageError
from ginrail.base.paths import Chunks, write_whole
from ginrail.base.patterns import as_list
from ginrail.data.datasets import labels
from ginrail.data.datasets.mixture import has_chats
from ginrail.data.interface import spec_of
from ginrail.data.tokenizers import (
    PretrainedTokenizer,
    SpecialTokens,
    Tokenizer,
    bundle,
    huggingface_files,
    special_tokens_of,
)
from ginrail.data.tokenizers.interface import vocabulary_of
from ginrail.huggingface import exporting, llama_cpp
from ginrail.huggingface.exporting_adapters import adapter_files
from ginrail.huggingface.fitting import as_decoder, fitting_family
from ginrail.huggingface.importing import context_of
from ginrail.parallel.messages import say
from ginrail.runs.base_models import BaseModel
from ginrail.runs.exports.folder import exporting_to
from ginrail.runs.folder import RunFolder
from ginrail.runs.stored import StoredRun
from ginrail.training.options import Options
from ginrail.training.startup.pretrained import TOKENIZER
from ginrail_models import DecoderClassifier


def write_for_transformers(
    folder: RunFolder,
    options: Options,
    run: StoredRun,
    context: int,
    adapter_only: bool,
    dtype: str | None,
) -> str:
    """It returns the type of the weights: by default the base's, but float32 for an adapter."""
    spec, base = spec_of(options.data), _base_of(options)
    is_classifier = isinstance(options.model, DecoderClassifier)
    if not (spec.task == "language modelling" or is_classifier) or spec.tokenizer is None:
        raise UsageError(
            "--format=hf takes language models and DecoderClassifier. Export this run without it."
        )
    usual = base.dtype if base and not adapter_only else None
    dtype = dtype or next((x for x in exporting.DTYPES if x == usual), "float32")
    files, special = _tokenizer_files(options, spec.tokenizer, run, base)
    if adapter_only:
        weights = {bundle.GENERATION: exporting.as_json(exporting.generation_config(special, base))}
        also_trained = _changes_more_than_adapters(options)
        weights |= adapter_files(options.model, run.variables(), base, also_trained, dtype)
    else:
        context = context or (context_of(base) if base else spec.length or 0)
        names = labels.names_in(run.artifacts)
        weights = exporting.model_files(
            options.model, run.variables(), special, context, base, dtype, names
        )
    contents: dict[str, bytes | Chunks] = {**files, **weights}
    with exporting_to(folder, list(contents)):
        for name, content in contents.items():
            write_whole(folder.path / name, content)
    if not (adapter_only or is_classifier):
        _, config = fitting_family(as_decoder(options.model, {})[0], base)
        for limit in llama_cpp.limits(config, files):
            say(f"llama.cpp {limit}.")
    return dtype


def _changes_more_than_adapters(options: Options) -> bool:
    """Whether the run has weights that are neither adapters nor its base's."""
    base = options.base_model
    began_elsewhere = base is not None and hub.absolute(str(options.init_from)) != base.requested
    has_new_layers = isinstance(options.model, DecoderClassifier) or bool(options.init_skip)
    return began_elsewhere or has_new_layers or bool(options.lora and options.lora.also_train)


def _tokenizer_files(
    options: Options, tokenizer: Tokenizer, run: StoredRun, base: BaseModel | None
) -> tuple[dict[str, bytes], SpecialTokens]:
    spec, vocabulary = spec_of(options.data), vocabulary_of(tokenizer, run.artifacts, "The run")
    beside = {name: base64.b64decode(x) for name, x in base.files.items()} if base else {}
    files = huggingface_files(tokenizer, run.artifacts, spec.is_chat, beside)
    files = llama_cpp.with_pieces(files, isinstance(tokenizer, PretrainedTokenizer))
    special = special_tokens_of(vocabulary)
    # A template would prompt the model as it was never taught.
    if spec.is_plain and not has_chats(options.data):
        files = {name: x for name, x in files.items() if not name.endswith(".jinja")}
    if isinstance(vocabulary, bundle.BundledVocabulary):
        if isinstance(options.model, DecoderClassifier):
            # Padding on the left would move learnt positions there.
            padding = {"pad_token": vocabulary.backend.text_of(special.padding)}
            config = json.loads(files[bundle.CONFIG]) | padding | {"padding_side": "right"}
            files[bundle.CONFIG] = json.dumps(config, indent=2).encode()
        if base and base.ends and not has_chats(options.data):
            # A later run would take an end token that is listed for one that has been taught.
            untaught = vocabulary.untaught([*base.ends, special.ends[0]])
            special = special._replace(ends=tuple(x for x in special.ends if x not in untaught))
    return files, special


def _base_of(options: Options) -> BaseModel | None:
    """Without what it says of tokens, if the run has a vocabulary of its own."""
    base = options.base_model
    if base is None or TOKENIZER not in as_list(options.init_skip):
        return base
    config = {key: x for key, x in base.config.items() if not key.endswith("_token_id")}
    return base._replace(config=config, generation={}, files={})
