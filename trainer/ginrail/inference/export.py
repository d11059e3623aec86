"""Writing an export: one whose forward pass runs with JAX alone, or one for transformers."""

import base64
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ginrail.base import hub
from ginrail.base.errors import UsageError
from ginrail.base.paths import Chunks, write_whole
from ginrail.base.patterns import as_list
from ginrail.base.user_code import explained
from ginrail.core import Variables, transform
from ginrail.core.frame import ByPath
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
from ginrail.runs import base_models, exported
from ginrail.runs.base_models import BaseModel
from ginrail.runs.export_folder import exporting_to
from ginrail.runs.folder import BASE_MODEL, EXPORT, TRAINED_ON, RunFolder
from ginrail.runs.record import described
from ginrail.runs.state import TrainState
from ginrail.runs.stored import StoredRun
from ginrail.training.options import Options
from ginrail.training.settings import modules_of
from ginrail.training.startup import computation
from ginrail.training.startup.pretrained import TOKENIZER
from ginrail_models import DecoderClassifier

FORWARD = "forward.jax"


def write_export(
    folder: RunFolder,
    options: Options,
    run: StoredRun,
    example: Sequence[np.ndarray],
    config: str,
) -> None:
    variables = run.variables()
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), variables)
    if options.frozen_precision != "float32":  # Plain NumPy has no bfloat16 to read them in.
        like = replace(like, params={k: x.update(dtype=np.float32) for k, x in like.params.items()})
    with explained("The model can't be exported"):
        forward = _forward(options, like, example)
    inputs = described(example)
    record = replace(
        run.record,
        # Only a checkpoint's record has these already, and adapters apply by them.
        constants=variables.constants,
        inputs=inputs,
        code=computation.code_in_use(modules_of(options.model)),
        computation=computation.of_model(options, inputs),
    )
    names = [exported.WEIGHTS, FORWARD, folder.config.name, BASE_MODEL, TRAINED_ON]
    with exporting_to(folder, [*names, *(f"tokenizer/{name}" for name in run.artifacts), EXPORT]):
        record.arrays = exported.write_weights(folder, variables, like)
        write_whole(folder.path / FORWARD, forward)
        folder.write_config(config, run.artifacts)
        base_models.write(folder, options.base_models.values())
        if (hashes := RunFolder(options.output_dir).path / TRAINED_ON).exists():
            write_whole(folder.path / TRAINED_ON, hashes.read_bytes())
        exported.write_record(folder, record)


def write_for_transformers(
    folder: RunFolder,
    options: Options,
    run: StoredRun,
    context: int,
    adapter_only: bool,
    dtype: str | None = None,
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
    files, special = _tokenizer_for_transformers(options, spec.tokenizer, run, base)
    if adapter_only:
        is_elsewhere = base is not None and hub.absolute(str(options.init_from)) != base.requested
        has_more = bool(
            is_classifier or options.init_skip or (options.lora and options.lora.also_train)
        )
        weights = {bundle.GENERATION: exporting.as_json(exporting.generation_config(special, base))}
        weights |= adapter_files(
            options.model, run.variables(), base, is_elsewhere or has_more, dtype
        )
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


def _tokenizer_for_transformers(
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


def _forward(options: Options, like: Variables, example: Sequence[np.ndarray]) -> bytes:
    """(the weights by name, *inputs) -> the output, for a batch of any size."""
    model, state = transform(options.model, options.precision), TrainState(like)

    def forward(weights: ByPath, *inputs: jax.Array) -> Any:
        def one(item: Any) -> Any:
            index, *row = item
            output, _ = model.apply(
                state.filled(weights).variables,
                jax.random.key(0),
                *(x[None] for x in row),
                first_example=index,
            )
            return jax.tree.map(lambda y: y[0], output)

        # One by one, since layers cut a batch into tiles and so must know its size.
        return jax.lax.map(one, (jnp.arange(inputs[0].shape[0]), *inputs))

    (batch,) = jax.export.symbolic_shape("batch")
    shapes = [
        jax.ShapeDtypeStruct((batch, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))
        for x in example
    ]
    exporter = jax.export.export(jax.jit(forward), platforms=["cpu", "cuda", "tpu"])
    # Otherwise the file would hold the paths of the source code on this machine.
    setting = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, setting)
    jax.config.update(setting, 0)
    try:
        return bytes(exporter(state.by_name(), *shapes).serialize())
    finally:
        jax.config.update(setting, before)
