"""What a family must say, and how its table of names places our parameters."""

import abc
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from ginrail.core.frame import ByPath
from ginrail.huggingface.families.settings import ConfigReader
from ginrail_models import DecoderLM

HEAD = "lm_head.weight"
# A language model's, and a classifier's.
_HEADS = {"head": HEAD, "score": "score.weight"}
# The order of our layers within a tensor that has several.
_FUSED = {name: i for i, name in enumerate(["query", "key", "value", "gate", "up"])}


class Tensor(NamedTuple):
    """Where a parameter lies among theirs. Each expert has a tensor, with its number for {}."""

    name: str
    is_transposed: bool = False
    # Ours is theirs plus this.
    shift: float = 0
    # Our last axis lies from `start` within one of `width`. Only `Family.tensors` knows these.
    start: int = 0
    width: int = 0

    @property
    def has_experts(self) -> bool:
        return "{}" in self.name

    def of_expert(self, number: int) -> "Tensor":
        return self._replace(name=self.name.format(number))

    def shapes_for(self, ours: tuple[int, ...]) -> dict[str, list[int]]:
        """By name, of their tensors that hold it."""
        shape = [*ours[self.has_experts : -1], self.width][:: -1 if self.is_transposed else 1]
        return {self.name.format(i): shape for i in range(ours[0] if self.has_experts else 1)}


class View(NamedTuple):
    """A tensor within a stored one: all of it, or some rows of one expert in a stack."""

    shape: list[int]
    expert: int | None = None
    first_row: int = 0


class Family(abc.ABC):
    model_type: str
    architecture: str
    # What stands before every name but the head's. Some files leave it out.
    prefix: str
    context_key: str
    # Our layers' paths, with N for a block's number, and their modules' names.
    modules: ClassVar[dict[str, str]]
    # What transformers takes for keys that are missing.
    defaults: ClassVar[dict[str, Any]] = {}

    @abc.abstractmethod
    def model(self, settings: ConfigReader) -> DecoderLM: ...

    @abc.abstractmethod
    def config(self, model: DecoderLM) -> dict[str, Any]:
        """As near to the model as the family comes."""

    def settings(self, name: str, config: Mapping[str, Any]) -> ConfigReader:
        return ConfigReader(name, {**self.defaults, **config})

    def inherited(self, base: Mapping[str, Any], model: DecoderLM) -> dict[str, Any]:
        """What the base's config says beyond the model, and an export keeps."""
        return {}

    def tensor(self, path: str) -> Tensor:
        layer, _, leaf = path.rpartition("/")
        if layer in _HEADS:
            return Tensor(_HEADS[layer], is_transposed=True)
        number = re.search(r"\d+", layer)
        module = self.modules[re.sub(r"\d+", "N", layer)].replace("N", number[0] if number else "")
        return Tensor(
            f"{self.prefix}{module}.{'bias' if leaf == 'bias' else 'weight'}", leaf == "kernel"
        )

    def tensors(self, shapes: ByPath) -> dict[str, Tensor]:
        """Of all a model's parameters, by path. The parts of a tensor come in order."""
        found, widths = {}, Counter[str]()
        for path in sorted(shapes, key=lambda path: _FUSED.get(path.split("/")[-2], 0)):
            tensor = self.tensor(path)
            found[path] = tensor._replace(start=widths[tensor.name])
            widths[tensor.name] += shapes[path].shape[-1]
        return {path: x._replace(width=widths[x.name]) for path, x in found.items()}

    def views(self, name: str, shape: list[int]) -> dict[str, View]:
        """What a stored tensor holds, by the names that `tensor` gives."""
        return {name if name == HEAD else self.prefix + name.removeprefix(self.prefix): View(shape)}
