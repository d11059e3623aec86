"""A run or an export, opened for prediction and generation."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ginrail.base.axes import EXPERT, TENSOR
from ginrail.base.errors import UsageError
from ginrail.base.paths import as_path
from ginrail.base.patterns import as_list
from ginrail.base.ranges import checked
from ginrail.config.runs import config_of
from ginrail.core import transform
from ginrail.core.capabilities import ImageGenerator
from ginrail.data.datasets import labels
from ginrail.data.datasets.images import scaled
from ginrail.data.datasets.questions import Answer
from ginrail.data.formats import image_files, pictures
from ginrail.data.formats.text_files import TextReader, tidied
from ginrail.data.interface import spec_of
from ginrail.data.loading.batches import Batch
from ginrail.data.preparation.chats.prompts import Prompt, Request
from ginrail.data.tokenizers import Vocabulary, special_tokens_of
from ginrail.data.tokenizers.interface import vocabulary_of
from ginrail.decoding import Sampler, stream
from ginrail.generation.likelihood import Likelihoods, can_pack, group_totals
from ginrail.generation.model import SCORED_AT_ONCE, BoundModel, Tools
from ginrail.generation.sentences import equal_batches, padded_batches, translate
from ginrail.huggingface.importing import context_of
from ginrail.inference.activations import activations_of
from ginrail.inference.export import write_export
from ginrail.inference.hf_export import write_for_transformers
from ginrail.parallel import hosts
from ginrail.parallel.layouts import OnMesh, Replicated
from ginrail.parallel.mesh import MeshShape
from ginrail.runs.base_models import generation_settings
from ginrail.runs.folder import RunFolder
from ginrail.runs.state import TrainState
from ginrail.runs.stored import Checkpoint, StoredRun, TooLarge
from ginrail.training import Trainer
from ginrail.training.benchmarks import model_context
from ginrail.training.bindings import Bindings
from ginrail.training.options import Options
from ginrail.training.startup.model_summary import ModelSummary
from ginrail.training.startup.pretrained import stored_run
from ginrail_models import DecoderClassifier

_KINDS = {
    "language modelling": "language model",
    "translation": "translator",
    "text classification": "text classifier",
    "image classification": "image classifier",
}


def load(
    path: str | os.PathLike[str],
    checkpoint: Checkpoint = "latest",
    bindings: Sequence[str] = (),
    trust_code: bool = False,
    accept_changes: bool = False,
) -> "TrainedModel":
    """Opens a trained model. Its weights are spread over this host's devices as the run's were, and
    sharded if they don't fit one.

    Args:
        path: a run folder, an export or `hf:NAME`.
        checkpoint: `'latest'`, `'best'`, a step, or a list of steps to average.
        bindings: gin bindings that leave the weights as they are, such as
            `'LSHAttention.n_hashes=8'`.
        trust_code: lets a folder that you didn't make, or that has changed since, import code.
        accept_changes: uses the weights even though your model's code now computes something else.
    """
    with _options_of(path, bindings, trust_code) as options:
        devices = jax.local_devices()
        if not options.spreads_weights:
            with contextlib.suppress(TooLarge):
                run = stored_run(options, Replicated(devices[:1]), checkpoint, accept_changes)
                return _model_of(options, run)
        asked = {EXPERT: options.expert_parallel, TENSOR: options.tensor_parallel}
        layout = OnMesh(devices, MeshShape.of(len(devices), True, asked), True)
        return _model_of(options, stored_run(options, layout, checkpoint, accept_changes))


def export_stored(
    write: Callable[["TrainedModel"], None],
    path: str,
    checkpoint: Checkpoint,
    bindings: Sequence[str],
    trust_code: bool,
    accept_changes: bool,
) -> int:
    """Does `write(load(...))`, and returns the checkpoint's step.

    The weights are `Lazy`, so `write` can export them and do nothing else with them.
    """

    def read(run: StoredRun) -> StoredRun:
        write(_model_of(options, run))
        return run

    with _options_of(path, bindings, trust_code) as options:
        layout = Replicated(jax.local_devices()[:1])
        return stored_run(options, layout, checkpoint, accept_changes, read=read).record.step


@contextlib.contextmanager
def _options_of(path: Any, bindings: Sequence[str], trust_code: bool) -> Iterator[Options]:
    with Bindings.current().restored():
        config = config_of(path, bindings, trust_code=trust_code)
        options = config.options(output_dir=os.fspath(path))
        with options.active():
            yield options


def _model_of(options: Options, run: StoredRun) -> "TrainedModel":
    """The public constructor takes a Trainer, which a stored run has no need of."""
    model = TrainedModel.__new__(TrainedModel)
    model._open(options, run)
    return model


class TrainedModel(BoundModel):
    """A model with its weights and tokenizer, as `load` returns it.

    `predict`, `activations` and `export` always apply, and `kind` says which of the other methods
    do. Its attribute `sampler` has the settings of a pretrained base's `generation_config.json`.

    Args:
        trainer: a Trainer whose current weights it copies.
    """

    def __init__(self, trainer: Trainer) -> None:
        run = trainer.snapshot()
        is_sharded = trainer.spreads_weights and hosts.is_alone()
        # A copy, since further training uses up the Trainer's arrays. Each frees what it replaces.
        for arrays in (run.state.variables.params, run.state.variables.state):
            for path, x in arrays.items():
                own = jnp.copy(x) if is_sharded else jax.device_put(jax.device_get(x))
                arrays[path] = own.block_until_ready()
        self._open(trainer, run)

    def _open(self, options: Options, run: StoredRun) -> None:
        self._options, self._spec = options, spec_of(options.data)
        self._config = options.config_file()
        super().__init__(model := transform(options.model, options.precision))
        self._activations = jax.jit(functools.partial(activations_of, model), static_argnums=0)
        self.step: int = run.record.step
        self.variables = run.variables(run.is_averaged(options.ema_decay))
        self._run = replace(run, state=TrainState(self.variables))
        with self._options.active():
            ModelSummary.of(options, self._example()).require_weights(self.variables)

    @property
    def kind(self) -> str:
        """'language model', 'translator', 'text classifier', 'image classifier', 'image generator'
        or 'other', as a reward model is."""
        if isinstance(self._options.model, DecoderClassifier):
            return "text classifier" if self._spec.task == "text classification" else "other"
        is_text = self._spec.task in ("language modelling", "translation")
        if isinstance(self._options.model, ImageGenerator) and not is_text:
            return "image generator"
        return _KINDS.get(self._spec.task, "other")

    @functools.cached_property
    def sampler(self) -> Sampler:  # type: ignore[override]
        return Sampler(**generation_settings(self._options.base_model))

    @property
    def context(self) -> int:
        # The most tokens that a language model reads.
        self._require("language model")
        return self._context

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        """What turns text into the run's tokens and back."""
        return vocabulary_of(self._spec.tokenizer, self._run.artifacts, self._options.output_dir)

    def activations(self, layers: str | Sequence[str], *inputs: Any) -> dict[str, Any]:
        """The outputs for a batch, by path, of the outermost layers that each pattern covers."""
        if not inputs:
            raise UsageError("Give the patterns and then a batch, as in activations('head', x).")
        with self._options.active():
            patterns = tuple(as_list(layers))
            found = self._activations(patterns, self.variables, *map(np.asarray, inputs))
        return jax.device_get(found)

    def stream(
        self,
        prompt: Prompt = "",
        max_tokens: int = 256,
        sampler: Sampler | None = None,
        tools: Tools = (),
    ) -> Iterator[str]:
        """What `generate` gives for one prompt, as it is drawn. An empty prompt stands for the
        start of a line."""
        request = Request.of(prompt, "The prompt", tools)
        return self.continued(self._tokens_of(request), max_tokens, sampler, request.is_chat)

    # The harness cuts its requests as tokens, and so uses these two. The manual promises neither.

    def continued(
        self, tokens: list[int], max_tokens: int, sampler: Sampler | None, is_chat: bool = False
    ) -> Iterator[str]:
        with self._active():
            decoder = self._decoder_for(len(tokens) + max_tokens)
            drawn = stream(decoder, [tokens], max_tokens, self._stopping(sampler, is_chat))
            yield from self.vocabulary.decode(token for _, token in drawn)

    def likelihoods(self, answers: Sequence[Answer]) -> tuple[np.ndarray, np.ndarray]:
        # Each answer's log-probability, and whether greedy decoding gives it.
        def totals(batches: Iterator[Batch]) -> Iterator[np.ndarray]:
            key = jax.random.key(0)
            return (np.asarray(self._totals(self.variables, key, x)[0]) for x in batches)

        model = self.transformed
        packs = can_pack(model.layer, self._spec.is_packed, self._options.step_version)
        with self._active():
            return Likelihoods(model, self.variables, self.context, packs, totals).of(answers)

    def translate(self, texts: Sequence[str], beams: int = 4) -> list[str]:
        """The translation of each text, by a search with so many `beams`."""
        self._require("translator")
        with self._options.active():
            found = translate(self.decoder(self._length), self._encoded(texts), beams)
        return [
            "".join(self.vocabulary.decode(tokens)).strip() if text.strip() else ""
            for text, tokens in zip(texts, found, strict=True)
        ]

    def classify(self, items: Sequence[Any]) -> list[str | int]:
        """The classes of texts, or of pictures as files or arrays. By name if they have one."""
        self._require("classifier")
        batches = (
            self._pictures(items)
            if self.kind == "image classifier"
            else padded_batches(
                self._encoded(items), self._length, special_tokens_of(self.vocabulary).padding
            )
        )
        classes = sorted(
            item
            for rows, batch in batches
            for item in zip(rows, self.predict(batch).argmax(-1).tolist(), strict=False)
        )
        names = labels.names_in(self._run.artifacts)
        return [names[number] if number < len(names) else number for _, number in classes]

    def draw(self, count: int, temperature: float = 1.0, seed: int = 0) -> np.ndarray:
        """New images, as [count, height, width, channels] in 0..1."""
        self._require("image generator")
        layer: Any = self._options.model
        model = transform(lambda: layer.sample(count, temperature), self._options.precision)
        with self._options.active():
            return np.asarray(jax.jit(model.apply)(self.variables, jax.random.key(seed))[0])

    def export(
        self,
        folder: str | os.PathLike[str],
        format: Literal["ginrail", "hf"] = "ginrail",
        adapter_only: bool = False,
        dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    ) -> str | None:
        """Writes the weights, the config, the tokenizer and the forward pass.

        As 'hf', it is a folder for transformers, or with `adapter_only` one for peft. It then
        returns the weights' `dtype`, which is by default the base model's.
        """
        run, options = replace(self._run, state=TrainState(self.variables)), self._options
        if checked("The format", format, Literal["ginrail", "hf"]) == "hf":
            checked("The dtype", dtype, Literal["float32", "bfloat16", "float16"] | None)
            context = self._context if self.kind == "language model" else 0
            return write_for_transformers(
                RunFolder(folder), options, run, context, adapter_only, dtype
            )
        if adapter_only:
            raise UsageError("An adapter alone is written for peft. Add --format=hf.")
        if dtype:
            raise UsageError("--dtype is for transformers. Add --format=hf.")
        with options.active():
            write_export(RunFolder(folder), options, run, self._example(), self._config)
        return None

    def _active(self) -> contextlib.AbstractContextManager[Any]:
        return self._options.active()

    @functools.cached_property
    def _totals(self) -> Any:
        def totals(batch: Batch) -> jax.Array:
            return group_totals(self._options.model, batch, SCORED_AT_ONCE, batch.target.size)

        return jax.jit(transform(totals, self._options.precision).apply)

    @functools.cached_property
    def _context(self) -> int:
        return model_context(self._options, self._length)

    @property
    def _length(self) -> int:
        if self._spec.length is None:
            raise UsageError("The data's spec has no length. Give it the most tokens of an input.")
        return self._spec.length

    def _example(self) -> list[np.ndarray]:
        """A batch of one, as long as the config allows."""
        length = self._spec.length
        if length and getattr(self._options.data, "seq_len", length) is None:
            length = min(length, 1024)  # A model's whole context is too long for every call.
        if length and self.kind == "text classifier" and (base := self._options.base_model):
            length = min(length, context_of(base))
        return [
            np.zeros(
                (1, *([length] if length and len(x["shape"]) == 1 else x["shape"])), x["dtype"]
            )
            for x in self._run.record.inputs
        ]

    def _encoded(self, texts: Sequence[str]) -> list[list[int]]:
        if isinstance(texts, str):
            raise UsageError("Give a list of texts, even for one.")
        if (tokens_of := self._spec.tokens_of) is None:
            raise UsageError("The data's spec has no tokens_of. Give it, to encode a sentence.")
        data = self._options.data
        tidy = TextReader.of(data).tidied if hasattr(data, "normalize") else tidied
        return [tokens_of(tidy(text).strip(), self.vocabulary) for text in texts]

    def _pictures(self, items: Sequence[Any]) -> Iterator[tuple[list[int], np.ndarray]]:
        *size, channels = self._example()[0].shape[1:]

        def pixels(item: Any) -> np.ndarray:
            if isinstance(item, str | os.PathLike):
                return scaled(image_files.pixels_of(as_path(item), channels, size))
            return scaled(pictures.fitted(np.atleast_3d(item), size))

        for rows, filled in equal_batches(list(range(len(items)))):
            yield rows, np.stack([pixels(items[row]) for row in filled])

    def _require(self, kind: str) -> None:
        if not self.kind.endswith(kind):
            raise UsageError(
                f"{self._options.output_dir} has the kind '{self.kind}', not '{kind}'."
            )
