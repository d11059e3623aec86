"""Several data sets as one, mixed by weight."""

import functools
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ginrail.base.errors import UsageError
from ginrail.base.ranges import DataPath, MayChange, NonNegative
from ginrail.base.stages import Staged, stages_of
from ginrail.data.datasets.mixed import Mixed
from ginrail.data.datasets.source_names import names_of
from ginrail.data.formats import cache
from ginrail.data.interface import Data, DataSpec, spec_of
from ginrail.data.loading.indexed import Members, fingerprint, spread_indices
from ginrail.data.loading.sources import Inventory, Side, Source, Splits
from ginrail.data.preparation import prepared, tokenising
from ginrail.data.preparation.findings import OneClass
from ginrail.data.tokenizers import Artifacts, Bytes, PretrainedTokenizer, Tokenizer
from ginrail.data.tokenizers.interface import special_tokens_of, vocabulary_of


@dataclass(frozen=True)
class Mixture:
    """Takes examples from several data sets, each of which goes through its own epochs.

    The vocabulary is learnt from all, and evaluation gives the figures of all and of each.

    Args:
        sources: the data sets. They need the same tokenizer.
        weights: their proportions. By default equal. `{first step: weights}` makes stages.
        names: what they are called, as in `source/NAME/loss`. By default, after their paths.
        path: a folder that `ginrail prepare` made of it, which stands in for the sources' files.
    """

    sources: Sequence[Data]
    weights: Staged[Sequence[NonNegative]] | None = None
    names: MayChange[Sequence[str] | None] = None
    path: DataPath | None = None

    @property
    def spec(self) -> DataSpec:
        return next(map(spec_of, self._by_name.values()), DataSpec())

    def load(self, kept: Artifacts | None = None) -> Splits:
        weights = self._mean_weights()
        parts, kept = [], {**self._shared_artifacts(kept or {})}
        for name, data in self._by_name.items():
            parts.append(replace(data.load(kept), name=name))
            kept |= parts[-1].kept
        if all(getattr(data, "split_by", None) != "position" for data in self.sources):
            parts = _without_overlap(parts)
        padding = self._padding(kept)
        # With stages, the shares depend on how long each lasts.
        is_staged = len(stages_of(self.weights)) > 1
        shares = ["" if is_staged else f"{x / sum(weights):.0%} from " for x in weights]
        return Splits(
            Mixed([part.train for part in parts], self.weights or weights, padding),
            _together({part.name: part.eval for part in parts}, padding),
            parts[0].input_name,
            fingerprint(part.fingerprint for part in parts),
            "; ".join(
                f"{part.name}: {share}{part.description}"
                for share, part in zip(shares, parts, strict=True)
            ),
            unit=parts[0].unit,
            kept=kept,
            extents=[extent for part in parts for extent in part.extents],
            notes=[note for part in parts for note in part.notes],
            details={
                f"{part.name}: {heading}": text
                for part in parts
                for heading, text in part.details.items()
            },
            test=_together({part.name: part.test for part in parts}, padding),
            parts=parts,
            faults=_faults_of(parts),
        )

    @property
    def _by_name(self) -> dict[str, Any]:
        def located(name: str, data: Any) -> Any:
            is_prepared = self.path and isinstance(data, prepared.Preparable)
            return replace(data, path=f"{self.path}/{name}") if is_prepared else data

        named = zip(names_of(self.sources, self.names), self.sources, strict=True)
        return {name: located(name, data) for name, data in named}

    def _padding(self, artifacts: Artifacts) -> int:
        """A classifier finds the end of a text by this token. Other tasks have a mask."""
        spec = self.spec
        if spec.task != "text classification" or not isinstance(
            spec.tokenizer, PretrainedTokenizer
        ):
            return 0
        return special_tokens_of(vocabulary_of(spec.tokenizer, artifacts, "The run")).padding

    def _preparable(self) -> dict[str, prepared.Preparable]:
        return {k: x for k, x in self._by_name.items() if isinstance(x, prepared.Preparable)}

    def _shared_artifacts(self, artifacts: Artifacts) -> Artifacts:
        """Checks that the sources go together, and gives the vocabulary that all of them use."""
        self._require_one_tokenizer()
        if self.path:
            self._require_prepared()
        return {**self._vocabulary(artifacts, self._mean_weights()), **artifacts}

    def _require_prepared(self) -> None:
        if not (found := prepared.read(self, {})):
            raise UsageError(
                f"Mixture.path is {self.path}, which `ginrail prepare` didn't make or finish. To "
                "name other files, bind the path of a source."
            )
        names = found.facts["sources"]
        if absent := [name for name in self._preparable() if name not in names]:
            raise UsageError(
                f"{self.path} has no source '{absent[0]}', but {', '.join(names)}. Give those in "
                "Mixture.names, or prepare a new folder."
            )

    def _mean_weights(self) -> Sequence[float]:
        """Over the stages."""
        given = [1.0] * len(self.sources) if self.weights is None else self.weights
        stages = list(stages_of(given, "Mixture.weights").values())
        for weights in stages:
            if len(self.sources) != len(weights) or not sum(weights):
                raise UsageError(
                    f"Mixture.weights has {len(weights)} numbers for {len(self.sources)} sources. "
                    "Give at least one source, and a weight for each, not all 0."
                )
        shares = [np.divide(x, sum(x)) for x in stages]
        return np.mean(shares, 0).tolist() if stages[1:] else stages[0]

    def _vocabulary(self, artifacts: Artifacts, weights: Sequence[float]) -> Artifacts:
        """From the training text of all, unless the run or a prepared source has one already."""
        tokenizer = self.spec.tokenizer
        is_given = isinstance(tokenizer, PretrainedTokenizer)
        if not tokenizer or not tokenizer.file_name or tokenizer.file_name in artifacts or is_given:
            return {}
        for data in self._preparable().values():
            if found := prepared.read(data, artifacts):
                return found.artifacts
        texts = []
        for data, weight in zip(self._by_name.values(), weights, strict=True):
            texts += tokenising.sampled(_training_text(data), weight / sum(weights))
        digest = hashlib.sha256(ascii(texts).encode()).hexdigest()
        return {tokenizer.file_name: tokenising.learn(tokenizer, None, digest, lambda: texts)}

    def _require_one_tokenizer(self) -> None:
        """Tokenizers of one kind share the first one's vocabulary, whatever their sizes."""
        found = [x for data in self.sources if (x := spec_of(data).tokenizer)]
        for first, other in itertools.pairwise(found):
            if _kind_of(first) != _kind_of(other):
                raise UsageError(
                    f"Mixture.sources have two tokenizers, {first} and {other}, so that a token "
                    "would have two meanings. Give them all the same."
                )


class _HeldOut(Mixed):
    def __init__(self, sources: Mapping[str, Source], padding: int) -> None:
        super().__init__(list(sources.values()), [1.0] * len(sources), padding)
        self._names = list(sources)

    def by_source(self, limit: int | None, is_spread: bool) -> dict[str, Source]:
        """Each one's share of the examples that `spread`, or else `in_order`, would give."""
        count = self.count(training=False)
        limit = min(count, limit or count)
        chosen = spread_indices(count, limit) if is_spread else np.arange(limit)
        owners, read = self._interleaved[0][chosen], functools.partial(self.read, epoch_seed=None)
        return {self._names[n]: Members(chosen[owners == n], read) for n in np.unique(owners)}


class _Heard(Exception):
    """Its argument is the text that a data set gave its tokenizer to learn from."""


@dataclass(frozen=True)
class _Listener(Bytes):
    """Stands in for a tokenizer, and ends the loading once it has the text."""

    file_name: ClassVar[str] = "listener"

    def learn(self, texts: Sequence[str]) -> bytes:
        raise _Heard(texts)


def _training_text(data: Any) -> Sequence[str]:
    if "tokenizer" not in getattr(data, "__dataclass_fields__", ()):
        return []
    try:
        replace(data, tokenizer=_Listener()).load({})
    except _Heard as heard:
        return heard.args[0]
    return []


def _without_overlap(parts: Sequence[Splits]) -> list[Splits]:
    """Each without those of its held-out examples that another trains on."""
    listed = [(part.fingerprint, part.inventory) for part in parts if part.inventory]

    def is_trained(keys: np.ndarray, name: str, other: Inventory) -> np.ndarray:
        if not other.index:
            return other.trained.contains(keys)
        # In a bucket, each key may cost two requests.
        what = "overlap", name, len(other.trained.values), fingerprint([keys])
        return cache.cached_array(what, None, lambda: [other.trained.contains(keys)])

    def apart(part: Splits) -> Splits:
        if not (own := part.inventory):
            return part
        indices, keys = own.held_out()
        found = [is_trained(keys, name, other) for name, other in listed if other is not own]
        if not np.any(found):
            return part
        own = replace(own, dropped=indices[np.any(found, 0)].tolist())
        rest = (own.held_out(side)[0] for side in (Side.VALIDATION, Side.TEST))
        validation, test = (own.source(x) if len(x) else None for x in rest)
        return replace(part, eval=validation, test=test, inventory=own)

    return list(map(apart, parts))


def _faults_of(parts: Sequence[Splits]) -> list[str]:
    """A source for each class, to weight them, is no fault."""
    ranges = [x for part in parts for x in part.extents if x.kind == "label"]
    faults = [fault for part in parts for fault in part.faults]
    has_classes = len({x.highest for x in ranges}) > 1
    return [fault for fault in faults if not (has_classes and isinstance(fault, OneClass))]


def _together(sources: Mapping[str, Source | None], padding: int) -> _HeldOut | None:
    present = {name: source for name, source in sources.items() if source}
    return _HeldOut(present, padding) if present else None


def _kind_of(tokenizer: Tokenizer) -> tuple[type, Any, bool]:
    """Tokenizers that agree in this make the same vocabulary of one learnt file."""
    is_words = getattr(tokenizer, "algorithm", None) == "word"
    return type(tokenizer), getattr(tokenizer, "path", None), is_words


def sources_in(data: Data) -> list[Data]:
    """Those of a Mixture, whose spec is only the first one's. Other data is its own."""
    if not isinstance(data, Mixture):
        return [data]
    return [source for each in data._by_name.values() for source in sources_in(each)]


def has_chats(data: Data) -> bool:
    return any(spec_of(source).is_chat for source in sources_in(data))
