"""A run or an export, opened for prediction and generation."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import gin
import jax
import numpy as np

from ginrail.config.loading import trainer_in
from ginrail.core import Variables, transform
from ginrail.data import Images, LabelledText, ParallelText, image_files, labels
from ginrail.data.images import scaled
from ginrail.data.mixture import leading
from ginrail.data.padded import pad
from ginrail.data.text_files import tidied
from ginrail.data.tokenizers import END, Vocabulary
from ginrail.decoding import Beams, Decoder, Sampler, beam_search, stream
from ginrail.errors import UsageError
from ginrail.inference.export import write_export
from ginrail.paths import as_path
from ginrail.training import Trainer
from ginrail.training.outline import Outline
from ginrail.training.recipe import Checkpoint
from ginrail.training.run_folder import RunFolder
from ginrail.training.starting import config_text
from ginrail.training.trainer import record_of

_BATCH = 32


def load(
    path: str | os.PathLike[str], checkpoint: Checkpoint = "latest", bindings: Sequence[str] = ()
) -> "TrainedModel":
    """Opens a run folder or an export, at 'latest', 'best' or a step. It imports the code that the
    config names. `bindings` may change what leaves the weights as they are, such as n_hashes."""
    with _gin_config(""):
        trainer = trainer_in(path, bindings)
        trainer.restore(checkpoint)
        return TrainedModel(trainer)


class TrainedModel:
    """What `load` returns. `kind` says which of the methods apply, besides `predict`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._data = trainer, leading(trainer.data)
        self._config, self._kept = config_text(), RunFolder(trainer.output_dir).kept()
        self._model = transform(trainer.model, trainer.precision)
        self._apply = jax.jit(self._model.apply)
        self.step: int = trainer.step
        self.variables: Variables = jax.device_put(jax.device_get(trainer.variables))
        Outline.of(trainer, self._example()).require_weights(self.variables)

    @property
    def kind(self) -> str:
        """'language model', 'translator', 'text classifier', 'image classifier', 'image generator'
        or 'other'."""
        if hasattr(self._data, "tokenizer") and hasattr(self._data, "seq_len"):
            return "language model"
        if isinstance(self._data, ParallelText):
            return "translator"
        if hasattr(self._trainer.model, "sample"):
            return "image generator"
        if isinstance(self._data, LabelledText):
            return "text classifier"
        return "image classifier" if isinstance(self._data, Images) else "other"

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return self._trainer.vocabulary

    def predict(self, *inputs: Any) -> Any:
        """The model's output for a batch, in evaluation mode."""
        with self._configured():
            output, _ = self._apply(self.variables, jax.random.key(0), *map(np.asarray, inputs))
        return jax.device_get(output)

    def stream(
        self, prompt: str = "", max_tokens: int = 256, sampler: Sampler | None = None
    ) -> Iterator[str]:
        """A continuation as it is drawn. An empty prompt stands for the start of a line."""
        self._require("language model")
        tokens = self.vocabulary.encode(prompt or "\n")
        drawn = stream(self._decoder, [tokens], max_tokens, sampler or Sampler())
        with self._configured():
            yield from self.vocabulary.decode(token for _, token in drawn)

    def generate(
        self, prompt: str = "", max_tokens: int = 256, sampler: Sampler | None = None
    ) -> str:
        return "".join(self.stream(prompt, max_tokens, sampler))

    def translate(self, texts: Sequence[str], beams: int = 4) -> list[str]:
        self._require("translator")
        search, translations = Beams(beams, stop_tokens=[END]), list[tuple[int, str]]()
        for rows, sources in self._padded(texts):
            # The same limit for a sentence, whatever it is batched with.
            limit = min(self._data.max_len, 2 * sources.shape[1])
            with self._configured():
                found = beam_search(self._decoder, [[END]] * len(sources), limit, search, [sources])
            texts_found = ("".join(self.vocabulary.decode(tokens)).strip() for tokens in found)
            translations += zip(rows, texts_found, strict=False)
        return [text if texts[row].strip() else "" for row, text in sorted(translations)]

    def classify(self, items: Sequence[Any]) -> list[str | int]:
        """The classes of texts, or of pictures as files or arrays. By name if they have one."""
        self._require("classifier")
        batches = self._pictures(items) if isinstance(self._data, Images) else self._padded(items)
        classes = sorted(
            item
            for rows, batch in batches
            for item in zip(rows, self.predict(batch).argmax(-1).tolist(), strict=False)
        )
        names = labels.names_in(self._kept)
        return [names[number] if number < len(names) else number for _, number in classes]

    def draw(self, count: int, temperature: float = 1.0, seed: int = 0) -> np.ndarray:
        """New images, as [count, height, width, channels] in 0..1."""
        self._require("image generator")
        layer: Any = self._trainer.model
        model = transform(lambda: layer.sample(count, temperature), self._trainer.precision)
        with self._configured():
            return np.asarray(jax.jit(model.apply)(self.variables, jax.random.key(seed))[0])

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Writes the weights, the config, the tokenizer and the forward pass."""
        with self._configured():
            write_export(
                RunFolder(folder), self._trainer, self.variables, self._example(), self._config
            )

    @functools.cached_property
    def _decoder(self) -> Decoder:
        capacity = getattr(self._data, "seq_len", None) or self._data.max_len
        return Decoder(self._model, self.variables, capacity)

    def _example(self) -> list[np.ndarray]:
        """A batch of one, as long as the config allows."""
        length = getattr(self._data, "seq_len", None) or getattr(self._data, "max_len", None)
        return [
            np.zeros(
                (1, *([length] if length and len(x["shape"]) == 1 else x["shape"])), x["dtype"]
            )
            for x in record_of(self._trainer).inputs
        ]

    def _padded(self, texts: Sequence[str]) -> Iterator[tuple[list[int], np.ndarray]]:
        """Batches of a few shapes, each with the indices of its texts."""
        if isinstance(texts, str):
            raise UsageError("Give a list of texts, even for one.")
        tokens = [self._data.tokens_of(tidied(text).strip(), self.vocabulary) for text in texts]
        widths = [min(self._data.max_len, max(16, 2 ** (len(t) - 1).bit_length())) for t in tokens]
        for width in sorted(set(widths)):
            members = [row for row, own in enumerate(widths) if own == width]
            for rows, filled in _batches(members):
                yield rows, pad([tokens[row] for row in filled], width)

    def _pictures(self, items: Sequence[Any]) -> Iterator[tuple[list[int], np.ndarray]]:
        *size, channels = self._example()[0].shape[1:]

        def pixels(item: Any) -> np.ndarray:
            if isinstance(item, str | os.PathLike):
                return scaled(image_files.pixels_of(as_path(item), channels, size))
            return scaled(image_files.fitted(np.atleast_3d(item), size))

        for rows, filled in _batches(list(range(len(items)))):
            yield rows, np.stack([pixels(items[row]) for row in filled])

    def _configured(self) -> contextlib.AbstractContextManager[None]:
        """A user's own functions read their bindings from gin whenever they are traced."""
        has_own_code = self._config.startswith("import ") and self._config != config_text()
        return _gin_config(self._config) if has_own_code else contextlib.nullcontext()

    def _require(self, kind: str) -> None:
        if not self.kind.endswith(kind):
            raise UsageError(f"{self._trainer.output_dir} is no {kind}: its kind is '{self.kind}'.")


def _batches(members: list[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Each also filled up to one size, so that it is compiled once."""
    size = 1 if len(members) == 1 else _BATCH
    for start in range(0, len(members), size):
        rows = members[start : start + size]
        yield rows, (rows * size)[:size]


@contextlib.contextmanager
def _gin_config(text: str) -> Iterator[None]:
    before = gin.config_str()
    gin.clear_config()
    try:
        gin.parse_config(text)
        yield
    finally:
        gin.clear_config()
        gin.parse_config(before)
