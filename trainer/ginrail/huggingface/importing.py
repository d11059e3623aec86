"""A pretrained model as a DecoderLM, and its weights as a stored run."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import numpy as np

from ginrail.base import hub
from ginrail.base.ranges import Rate, RunPath
from ginrail.core import Layer, Variables, splittable, transform
from ginrail.core.frame import current_frame
from ginrail.core.structure import structure
from ginrail.core.transforms.recomputation import Recompute
from ginrail.data.tokenizers import Artifacts, PretrainedTokenizer, Tokenizer
from ginrail.huggingface.architecture import architecture_of
from ginrail.huggingface.families import family_of, model_of, most_tokens
from ginrail.huggingface.fetching import fetched_model
from ginrail.huggingface.growing import grown
from ginrail.huggingface.peft import Merger, rows_needed
from ginrail.huggingface.tensors import Tensors
from ginrail.parallel.layouts import Layout
from ginrail.runs.base_models import BaseModel
from ginrail.runs.lazy import fetched
from ginrail.runs.record import Record, described
from ginrail.runs.state import TrainState
from ginrail.runs.stored import StoredRun
from ginrail_models import DecoderClassifier, DecoderLM

_Known = Callable[[], dict[str, BaseModel]]
_pinned: ContextVar[tuple[_Known, Tokenizer | None]] = ContextVar("pinned", default=(dict, None))


@splittable
@dataclass(frozen=True)
class PretrainedLM:
    """The `DecoderLM` that a Hugging Face model's config describes, with that model's weights.

    It can be `Trainer.model`, a layer of your own model, or an objective's companion. A new run
    starts from its weights, unless `Trainer.init_from` has others for it.

    Args:
        name: `hf:NAME`, `hf:NAME@REVISION` or `hf:FOLDER`, of a model or of a peft adapter.
        dropout, recompute, residual_precision: as in `DecoderLM`.
    """

    name: RunPath
    dropout: Rate | None = None
    recompute: Recompute | Literal["when_long"] = "none"
    residual_precision: Literal["float32", "bfloat16"] = "float32"

    def __call__(self, tokens: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        features, head = self.features_and_head(tokens, mask)
        return head(features)

    def features_and_head(
        self, tokens: jax.Array, mask: jax.Array | None = None
    ) -> tuple[jax.Array, Layer]:
        return self._in_use().features_and_head(tokens, mask)

    def hidden_states(self, tokens: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """[batch, length, width]: what the head would be given, after the last norm."""
        return self._in_use().hidden_states(tokens, mask)

    def decoder(self) -> DecoderLM:
        options = {name: x for name, x in vars(self).items() if name != "name"}
        return replace(_decoder_of(fetch_config(self.name)), **options)

    def _in_use(self) -> DecoderLM:
        structure().pretrained[current_frame().scope.path_of("")] = self
        return self.decoder()


def body_of(model: Any) -> Any:
    """The part that pretrained weights are for."""
    return model.body if isinstance(model, DecoderClassifier) else model


@contextlib.contextmanager
def pinned(models: _Known, tokenizer: Tokenizer | None) -> Iterator[None]:
    """Within it, each name means what that dict has for it. A new name is fetched, and added, with
    room for the tokens that the `tokenizer` adds."""
    token = _pinned.set((models, tokenizer))
    try:
        yield
    finally:
        _pinned.reset(token)


def fetch_config(name: str) -> BaseModel:
    name, (models, tokenizer) = hub.absolute(name), _pinned.get()
    if name not in (known := models()):
        size = rows_needed(base := fetched_model(name))
        if isinstance(tokenizer, PretrainedTokenizer) and tokenizer.all_added:
            size = max(size, tokenizer.open(tokenizer.learn([])).size)
        known[name] = base._replace(least_vocab_size=size)
    return known[name]


def _decoder_of(base: BaseModel) -> DecoderLM:
    model = model_of(base.requested, base.config)
    return replace(model, vocab_size=max(model.vocab_size, base.least_vocab_size))


def context_of(base: BaseModel) -> int:
    """The most tokens that it was made for."""
    return most_tokens(base.requested, base.config)


def differences(model: Any, base: BaseModel) -> dict[str, str]:
    """By option, between a DecoderLM that a config spells out and the weights' own."""
    if not isinstance(model := body_of(model), DecoderLM):
        return {}
    ours, theirs = map(architecture_of, (model, _decoder_of(base)))
    different = [k for k, x in ours.items() if x != theirs.get(k, x)]
    return {k: f"DecoderLM.{k} is {ours[k]}, not {theirs[k]}" for k in different}


def shapes_of(model: DecoderLM) -> Variables:
    return jax.eval_shape(transform(model).init, jax.random.key(0), np.zeros((1, 1), np.int32))


def read_variables(base: BaseModel, layout: Layout, dtypes: Mapping[str, Any]) -> Variables:
    """In float32, but for those that `dtypes` has."""
    return fetched(_lazy_variables(base, layout, dtypes))


def _lazy_variables(base: BaseModel, layout: Layout, dtypes: Mapping[str, Any]) -> Variables:
    def placed(model: DecoderLM) -> Variables:
        shapes = shapes_of(model)
        shardings = layout.shardings(shapes.params, shapes.constants)
        params = {
            path: x.update(dtype=dtypes.get(path, np.float32), sharding=shardings[path])
            for path, x in shapes.params.items()
        }
        return replace(shapes, params=params)

    stored = wanted = placed(model := model_of(base.requested, base.config))
    if base.least_vocab_size > model.vocab_size:
        wanted = placed(_decoder_of(base))
    family = family_of(base.requested, base.config)
    merger = Merger(base, family, stored.params)
    params = Tensors(base.weights, family, merger).open(stored.params)
    state = _first_state(model) if stored.state else {}
    return Variables(grown(params, wanted.params, merger.rows), state, wanted.constants)


def _first_state(model: DecoderLM) -> dict[str, Any]:
    """Such as the routers' loads, which no file has. No weight is drawn for it."""
    init = transform(model).init
    state = jax.jit(lambda: init(jax.random.key(0), np.zeros((1, 1), np.int32)).state)()
    return jax.device_get(state)


def tokenizer_files(base: BaseModel, options: Tokenizer | None = None) -> Artifacts:
    """Of the exact revision, with the template and the added tokens of those `options`."""
    tokenizer = PretrainedTokenizer(base.name)
    if isinstance(options, PretrainedTokenizer):
        tokenizer = replace(options, path=base.name)
    return {tokenizer.file_name: tokenizer.learn([])}


def as_stored_run(base: BaseModel, layout: Layout, tokenizer: Tokenizer | None) -> StoredRun:
    """Its weights are `Lazy`."""
    record = Record(inputs=described([np.zeros((1, 1), np.int32)]))
    state = TrainState(_lazy_variables(base, layout, {}))
    return StoredRun(state, record, tokenizer_files(base, tokenizer))
