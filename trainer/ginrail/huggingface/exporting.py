"""A run's model as the files that transformers opens."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ginrail.base.errors import UsageError
from ginrail.base.paths import Chunks
from ginrail.base.rounding import rounded_at_random
from ginrail.core import Variables
from ginrail.core.frame import ByPath
from ginrail.data.tokenizers import SpecialTokens, bundle
from ginrail.huggingface.families import Family, Tensor, model_of
from ginrail.huggingface.fitting import as_decoder, fitting_family
from ginrail.huggingface.importing import body_of, shapes_of
from ginrail.huggingface.tensors import INDEX, WEIGHTS
from ginrail.layers import lora
from ginrail.runs.base_models import BaseModel
from ginrail.runs.exports.tensor_files import serialised
from ginrail.runs.lazy import streamed
from ginrail_models.classifier import SCORE, DecoderClassifier

# Of one file of weights.
FILE_BYTES = 4 * 10**9
DTYPES = "float32", "bfloat16", "float16"
METADATA = {"format": "pt"}
_SCORE = f"{SCORE}/kernel"

# In the order of writing. A config comes last, since with it a folder opens.
Files = dict[str, Chunks]


def model_files(
    model: Any,
    variables: Variables,
    special: SpecialTokens,
    context: int,
    base: BaseModel | None,
    dtype: str = "float32",
    class_names: Sequence[str] = (),
) -> Files:
    """`Lazy` weights are fetched a few at a time, as their file is written."""
    decoder, params = as_decoder(body_of(model), variables.params)
    family, config = fitting_family(decoder, base)
    generation = generation_config(special, base)
    config = {family.context_key: context} | config
    config |= {"architectures": [family.architecture], "dtype": dtype, "torch_dtype": dtype}
    config |= {key: generation[key] for key in ("bos_token_id", "eos_token_id")}
    # A padding token here keeps its embedding from being trained there, so none is made up.
    config["pad_token_id"] = base.config.get("pad_token_id") if base else None
    shapes = shapes_of(model_of("The export", config)).params
    others = {bundle.GENERATION: as_json(generation)}
    if isinstance(model, DecoderClassifier):
        shapes = {path: x for path, x in shapes.items() if not path.startswith("head/")}
        shapes[_SCORE], others = params[_SCORE], {}
        config |= _classifier_config(family, model.n_classes, class_names, special)
    # The nearest value to a tuned weight is mostly the base's own, which would undo the tuning.
    # float16 can hold a bfloat16 base's values too.
    at_random = base is not None and base.dtype in (dtype, "bfloat16")
    tensors = _fused_tensors(family, shapes)
    weights = _weight_files(tensors, replace(variables, params=params), dtype, at_random)
    return weights | others | {bundle.MODEL: as_json(config)}


def _classifier_config(
    family: Family, count: int, names: Sequence[str], special: SpecialTokens
) -> dict[str, Any]:
    """transformers finds a text's last token by the padding token."""
    names = [*names, *(f"LABEL_{number}" for number in range(len(names), count))]
    kind = re.sub("(ForCausalLM|LMHeadModel)$", "ForSequenceClassification", family.architecture)
    return {
        "architectures": [kind.replace("Gemma3For", "Gemma3TextFor")],
        "pad_token_id": special.padding,
        "id2label": dict(enumerate(names)),
        "label2id": {name: number for number, name in enumerate(names)},
    }


def generation_config(special: SpecialTokens, base: BaseModel | None) -> dict[str, Any]:
    """The base's, and the tokens that it leaves out. What ends a text here does so there."""
    found: dict[str, Any] = {"bos_token_id": special.start, "pad_token_id": special.padding}
    if base:
        found |= {key: base.config[key] for key in found if base.config.get(key) is not None}
        # With `_from_model_config`, transformers would prefer config.json to the rest.
        found |= {k: x for k, x in base.generation.items() if x is not None and k[:1] != "_"}
    ends = np.ravel(found.get("eos_token_id", [])).tolist()
    return found | {"eos_token_id": list(dict.fromkeys([*special.ends, *ends]))}


def rounded(x: np.ndarray, dtype: str, seed: str | None = None) -> np.ndarray:
    """Of float32. With a seed it rounds up or down at random, and so is right on average."""
    if dtype == "float16" and (largest := np.abs(x).max()) > np.finfo(np.float16).max:
        raise UsageError(f"A weight is {largest:.3g}, too large for float16. Use --dtype=bfloat16.")
    if seed is None:
        return x.astype(jnp.dtype(dtype), copy=False)
    random = np.random.default_rng(list(seed.encode()))
    return rounded_at_random(x, dtype, lambda n: random.integers(2**n, size=x.shape, dtype="u4"))


def as_json(value: Mapping[str, Any]) -> Chunks:
    return [json.dumps(value, indent=2).encode() + b"\n"]


class _Fused(NamedTuple):
    """One of their tensors, or one for each expert, and our parameters that make it up."""

    tensor: Tensor
    # Their shapes by path, in the order in which they lie side by side.
    parts: ByPath

    @property
    def size(self) -> int:
        return sum(x.size for x in self.parts.values())

    @property
    def shapes(self) -> dict[str, list[int]]:
        first, *_ = self.parts.values()
        return self.tensor.shapes_for(first.shape)

    def arrays(self, variables: Variables, dtype: str, at_random: bool) -> Iterator[np.ndarray]:
        """One for each of its `shapes`, from the parts and their adapters."""
        params = lora.merged(variables).params
        # Only a bias that the model doesn't have can be missing.
        zeros = {path: np.zeros(x.shape) for path, x in self.parts.items() if path.endswith("bias")}
        parts = [(zeros | params)[path] for path in self.parts]
        stacks = [np.asarray(x) if self.tensor.has_experts else [x] for x in parts]
        for name, *pieces in zip(self.shapes, *stacks, strict=True):
            x = np.concatenate([np.asarray(piece, np.float32) for piece in pieces], -1)
            x -= self.tensor.shift
            x = rounded(x, dtype, name if at_random else None)
            yield x.T if self.tensor.is_transposed else x


def _fused_tensors(family: Family, shapes: ByPath) -> list[_Fused]:
    tensors = family.tensors(shapes)
    found = {tensors[path].name: _Fused(tensors[path], {}) for path in shapes}
    for path, tensor in tensors.items():
        found[tensor.name].parts[path] = shapes[path]
    return list(found.values())


def _weight_files(
    tensors: list[_Fused], variables: Variables, dtype: str, at_random: bool
) -> Files:
    def arrays_of(group: list[_Fused]) -> Iterator[np.ndarray]:
        needed = [lora.with_adapters(variables, list(x.parts)) for x in group]
        # A loop's variable would keep each one's weights while the next are fetched.
        each = map(
            partial(_Fused.arrays, dtype=dtype, at_random=at_random), group, streamed(needed)
        )
        return itertools.chain.from_iterable(each)

    width = jnp.dtype(dtype).itemsize
    groups: list[list[_Fused]] = [[]]
    for fused in tensors:
        if groups[-1] and width * sum(x.size for x in (fused, *groups[-1])) > FILE_BYTES:
            groups.append([])
        groups[-1].append(fused)
    index: dict[str, str] = {}
    files: Files = {}
    for number, group in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors" if len(groups) > 1 else WEIGHTS
        header = {k: jax.ShapeDtypeStruct(s, dtype) for x in group for k, s in x.shapes.items()}
        index |= dict.fromkeys(header, file)
        files[file] = serialised(header, arrays_of(group), METADATA)
    if len(groups) > 1:
        total = width * sum(x.size for x in tensors)
        files[INDEX] = as_json({"metadata": {"total_size": total}, "weight_map": index})
    return files
